//! Records for a model that takes tensors.

use std::{ops::Range, sync::Arc};

use berth_codec::{
    Framing, Heading, column_names_of,
    records::{self, Content, Input, Layout, Record},
};
use berth_core::{
    error::{Error, Kind, Result},
    infer::Response,
    memory::Permit,
    records::RecordFormat,
};

use super::blame::{blame, patiently};
use crate::{
    dispatch::{Exchange, Target, refuse_adapter},
    registry::Model,
};

/// The inputs of a body's records, which the pool's threads read.
struct Rows {
    inputs: Vec<Input>,
    layout: Arc<Layout>,
}

/// The answer to each row of a run, and the names of an answer's cells.
type Answer = (Vec<Content>, Vec<String>);

impl Target {
    /// Runs all the rows as one request, and halves any run that fails until one row is left.
    /// Returns the names of an answer's cells.
    pub(super) async fn answer_rows(
        self: &Arc<Self>,
        records: Vec<&mut Record>,
        layout: &Arc<Layout>,
        format: RecordFormat,
    ) -> Result<Vec<String>> {
        let mut pending = records;
        let mut inputs = Vec::with_capacity(pending.len());
        pending.retain_mut(|record| record.take_input().map(|input| inputs.push(input)).is_some());
        let rows = Arc::new(Rows { inputs, layout: layout.clone() });
        let mut runs = Vec::from_iter((!pending.is_empty()).then_some(0..pending.len()));
        let mut names = None;
        // Rows that failed before the model had answered any, which may not be their fault.
        let mut doubts = Vec::new();
        while let Some(run) = runs.pop() {
            match patiently(|| self.answer_run(&rows, run.clone(), format)).await {
                Ok((answers, columns)) => {
                    names.get_or_insert(columns);
                    for (record, answer) in pending[run].iter_mut().zip(answers) {
                        record.content = answer;
                    }
                    runs.extend(doubts.drain(..).rev().map(|(run, _)| run));
                }
                Err(error) if !may_be_a_rows_fault(&error) => return Err(error),
                Err(_) if run.len() > 1 => {
                    let middle = run.start.midpoint(run.end);
                    runs.extend([middle..run.end, run.start..middle]);
                }
                Err(error) if error.kind == Kind::Internal && names.is_none() => {
                    doubts.push((run, error))
                }
                Err(error) => {
                    let record = &mut pending[run.start];
                    record.content = blame(layout, record.line, error)?;
                }
            }
            // Small runs never wait, and other connections share this thread.
            tokio::task::yield_now().await;
        }
        if let Some((run, error)) = doubts.into_iter().next() {
            return Err(layout.locate(error, pending[run.start].line));
        }
        Ok(names.unwrap_or_else(|| {
            column_names_of(&self.model.tensor_info().unwrap_or_default().outputs)
        }))
    }

    async fn answer_run(
        self: &Arc<Self>,
        rows: &Arc<Rows>,
        run: Range<usize>,
        format: RecordFormat,
    ) -> Result<Answer> {
        let size = rows.inputs[run.clone()].iter().map(Input::size).sum();
        let count = run.len();
        let rows = rows.clone();
        let model = self.model.clone();
        let decode = move || {
            let datatype_of = |name: &str, position| model.datatype_of(name, position);
            let decoded = records::decode_rows(&rows.inputs[run], &rows.layout, &datatype_of)?;
            refuse_adapter(decoded.options.adapter.as_deref())?;
            let encode = move |heading: &Heading, response| {
                encode(&model, response, count, format, &heading.memory)
            };
            Ok(Exchange::Infer(decoded.request, Box::new(encode)))
        };
        let exchange = self.context.offload(size, decode).await?;
        let memory = self.context.memory.part();
        let (answers, columns, size) = self.dispatch_within(exchange, &memory).await?;
        // Joining the answers copies them.
        memory.hand_over(2 * size)?;
        Ok((answers, columns))
    }
}

fn may_be_a_rows_fault(error: &Error) -> bool {
    matches!(error.kind, Kind::BadInput | Kind::StrayHeader | Kind::Internal | Kind::NotFound)
}

/// Also returns the size of the answers.
fn encode(
    model: &Model,
    mut response: Response,
    count: usize,
    format: RecordFormat,
    memory: &Permit,
) -> Result<(Vec<Content>, Vec<String>, usize)> {
    if response.rows() != Some(count) {
        if count > 1 || response.tensors.is_empty() {
            return Err(Error::internal("the model's answer has no row for each record"));
        }
        // One record gets the whole answer, whether or not that has a batch axis.
        response.give_one_row()?;
    }
    if format == RecordFormat::Parquet {
        let size = response.size_in_bytes();
        let response = Arc::new(response);
        let rows = (0..count).map(|row| Content::Row(response.clone(), row));
        return Ok((rows.collect(), Vec::new(), size));
    }
    let encoded = berth_codec::encode(format.of_answer(), &response, Framing::default(), memory)?;
    memory.charge(encoded.body.len())?;
    model.metrics.non_finite.inc_by(encoded.non_finite);
    let lines = encoded.body.split(|&byte| byte == b'\n').take(count);
    let lines = lines.map(|line| Content::Answer(line.to_vec()));
    Ok((lines.collect(), column_names_of(&response.specs()), encoded.body.len()))
}
