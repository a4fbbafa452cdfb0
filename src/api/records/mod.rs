//! `/invocations` for a body of records, as a batch transform job sends it: N lines in, N lines
//! out, whatever the model.

mod hosted;
mod requests;
mod rows;

use std::{
    ops::AddAssign,
    sync::{Once, OnceLock},
    time::Duration,
};

use actix_web::HttpResponse;
use bytes::Bytes;

use super::{
    State,
    body::Source,
    exchange,
    media::{Accept, ContentType},
    memory::Reading,
    target::Target,
};
use crate::{
    codec::{
        CsvHeader, Format,
        columns::{Cells, Columns, Expected},
        records::{self, Content, Sheet},
        tasks::images,
    },
    config::{ModelSettings, Models},
    error::{Error, Kind, Result},
    registry::Model,
};

/// Outside a job, where the platform sets the size.
const MAX_TEXT_RECORDS: usize = 100_000;
const QUEUE_RETRY: Duration = Duration::from_millis(10);

/// The format of the body, if it is to be read as records.
pub fn format_of(state: &State, model: &Model, content_type: &ContentType) -> Option<Format> {
    let (is_job, settings) = (state.settings.platform.is_batch_job, &model.settings.records);
    content_type.format.filter(|format| match format {
        Format::Npy => false,
        _ if model.settings.python.takes_whole_bodies && model.kind == Models::Python => false,
        Format::Json => is_job,
        // A workflow runs once for each line.
        Format::JsonLines | Format::Csv if model.kind == Models::Workflow => true,
        Format::JsonLines => is_job || settings.marks,
        Format::Csv => {
            is_job || settings.marks || settings.chooses_columns() || model.kind == Models::Decoder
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

/// How a body, or all the pieces of a file, are read.
pub struct Layout {
    pub format: Format,
    has_header: bool,
    pub has_tabs: bool,
    columns: OnceLock<Columns>,
}

impl Layout {
    pub fn new(format: Format, has_header: bool) -> Self {
        Self { format, has_header, has_tabs: false, columns: OnceLock::new() }
    }
}

pub struct Job {
    target: Target,
    format: Format,
}

impl Job {
    pub fn new(target: Target, format: Format) -> Self {
        Self { target, format }
    }

    pub async fn answer(
        self,
        body: impl Source,
        has_header: bool,
        accept: Option<&str>,
    ) -> Result<HttpResponse> {
        let default =
            self.target.state.settings.default_accept.filter(|&format| format != Format::Npy);
        // A script that is asked for nothing has always answered in JSON.
        let usual = if self.target.model.kind.reads_bodies() && self.format == Format::Csv {
            Format::Json
        } else {
            self.format
        };
        let chosen = Accept::parse(accept)?
            .choose(default.unwrap_or(usual), |format| format != Format::Npy)?;
        let (format, model) = (self.format, self.target.model.clone());
        let split =
            move |body: Bytes| Self::split(&body, 0, &model, &Layout::new(format, has_header));
        let Target { state, call, model, .. } = &self.target;
        let stays_text =
            format == Format::Csv || matches!(model.kind, Models::Tensors | Models::Python);
        let reading = if stays_text { Reading::Records } else { Reading::Values };
        self.reply(exchange::decode_as(reading, state, call, body, split).await?, chosen).await
    }

    pub async fn reply(
        &self,
        sheet: Sheet,
        (format, media_type): (Format, &str),
    ) -> Result<HttpResponse> {
        if self.target.model.kind != Models::Tensors
            && sheet.records.len() > MAX_TEXT_RECORDS
            && !self.target.state.settings.platform.is_batch_job
        {
            return Err(Error::new(
                Kind::TooLarge,
                format!("a body has at most {MAX_TEXT_RECORDS} lines of text"),
            ));
        }
        let (body, _) = exchange::within_longest(
            &self.target.state,
            &self.target.call,
            self.answer_sheet(sheet, format),
        )
        .await?;
        Ok(HttpResponse::Ok().content_type(media_type).body(body))
    }

    /// `bytes` follow `offset` lines of their file.
    pub fn split(bytes: &[u8], offset: usize, model: &Model, layout: &Layout) -> Result<Sheet> {
        let ModelSettings { records: settings, csv_header, .. } = &model.settings;
        let (text, spoiled) = records::decode_text(bytes, offset, settings.marks)?;
        let takes = match (model.kind, model.servable.performer()) {
            (Models::Tensors | Models::Python | Models::Workflow, _) => Cells::Numbers,
            (_, Some(model)) if model.task(None).needs_pairs() => Cells::Pair,
            (_, Some(_)) => Cells::TextOrPair,
            (_, None) => Cells::Text,
        };
        let header = CsvHeader { names: csv_header.as_deref(), is_present: layout.has_header };
        let mut sheet = match layout.format {
            // A script reads its own cells.
            Format::Csv
                if model.kind.reads_bodies()
                    && csv_header.is_none()
                    && !layout.has_header
                    && !settings.chooses_columns() =>
            {
                Sheet::from_plain(&text)
            }
            Format::Csv => Sheet::from_csv(
                &text,
                Expected { header, settings, takes, has_tabs: layout.has_tabs },
                &layout.columns,
            )?,
            _ => Sheet::from_json(&text),
        };
        if sheet.columns.is_none() && settings.chooses_columns() {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("--id-columns and --input-columns have no effect on JSON records")
            });
        }
        sheet.spoil(&spoiled);
        sheet.records.iter_mut().for_each(|record| record.line += offset);
        Ok(sheet)
    }

    pub async fn answer_sheet(
        &self,
        mut sheet: Sheet,
        reply_format: Format,
    ) -> Result<(Vec<u8>, Tally)> {
        let marks = self.target.model.settings.records.marks;
        sheet.first_bad().filter(|_| !marks).map_or(Ok(()), Err)?;
        let columns = match self.target.task() {
            Some(task) if !task.takes_images() || holds_images(&sheet) => {
                self.answer_tasks(task, &mut sheet, reply_format).await?
            }
            _ if self.target.model.kind.reads_bodies() => {
                self.answer_in_python(&mut sheet, reply_format).await?
            }
            _ if self.target.model.kind == Models::Decoder => {
                self.answer_prompts(&mut sheet, reply_format).await?
            }
            _ => self.answer_rows(&mut sheet, reply_format).await?,
        };
        let answered =
            sheet.records.iter().filter(|record| matches!(record.content, Content::Answer(_)));
        let tally = Tally { answered: answered.count(), marked: sheet.count_bad() };
        if let Some(first) = sheet.first_bad() {
            self.target.model.metrics.bad_records.inc_by(tally.marked as u64);
            tracing::warn!(
                id = self.target.call.id,
                count = tally.marked,
                first = first.redacted(),
                "bad records were marked"
            );
        }
        let size = sheet.records.len() * 256;
        self.target
            .state
            .pool
            .run(size, move || Ok((sheet.write(reply_format, &columns, marks), tally)))
            .await
    }

    /// Marks the record, or fails the body, if the fault is the record's own.
    fn blame(&self, line: usize, error: Error) -> Result<Content> {
        // An undeclared header would be marked in every file, and shift nothing, but hide a mistake.
        let is_own = matches!(
            error.kind,
            Kind::BadInput | Kind::NotFound | Kind::TooLarge | Kind::Handler(..=500)
        ) || (error.kind == Kind::StrayHeader && line > 1);
        match is_own && self.target.model.settings.records.marks {
            true => Ok(Content::Bad(error)),
            false => Err(error.at(format_args!("line {line}"))),
        }
    }
}

/// Records wait for the queue, where a request would be refused.
async fn patiently<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    loop {
        match attempt().await {
            Err(error) if error.kind == Kind::Full => tokio::time::sleep(QUEUE_RETRY).await,
            outcome => return outcome,
        }
    }
}

/// For a model that takes tensors too.
fn holds_images(sheet: &Sheet) -> bool {
    sheet.records.iter().any(|record| match &record.content {
        Content::Input(cell) if sheet.columns.is_some() => images::is_in_cell(cell),
        Content::Input(json) => images::are_in_json(json.as_bytes()),
        _ => false,
    })
}
