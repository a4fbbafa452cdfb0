//! `/invocations` for a model that does a task on text, images or speech.

use berth_codec::{
    Fields, image,
    media::Accept,
    parse_json,
    records::{Records, has_several_lines},
    sagemaker::tasks::{self, Style},
    tasks::{Decoded, images},
};
use berth_core::{
    bail,
    error::{Error, Kind, Result},
    format::Format,
    task::Task,
    text,
};
use berth_serve::dispatch::{Exchange, RecordSyntax, Target};

use super::{
    invocation::{Invocation, not_text},
    records,
};
use crate::http::Outgoing;

#[derive(Clone, Copy, PartialEq, Eq)]
enum BodyType {
    /// It came with no type that says anything.
    Unknown,
    Plain,
    /// An image or a recording.
    File,
    Form,
    Typed(Format),
}

enum Read {
    One(Decoded),
    Lines(Records),
}

fn body_type(invocation: &Invocation) -> Option<BodyType> {
    let starts = |start| invocation.content_type_starts(start);
    match &invocation.media {
        Ok(given) => Some(given.format.map_or(BodyType::Unknown, BodyType::Typed)),
        _ if ["image/", "application/x-image", "audio/", "video/"].into_iter().any(starts) => {
            Some(BodyType::File)
        }
        _ if starts("multipart/form-data") => Some(BodyType::Form),
        _ if starts("text/plain") || starts("application/x-text") => Some(BodyType::Plain),
        _ => None,
    }
}

fn not_a_file() -> Error {
    let message = "this model takes a file as image/*, audio/* or multipart/form-data, or its base64 in application/json";
    Error::new(Kind::UnsupportedMedia, message)
}

pub fn holds_images(invocation: &Invocation) -> bool {
    let body = &invocation.body;
    match body_type(invocation) {
        Some(BodyType::File | BodyType::Form | BodyType::Plain) => true,
        Some(BodyType::Unknown) => Format::recognise(body).is_none() || images::are_in_json(body),
        Some(BodyType::Typed(Format::Json | Format::JsonLines)) => {
            image::is_image(body) || images::are_in_json(body)
        }
        Some(BodyType::Typed(Format::Csv)) => {
            text::decode(body).is_ok_and(|text| text.lines().take(2).any(images::is_in_cell))
        }
        Some(BodyType::Typed(Format::Npy)) | None => false,
    }
}

pub fn decode(invocation: Invocation, target: &Target, task: Task) -> Result<Exchange<Outgoing>> {
    let is_possible = |kind: &BodyType| match kind {
        BodyType::File | BodyType::Form => task.takes_files(),
        other => *other != BodyType::Typed(Format::Npy),
    };
    let unsupported = if task.takes_files() { not_a_file } else { not_text };
    let kind = body_type(&invocation).filter(is_possible).ok_or_else(unsupported)?;
    let settings = &target.context.app.settings;
    let is_job = settings.platform.is_batch_job;
    let wants_lines = is_job || kind == BodyType::Typed(Format::JsonLines);
    let usual = if wants_lines { Format::JsonLines } else { Format::Json };
    let accept = Accept::parse(invocation.accept.as_deref())?;
    let (format, media_type) = accept.choose(settings.default_accept.unwrap_or(usual), |_| true)?;
    let format = if is_job && format == Format::Json { Format::JsonLines } else { format };
    match read(invocation, kind, target, target.task_style(task, format))? {
        Read::Lines(_) if format == Format::Npy => {
            Err(Error::new(Kind::NotAcceptable, "lines are answered by lines of JSON or CSV"))
        }
        Read::Lines(lines) => records::exchange(target, lines, (format, media_type)),
        Read::One((inputs, reply)) => Ok(Exchange::Task(
            inputs,
            Box::new(move |heading, answers| {
                Ok(Outgoing::new(media_type, tasks::encode(format, reply, heading, answers)?))
            }),
        )),
    }
}

fn read(invocation: Invocation, kind: BodyType, target: &Target, style: Style) -> Result<Read> {
    let Invocation { body, content_type, media, .. } = invocation;
    if body.trim_ascii().is_empty() {
        bail!("the body is empty");
    }
    if kind == BodyType::Form {
        return tasks::of_form(body, &content_type.unwrap_or_default(), style).map(Read::One);
    }
    let is_untyped =
        matches!(kind, BodyType::Unknown | BodyType::Plain) && Format::recognise(&body).is_none();
    if style.takes_files && (kind == BodyType::File || is_untyped || image::is_image(&body)) {
        return tasks::of_item(images::from_bytes(body)?, style).map(Read::One);
    }
    let text = text::decode(&body)?;
    // Browsers send JSON as text/plain.
    let is_request = || {
        let keys = ["inputs", "input", "query", "question"];
        Fields::parse(text.as_bytes()).is_ok_and(|fields| keys.iter().any(|key| fields.has(key)))
    };
    let is_job = target.context.app.settings.platform.is_batch_job;
    let split = |syntax| target.split_records(text.as_bytes(), syntax);
    let value = match kind {
        BodyType::Typed(Format::Csv) => {
            let lines = split(RecordSyntax::Csv(media?.has_header))?;
            if matches!(style.format, Format::Json | Format::Npy) {
                return as_list(lines, style).map(Read::One);
            }
            return Ok(Read::Lines(lines));
        }
        BodyType::Plain if is_job => return split(RecordSyntax::Lines).map(Read::Lines),
        BodyType::Plain if !is_request() => text.as_ref().into(),
        _ if kind == BodyType::Typed(Format::JsonLines) || has_several_lines(&text) => {
            return split(RecordSyntax::Json).map(Read::Lines);
        }
        _ => parse_json(&text)?,
    };
    tasks::decode(value, style).map(Read::One)
}

/// The Hugging Face container answers CSV as it would a list of its lines.
fn as_list(mut lines: Records, style: Style) -> Result<Decoded> {
    if let Some(error) = lines.errors().next() {
        return Err(error);
    }
    let inputs = lines.all.iter_mut().filter_map(|record| record.take_input());
    let items = inputs.map(|input| input.into_item(lines.layout.columns(), style.takes_files));
    tasks::of_items(items.collect::<Result<_>>()?, true, Fields::default(), style)
}
