//! `/invocations` for a body of records, as a batch transform job sends it.

use std::sync::Arc;

use berth_codec::{
    media::{Accept, ContentType},
    records::Records,
};
use berth_core::{
    error::{Error, Kind, Result},
    format::Format,
    raw::Message,
};
use berth_serve::{
    Reading,
    dispatch::{Exchange, RecordSyntax, Target},
    registry::Service,
};
use bytes::Bytes;

use crate::http::{Incoming, Outgoing, pass_on};

/// Outside a job, where the platform sets the size.
const MAX_TEXT_RECORDS: usize = 100_000;

/// `None` unless the body is to be read as records, whatever it holds.
pub fn format_of(target: &Target, content_type: &ContentType) -> Option<Format> {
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
    is_records.then_some(format)
}

pub async fn answer(
    request: &mut Incoming,
    target: Target,
    (format, has_header): (Format, bool),
    accept: Option<String>,
) -> Result<Outgoing> {
    let target = Arc::new(target);
    let model = &target.model;
    let is_csv = format == Format::Csv;
    let stays_text = is_csv || model.takes_tensors() || model.service() == Service::Raw;
    let reading = if stays_text { Reading::Records } else { Reading::Values };
    let body = request.decode(reading, Ok).await?;
    if model.is_sagemaker_script()
        && !model.settings.records.are_given
        && let Some(reply) = target.within_deadline(answer_whole(&target, body.clone())).await?
    {
        return Ok(reply);
    }

    // A script that is asked for nothing has always answered in JSON.
    let usual = if is_csv && model.service().reads_bodies() { Format::Json } else { format };
    let default = request.app().settings.default_accept.filter(|&format| format != Format::Npy);
    let chosen = Accept::parse(accept.as_deref())?
        .choose(default.unwrap_or(usual), |format| format != Format::Npy)?;
    let syntax = if is_csv { RecordSyntax::Csv(has_header) } else { RecordSyntax::Json };
    let own = target.clone();
    let answer = async {
        let records = target.context.offload(body.len(), move || own.split_records(&body, syntax));
        target.dispatch(exchange(&target, records.await?, chosen)?).await
    };
    target.within_deadline(answer).await
}

/// As the script's container would ask it. `None` if it raises, as one that reads a record does.
async fn answer_whole(target: &Arc<Target>, body: Bytes) -> Result<Option<Outgoing>> {
    let message = Message { body, ..target.envelope.clone() };
    let context = target.context.clone();
    let exchange = Exchange::Raw(message, Box::new(|_, reply| pass_on(reply, context)));
    match target.dispatch(exchange).await {
        Err(error) if matches!(error.kind, Kind::Handler(_)) => {
            tracing::info!(
                id = target.context.id,
                "the script raised, so it gets each record alone"
            );
            Ok(None)
        }
        reply => reply.map(Some),
    }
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
