//! Records that are each a request of their own: prompts, texts and images.

use std::sync::OnceLock;

use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::{Job, patiently};
use crate::{
    codec::{
        self, Fields, Format,
        generation::invocations,
        records::{self, Content, Sheet},
        tasks::{
            images,
            pipeline::{self, Style},
        },
    },
    error::{Error, Result},
    task::Task,
};

/// A line of JSON, or the input cells of another.
#[derive(Clone)]
pub(super) enum Line {
    Json(String),
    Cells(Vec<String>),
}

impl Line {
    fn size(&self) -> usize {
        match self {
            Self::Json(text) => text.len(),
            Self::Cells(cells) => cells.iter().map(String::len).sum(),
        }
    }
}

impl Job {
    /// Sequences are never padded, so there is nothing to gain by sorting them here.
    pub(super) async fn answer_each(
        &self,
        sheet: &mut Sheet,
        answer: impl AsyncFn(Line) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let is_csv = sheet.columns.is_some();
        let answers = stream::iter(&mut sheet.records).map(async |record| {
            let line = match &record.content {
                Content::Input(cell) if is_csv => Line::Cells(vec![cell.clone()]),
                Content::Input(json) => Line::Json(json.clone()),
                Content::Texts(texts) => Line::Cells(texts.clone()),
                _ => return Ok(()),
            };
            record.content = match patiently(async || answer(line.clone()).await).await {
                Ok(answer) => Content::Answer(answer),
                Err(error) => self.blame(record.line, error)?,
            };
            Ok::<_, Error>(())
        });
        let mut answers = answers.buffer_unordered(self.target.at_once());
        while let Some(outcome) = answers.next().await {
            outcome?;
        }
        Ok(())
    }

    pub(super) async fn answer_prompts(
        &self,
        sheet: &mut Sheet,
        reply_format: Format,
    ) -> Result<Vec<String>> {
        let (target, shape) = (&self.target, self.target.model.settings.text.generation_format());
        let answer = async |line: Line| {
            let size = line.size();
            let decode = move || {
                let body = match line {
                    Line::Json(text) => codec::parse_json(&text)?,
                    Line::Cells(cells) => Value::from(cells.concat()),
                };
                invocations::decode_record(body, reply_format == Format::Csv, shape)
            };
            let mut exchange = target.state.pool.run(size, decode).await?;
            let named = target.adapter_in_model_field(exchange.model.as_deref()).await?;
            target.address(&mut exchange, named)?;
            Ok(target.whole(exchange).await?.body)
        };
        self.answer_each(sheet, answer).await.map(|()| vec!["generated_text".to_owned()])
    }

    pub(super) async fn answer_tasks(
        &self,
        task: Task,
        sheet: &mut Sheet,
        reply_format: Format,
    ) -> Result<Vec<String>> {
        let (target, header) = (&self.target, OnceLock::new());
        let style = Style {
            is_record: true,
            ..Style::new(task, &target.model.settings.text, reply_format)
        };
        let answer = async |line: Line| {
            let size = line.size();
            let decode = move || {
                let item = match line {
                    Line::Json(text) => return pipeline::decode(codec::parse_json(&text)?, style),
                    Line::Cells(cells) if style.takes_images => {
                        Some(images::from_bytes(cells.concat().replace('"', "").into())?)
                    }
                    Line::Cells(cells) => pipeline::item_of(cells),
                };
                pipeline::of_items(Vec::from_iter(item), false, Fields::default(), style)
            };
            let exchange = target.state.pool.run(size, decode).await?;
            let named = target.adapter_in_model_field(exchange.model.as_deref()).await?;
            let mut body = target.perform(exchange, named).await?.body;
            if reply_format == Format::Csv {
                let own: Vec<u8> =
                    body.drain(..=memchr::memchr(b'\n', &body).unwrap_or(0)).collect();
                if *header.get_or_init(|| own.clone()) != own {
                    return Err(Error::bad_input(
                        "its answer has other columns than the first; ask for JSON Lines",
                    ));
                }
                body.pop();
            }
            Ok(body)
        };
        self.answer_each(sheet, answer).await?;
        let names = |line: &Vec<u8>| records::names_in(line);
        Ok(header.get().map_or_else(|| pipeline::usual_columns(task), names))
    }
}
