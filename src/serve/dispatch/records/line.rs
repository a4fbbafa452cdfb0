//! One record as a dialect, for a model that is asked once for each.

use std::sync::Arc;

use berth_codec::{
    Encoded, Heading,
    media::Accept,
    parse_json,
    records::{self, Input, Records},
    sagemaker,
    workflow::Datum,
};
use berth_core::{
    bad_input, bail,
    error::{Error, Result},
    format::Format,
    infer::Form,
    raw::{Message, Route},
    task::Task,
};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::dispatch::{Dialect, Exchange, Target};

/// What the records of one body have in common.
pub struct Shared {
    reply_format: Format,
    /// The header that a script gets with every record.
    header: Option<String>,
    delimiter: u8,
    has_ids: bool,
    envelope: Message,
}

pub struct Line {
    pub input: Input,
    pub shared: Arc<Shared>,
}

pub struct Answer {
    /// Without its end.
    pub line: Encoded,
    /// The names of its cells, if it is CSV and has any.
    pub columns: Option<Vec<String>>,
}

impl<T: Into<Encoded>> From<T> for Answer {
    fn from(line: T) -> Self {
        Self { line: line.into(), columns: None }
    }
}

impl Shared {
    pub fn new(target: &Target, records: &Records, reply_format: Format) -> Self {
        let mut envelope = Message { route: Route::Record, ..target.envelope.clone() };
        for (name, format) in [("content-type", records.format), ("accept", reply_format)] {
            if envelope.header(name).is_none_or(|value| value == "*/*") {
                let format = if format == Format::Csv { format } else { Format::Json };
                envelope.set_header(name, format.media_type());
            }
        }
        let columns = records.columns.as_ref();
        let is_script = target.model.services.raw.is_some();
        Self {
            reply_format,
            header: columns.and_then(|columns| columns.input_header()).filter(|_| is_script),
            delimiter: columns.map_or(b',', |columns| columns.delimiter),
            has_ids: columns.is_some_and(|columns| !columns.ids.is_empty()),
            envelope,
        }
    }

    /// From a body that a handler, or a workflow, has given for one record.
    fn one_line(&self, body: &[u8]) -> Result<Answer> {
        let is_csv = self.reply_format == Format::Csv;
        let is_json = serde_json::from_slice::<IgnoredAny>(body).is_ok();
        let lines: Vec<_> = body.trim_ascii_end().split(|&byte| byte == b'\n').collect();
        match lines[..] {
            [line @ [_, ..]] if self.has_ids && !is_csv && !is_json => {
                Ok(Value::from(String::from_utf8_lossy(line)).into())
            }
            [line @ [_, ..]] => Ok(line.to_vec().into()),
            // No string in JSON spans lines.
            _ if is_json => {
                Ok(Vec::from_iter(lines.iter().flat_map(|line| line.trim_ascii()).copied()).into())
            }
            [names, line] if self.header.is_some() && is_csv => {
                Ok(Answer { line: line.to_vec().into(), columns: Some(records::names_in(names)) })
            }
            _ => Err(Error::internal(
                "the handler's answer to one record is not one line; declare a header with --csv-header, or set --whole-bodies",
            )),
        }
    }
}

impl Line {
    fn body(&self) -> Bytes {
        let header = self.shared.header.clone().unwrap_or_default();
        (header + &self.input.text(self.shared.delimiter)).into()
    }
}

impl Dialect for Line {
    type Reply = Answer;

    fn json(&self) -> Option<Bytes> {
        Some(self.body())
    }

    fn holds_images(&self) -> bool {
        true
    }

    fn tensors(self, _: &Target) -> Result<Exchange<Answer>> {
        Err(Error::internal("rows of numbers are answered together"))
    }

    fn prompts(self, target: &Target) -> Result<Exchange<Answer>> {
        let body = match &self.input {
            Input::Json(text) => parse_json(text)?,
            cells => Value::from(cells.text(self.shared.delimiter)),
        };
        let format = target.model.settings.text.generation_format();
        let (prompts, reply) = sagemaker::generation::decode(body, format)?;
        if prompts.is_streamed {
            bail!("a record cannot be streamed");
        }
        let is_csv = self.shared.reply_format == Format::Csv;
        Ok(Exchange::Generate(
            prompts,
            Box::new(move |heading, completions| match &completions[..] {
                [only] if is_csv && only.calls().next().is_some() => Err(bad_input!(
                    "a line of CSV cannot hold calls of tools; ask for application/jsonlines"
                )),
                [only] if is_csv => Ok(records::cell(&only.text).into_bytes().into()),
                _ if is_csv => {
                    Err(bad_input!("a line of CSV holds one answer; ask for application/jsonlines"))
                }
                _ => Ok(reply.whole(heading, &completions).encode(&heading.memory)?.into()),
            }),
        ))
    }

    fn task(self, target: &Target, task: Task) -> Result<Exchange<Answer>> {
        let style = target.task_style(task, self.shared.reply_format);
        let (inputs, reply) = match self.input {
            Input::Json(text) => sagemaker::tasks::decode(parse_json(&text)?, style)?,
            cells => sagemaker::tasks::of_item(cells.into_item(style.takes_images)?, style)?,
        };
        Ok(Exchange::Task(
            inputs,
            Box::new(move |heading, answers| {
                if style.format != Format::Csv {
                    return Ok(reply(heading, answers)?.encode(&heading.memory)?.into());
                }
                let (columns, line) = sagemaker::tasks::row(answers, &heading.memory)?;
                Ok(Answer { line: line.into(), columns: Some(columns) })
            }),
        ))
    }

    fn raw(self, _: &Target) -> Result<Exchange<Answer>> {
        let message = Message { body: self.body(), ..self.shared.envelope.clone() };
        Ok(Exchange::Raw(message, Box::new(move |_, reply| self.shared.one_line(&reply.body))))
    }

    fn workflow(self, _: &Target) -> Result<Exchange<Answer>> {
        let envelope = &self.shared.envelope;
        let input =
            Datum::of_body(envelope.header("content-type").unwrap_or_default(), self.body())?;
        let accept = Accept::unchecked(envelope.header("accept"));
        let encode = move |heading: &Heading, answer: Datum| {
            self.shared.one_line(&answer.to_reply(&accept, &heading.memory)?.1)
        };
        Ok(Exchange::Workflow(input, Form::Arrays, Box::new(encode)))
    }
}
