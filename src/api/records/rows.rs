//! Records for a model that takes tensors.

use std::ops::Range;

use bytes::Bytes;

use super::{Job, patiently};
use crate::{
    api::{exchange, target::Target},
    codec::{
        self, CsvHeader, Format, Framing,
        columns::Columns,
        records::{Content, Sheet},
    },
    error::{Error, Kind, Result},
    servable::{Form, Response},
};

impl Job {
    /// Runs all the rows as one request, and halves any run that fails until one row is left.
    pub(super) async fn answer_rows(
        &self,
        sheet: &mut Sheet,
        reply_format: Format,
    ) -> Result<Vec<String>> {
        exchange::refuse_adapter(self.target.adapters.first().map(String::as_str))?;
        let is_input = |index: &usize| matches!(sheet.records[*index].content, Content::Input(_));
        let inputs: Vec<usize> = (0..sheet.records.len()).filter(is_input).collect();
        let mut runs = Vec::from_iter((!inputs.is_empty()).then_some(0..inputs.len()));
        let (mut columns, mut doubts) = (None, Vec::new());
        while let Some(run) = runs.pop() {
            let Range { start, end } = run;
            let mut body = sheet
                .columns
                .as_ref()
                .map(|columns| format!("sep={}\n", char::from(columns.delimiter)))
                .unwrap_or_default();
            for &index in &inputs[run.clone()] {
                if let Content::Input(input) = &sheet.records[index].content {
                    body.extend([input, "\n"]);
                }
            }
            let body = Bytes::from(body);
            match patiently(async || self.run(body.clone(), run.len(), reply_format).await).await {
                Ok((lines, names)) => {
                    columns.get_or_insert(names);
                    for (&index, line) in inputs[run].iter().zip(lines) {
                        sheet.records[index].content = Content::Answer(line);
                    }
                    // Now that the model has answered, it can tell whose fault these were.
                    runs.extend(doubts.drain(..).rev().map(|(run, _)| run));
                }
                Err(error)
                    if !matches!(
                        error.kind,
                        Kind::BadInput | Kind::StrayHeader | Kind::Internal | Kind::NotFound
                    ) =>
                {
                    return Err(error);
                }
                Err(_) if run.len() > 1 => {
                    runs.extend([start.midpoint(end)..end, start..start.midpoint(end)])
                }
                Err(error) if error.kind == Kind::Internal && columns.is_none() => {
                    doubts.push((run, error))
                }
                Err(error) => {
                    let (record, error) = (
                        &mut sheet.records[inputs[start]],
                        in_file_terms(error, sheet.columns.as_ref()),
                    );
                    record.content = self.blame(record.line, error)?;
                }
            }
            // Small runs never wait, and other connections share this thread.
            tokio::task::yield_now().await;
        }
        match doubts.into_iter().next() {
            Some((run, error)) => {
                Err(error.at(format_args!("line {}", sheet.records[inputs[run.start]].line)))
            }
            None => Ok(columns.unwrap_or_else(|| {
                codec::column_names_of(&self.target.model.servable.describe().outputs)
            })),
        }
    }

    /// A line for each of `count` records, and the names of its cells.
    async fn run(
        &self,
        body: Bytes,
        count: usize,
        reply_format: Format,
    ) -> Result<(Vec<Vec<u8>>, Vec<String>)> {
        let by_line = |format| if format == Format::Csv { format } else { Format::JsonLines };
        let (model, format, size) = (self.target.model.clone(), by_line(self.format), body.len());
        let decode =
            move || codec::decode_for(&*model.servable, format, &body, CsvHeader::default());
        let mut decoded = self.target.state.pool.run(size, decode).await?;
        exchange::refuse_adapter(decoded.options.adapter.as_deref())?;
        decoded.request.form = Form::SeparateRecords;
        let Target { state, model, call, .. } = &self.target;
        let response =
            with_rows(exchange::infer(state, model, call, decoded.request).await?, count)?;

        let (model, size) = (self.target.model.clone(), response.size_in_bytes());
        let encode = move || {
            let encoded = model
                .metrics
                .encode
                .time(|| codec::encode(by_line(reply_format), &response, Framing::default()))?;
            model.metrics.non_finite.inc_by(encoded.non_finite);
            let lines = encoded.body.split(|&byte| byte == b'\n').take(count).map(<[u8]>::to_vec);
            Ok((lines.collect(), codec::column_names_of(&response.specs())))
        };
        self.target.state.pool.run(size, encode).await
    }
}

/// One record gets the whole answer, whether or not that has a batch axis.
fn with_rows(mut response: Response, count: usize) -> Result<Response> {
    if response.rows() == Some(count) {
        return Ok(response);
    }
    if count > 1 || response.tensors.is_empty() {
        return Err(Error::new(Kind::Internal, "the model's answer has no row for each record"));
    }
    response.give_one_row().map(|()| response)
}

/// The codec saw only a run's input cells, and no header.
fn in_file_terms(error: Error, columns: Option<&Columns>) -> Error {
    fn counted<'a>(message: &'a str, word: &str) -> Option<(usize, &'a str)> {
        let (number, rest) = message.strip_prefix(word)?.split_once(": ")?;
        Some((number.parse().ok()?, rest))
    }
    if error.kind == Kind::StrayHeader && columns.is_some_and(|columns| columns.names.is_some()) {
        return Error::bad_input("its input cells are not numbers");
    }
    let cause = counted(&error.message, "line ").map_or(&error.message[..], |(_, cause)| cause);
    let in_file = counted(cause, "column ")
        .and_then(|(number, cause)| Some((columns?.inputs.get(number - 1)?, cause)));
    Error::new(
        error.kind,
        in_file
            .map_or(cause.to_owned(), |(column, cause)| format!("column {}: {cause}", column + 1)),
    )
}
