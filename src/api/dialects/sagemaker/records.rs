//! `/invocations` for a body of records, as a batch transform job sends it.

use std::sync::Arc;

use berth_codec::{
    media::{Accept, ContentType},
    records::Records,
};
use berth_core::{
    error::{Error, Kind, Result},
    format::Format,
};
use berth_serve::{
    Reading,
    dispatch::{Exchange, RecordLayout, Target},
    registry::Service,
};

use crate::http::{Incoming, Outgoing};

/// Outside a job, where the platform sets the size.
const MAX_TEXT_RECORDS: usize = 100_000;

/// `None` unless the body is to be read as records, whatever it holds.
pub fn layout_of(target: &Target, content_type: &ContentType) -> Option<RecordLayout> {
    let is_job = target.context.app.settings.platform.is_batch_job;
    let settings = &target.model.settings;
    let format = content_type.format?;
    let is_records = match (format, target.model.service()) {
        (Format::Npy, _) => false,
        (_, Service::Raw) if settings.python.takes_whole_bodies => false,
        (Format::Json, _) => is_job,
        // A workflow runs once for each line.
        (_, Service::Workflow) | (Format::Csv, Service::Generate) => true,
        // Hooks get one request at a time.
        (Format::JsonLines, _) if target.model.may_have_hooks() => true,
        (Format::JsonLines, _) => is_job || settings.records.marks,
        (Format::Csv, _) => is_job || settings.records.marks || settings.records.chooses_columns(),
    };
    is_records.then(|| RecordLayout::new(format, content_type.has_header))
}

pub async fn answer(
    request: &mut Incoming,
    target: Target,
    layout: RecordLayout,
    accept: Option<String>,
) -> Result<Outgoing> {
    let model = target.model.clone();
    let is_csv = layout.format == Format::Csv;
    // A script that is asked for nothing has always answered in JSON.
    let usual = if is_csv && model.service().reads_bodies() { Format::Json } else { layout.format };
    let default = request.app().settings.default_accept.filter(|&format| format != Format::Npy);
    let chosen = Accept::parse(accept.as_deref())?
        .choose(default.unwrap_or(usual), |format| format != Format::Npy)?;
    let stays_text = is_csv || model.takes_tensors() || model.service() == Service::Raw;
    let reading = if stays_text { Reading::Records } else { Reading::Values };
    let records = request.decode(reading, move |body| layout.split(&body, 0, &model)).await?;
    let target = Arc::new(target);
    target.within_deadline(target.dispatch(exchange(&target, records, chosen)?)).await
}

pub fn exchange(
    target: &Target,
    records: Records,
    (format, media_type): (Format, &'static str),
) -> Result<Exchange<Outgoing>> {
    let is_job = target.context.app.settings.platform.is_batch_job;
    if records.all.len() > MAX_TEXT_RECORDS && !is_job && !target.model.takes_tensors() {
        let message = format!("a body has at most {MAX_TEXT_RECORDS} lines of text");
        return Err(Error::new(Kind::TooLarge, message));
    }
    let encode = move |_: &_, lines: Vec<u8>| Ok(Outgoing::new(media_type, lines));
    Ok(Exchange::Records(records, format, Box::new(encode)))
}
