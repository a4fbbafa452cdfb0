//! `/invocations` for a body of records, as a batch transform job sends it: N lines in, N lines
//! out, whatever the model.

use std::{
    ops::{AddAssign, Range},
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix_web::HttpResponse;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{
    Shared, State,
    body::Source,
    call::Call,
    exchange,
    generation::Target,
    media::{Accept, ContentType},
    sagemaker_text,
};
use crate::{
    codec::{
        self, CsvHeader, Format, Framing,
        generation::invocations,
        records::{Content, Sheet},
    },
    config::Models,
    error::{Error, Kind, Result},
    registry::{Model, Resolved},
    servable::{Form, Response},
    text,
};

/// Outside a job, where the platform sets the size.
const MAX_TEXT_RECORDS: usize = 100_000;
const QUEUE_RETRY: Duration = Duration::from_millis(10);

/// The format of the body, if it is to be read as records.
pub fn format_of(state: &State, model: &Model, content_type: &ContentType) -> Option<Format> {
    let (is_job, settings) = (state.settings.platform.is_batch_job, &model.settings.records);
    content_type.format.filter(|format| match format {
        Format::Npy => false,
        Format::Json => is_job,
        Format::JsonLines => is_job || settings.marks,
        Format::Csv => {
            is_job || settings.marks || settings.chooses_columns() || model.kind == Models::Text
        }
    })
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub answered: usize,
    pub marked: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.answered += other.answered;
        self.marked += other.marked;
    }
}

pub struct Job {
    state: Shared,
    call: Arc<Call>,
    model: Arc<Model>,
    /// For a model that generates text.
    text: Option<Target>,
    format: Format,
}

impl Job {
    pub fn new(state: Shared, call: Arc<Call>, found: Resolved, format: Format) -> Result<Self> {
        if found.0.kind == Models::Text {
            return Ok(Self::of_text(Target::new(state, call, found)?, format));
        }
        exchange::refuse_adapter(call.adapters.first().map(String::as_str))?;
        Ok(Self { state, call, model: found.0, text: None, format })
    }

    pub fn of_text(target: Target, format: Format) -> Self {
        let (state, call, model) =
            (target.state.clone(), target.call.clone(), target.model.clone());
        Self { state, call, model, text: Some(target), format }
    }

    pub async fn answer(
        self,
        body: impl Source,
        has_header: bool,
        accept: Option<&str>,
    ) -> Result<HttpResponse> {
        let default = self.state.settings.default_accept.filter(|&format| format != Format::Npy);
        let chosen = Accept::parse(accept)?
            .choose(default.unwrap_or(self.format), |format| format != Format::Npy)?;
        let (format, model) = (self.format, self.model.clone());
        let split = move |body: Bytes| {
            Self::split(&text::decode(&body)?, format, has_header, &model, &OnceLock::new())
        };
        self.reply(exchange::decode(&self.state, &self.call, body, split).await?, chosen).await
    }

    pub async fn reply(
        &self,
        sheet: Sheet,
        (format, media_type): (Format, &str),
    ) -> Result<HttpResponse> {
        if self.text.is_some()
            && sheet.records.len() > MAX_TEXT_RECORDS
            && !self.state.settings.platform.is_batch_job
        {
            return Err(Error::new(
                Kind::TooLarge,
                format!("a body has at most {MAX_TEXT_RECORDS} lines of text"),
            ));
        }
        let (body, _) =
            exchange::within_longest(&self.state, &self.call, self.answer_sheet(sheet, format))
                .await?;
        Ok(HttpResponse::Ok().content_type(media_type).body(body))
    }

    pub fn split(
        text: &str,
        format: Format,
        has_header: bool,
        model: &Model,
        width: &OnceLock<usize>,
    ) -> Result<Sheet> {
        let settings = &model.settings;
        let header = CsvHeader { names: settings.csv_header.as_deref(), is_present: has_header };
        match format {
            Format::Csv => {
                Sheet::from_csv(text, header, &settings.records, model.kind == Models::Text, width)
            }
            _ => Ok(Sheet::from_json(text)),
        }
    }

    pub async fn answer_sheet(
        &self,
        mut sheet: Sheet,
        reply_format: Format,
    ) -> Result<(Vec<u8>, Tally)> {
        let marks = self.model.settings.records.marks;
        sheet.first_bad().filter(|_| !marks).map_or(Ok(()), Err)?;
        let columns = match &self.text {
            Some(target) => self.answer_prompts(target, &mut sheet, reply_format).await?,
            None => self.answer_rows(&mut sheet, reply_format).await?,
        };
        let answered =
            sheet.records.iter().filter(|record| matches!(record.content, Content::Answer(_)));
        let tally = Tally { answered: answered.count(), marked: sheet.count_bad() };
        if let Some(first) = sheet.first_bad() {
            self.model.metrics.bad_records.inc_by(tally.marked as u64);
            tracing::warn!(
                id = self.call.id,
                count = tally.marked,
                first = first.redacted(),
                "bad records were marked"
            );
        }
        let size = sheet.records.len() * 256;
        self.state
            .pool
            .run(size, move || Ok((sheet.write(reply_format, &columns, marks), tally)))
            .await
    }

    /// Marks the record, or fails the body, if the fault is the record's own.
    fn blame(&self, line: usize, error: Error) -> Result<Content> {
        // An undeclared header would be marked in every file, and shift nothing, but hide a mistake.
        let is_own = matches!(error.kind, Kind::BadInput | Kind::NotFound)
            || (error.kind == Kind::StrayHeader && line > 1);
        match is_own && self.model.settings.records.marks {
            true => Ok(Content::Bad(error)),
            false => Err(error.at(format_args!("line {line}"))),
        }
    }

    /// Records wait for the queue, where a request would be refused.
    async fn patiently<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        loop {
            match attempt().await {
                Err(error) if error.kind == Kind::Full => {
                    tokio::time::sleep(QUEUE_RETRY).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn answer_prompts(
        &self,
        target: &Target,
        sheet: &mut Sheet,
        reply_format: Format,
    ) -> Result<Vec<String>> {
        let (shape, is_csv) =
            (self.model.settings.text.generation_format(), sheet.delimiter.is_some());
        let answer = async |input: &str| {
            let owned = input.to_owned();
            let decode = move || {
                invocations::decode_record(&owned, is_csv, reply_format == Format::Csv, shape)
            };
            let mut exchange = self.state.pool.run(input.len(), decode).await?;
            let named = sagemaker_text::adapter_in_model_field(target, &exchange).await?;
            target.choose_adapters(&mut exchange, named)?;
            target.whole(exchange).await
        };
        // Sequences are never padded, so there is nothing to gain by sorting them.
        let answers = stream::iter(&mut sheet.records).map(async |record| {
            if let Content::Input(input) = &record.content {
                record.content = match self.patiently(async || answer(input).await).await {
                    Ok(whole) => Content::Answer(whole.body),
                    Err(error) => self.blame(record.line, error)?,
                };
            }
            Ok::<_, Error>(())
        });
        let mut answers = answers.buffer_unordered(target.at_once());
        while let Some(outcome) = answers.next().await {
            outcome?;
        }
        Ok(vec!["generated_text".to_owned()])
    }

    /// Runs all the rows as one request, and halves any run that fails until one row is left.
    async fn answer_rows(&self, sheet: &mut Sheet, reply_format: Format) -> Result<Vec<String>> {
        let is_input = |index: &usize| matches!(sheet.records[*index].content, Content::Input(_));
        let inputs: Vec<usize> = (0..sheet.records.len()).filter(is_input).collect();
        let mut runs = Vec::from_iter((!inputs.is_empty()).then_some(0..inputs.len()));
        let (mut columns, mut doubts) = (None, Vec::new());
        while let Some(run) = runs.pop() {
            let Range { start, end } = run;
            let mut body =
                sheet.delimiter.map(|delimiter| format!("sep={delimiter}\n")).unwrap_or_default();
            for &index in &inputs[run.clone()] {
                if let Content::Input(input) = &sheet.records[index].content {
                    body.extend([input, "\n"]);
                }
            }
            let body = Bytes::from(body);
            match self
                .patiently(async || self.run(body.clone(), run.len(), reply_format).await)
                .await
            {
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
                    let record = &mut sheet.records[inputs[start]];
                    record.content = self.blame(record.line, without_line(error))?;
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
                codec::column_names_of(&self.model.servable.describe().outputs)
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
        let (model, format, size) = (self.model.clone(), by_line(self.format), body.len());
        let decode =
            move || codec::decode_for(&*model.servable, format, &body, CsvHeader::default());
        let mut decoded = self.state.pool.run(size, decode).await?;
        exchange::refuse_adapter(decoded.options.adapter.as_deref())?;
        decoded.request.form = Form::SeparateRecords;
        let deadline = self.call.deadline(&self.model);
        let response =
            with_rows(self.model.servable.infer(decoded.request, deadline).await?, count)?;

        let (model, size) = (self.model.clone(), response.size_in_bytes());
        let encode = move || {
            let encoded = model
                .metrics
                .encode
                .time(|| codec::encode(by_line(reply_format), &response, Framing::default()))?;
            model.metrics.non_finite.inc_by(encoded.non_finite);
            let lines = encoded.body.split(|&byte| byte == b'\n').take(count).map(<[u8]>::to_vec);
            Ok((lines.collect(), codec::column_names_of(&response.specs())))
        };
        self.state.pool.run(size, encode).await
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
    for tensor in &mut response.tensors {
        *tensor = tensor.reshaped([&[1], tensor.shape()].concat())?;
    }
    Ok(response)
}

/// The codec counted the lines of a run, and not of the body.
fn without_line(error: Error) -> Error {
    let rest = error.message.strip_prefix("line ").and_then(|rest| rest.split_once(": "));
    rest.map_or_else(|| error.clone(), |(_, cause)| Error::new(error.kind, cause))
}
