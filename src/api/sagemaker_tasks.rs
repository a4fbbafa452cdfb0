//! `/invocations` for a model that does a task on text or images.

use actix_web::HttpResponse;
use bytes::Bytes;

use super::{
    body::Source,
    exchange,
    media::{self, Accept},
    records::{Job, Layout},
    target::Target,
};
use crate::{
    codec::{
        self, Fields, Format, image,
        records::{Content, Sheet, has_several_lines},
        tasks::{
            Exchange, images,
            pipeline::{self, Style},
        },
    },
    error::{Error, Kind, Result},
    registry::Model,
    task::{Item, Task},
    text,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Body {
    /// It came with no type that says anything.
    Unknown,
    Plain,
    Image,
    Form,
    Typed(Format, bool),
}

enum Decoded {
    One(Exchange),
    Lines(Sheet),
}

fn body_of(content_type: Option<&str>) -> Option<Body> {
    let starts =
        |start: &str| content_type.is_some_and(|given| given.to_lowercase().starts_with(start));
    Some(match media::content_type(content_type) {
        _ if starts("image/") || starts("application/x-image") => Body::Image,
        _ if starts("multipart/form-data") => Body::Form,
        _ if starts("text/plain") || starts("application/x-text") => Body::Plain,
        given => given.ok().map(|given| {
            given.format.map_or(Body::Unknown, |format| Body::Typed(format, given.has_header))
        })?,
    })
}

/// For a model that takes tensors too.
pub fn holds_images(body: &[u8], content_type: Option<&str>) -> bool {
    match body_of(content_type) {
        Some(Body::Image | Body::Form | Body::Plain) => true,
        Some(Body::Unknown) => Format::recognise(body).is_none() || images::are_in_json(body),
        Some(Body::Typed(Format::Json | Format::JsonLines, _)) => {
            image::is_image(body) || images::are_in_json(body)
        }
        Some(Body::Typed(Format::Csv, _)) => {
            text::decode(body).is_ok_and(|text| text.lines().take(2).any(images::is_in_cell))
        }
        Some(Body::Typed(Format::Npy, _)) | None => false,
    }
}

pub async fn answer(
    target: Target,
    task: Task,
    body: impl Source,
    [content_type, accept]: [Option<&str>; 2],
) -> Result<HttpResponse> {
    let is_possible = |kind: &Body| match kind {
        Body::Image | Body::Form => task.takes_images(),
        other => !matches!(other, Body::Typed(Format::Npy, _)),
    };
    let kind = body_of(content_type).filter(is_possible).ok_or_else(|| {
        Error::new(
            Kind::UnsupportedMedia,
            "this model takes application/json, application/jsonlines, text/csv or text/plain",
        )
    })?;
    let (settings, is_lines) =
        (&target.state.settings, matches!(kind, Body::Typed(Format::JsonLines, _)));
    let is_job = settings.platform.is_batch_job;
    let usual = if is_lines || is_job { Format::JsonLines } else { Format::Json };
    let (format, media_type) =
        Accept::parse(accept)?.choose(settings.default_accept.unwrap_or(usual), |_| true)?;
    let format = if is_job && format == Format::Json { Format::JsonLines } else { format };

    let (style, model) =
        (Style::new(task, &target.model.settings.text, format), target.model.clone());
    let content_type = content_type.unwrap_or_default().to_owned();
    let decode = move |body: Bytes| match kind {
        _ if body.trim_ascii().is_empty() => Err(Error::bad_input("the body is empty")),
        Body::Form => {
            let (items, fields) = images::from_form(body, &content_type)?;
            let is_list = items.len() > 1;
            pipeline::of_items(items, is_list, fields, style).map(Decoded::One)
        }
        _ if style.takes_images
            && (kind == Body::Image
                || image::is_image(&body)
                || (matches!(kind, Body::Unknown | Body::Plain)
                    && Format::recognise(&body).is_none())) =>
        {
            pipeline::of_items(vec![images::from_bytes(body)?], false, Fields::default(), style)
                .map(Decoded::One)
        }
        _ => decode_text(&text::decode(&body)?, kind, style, is_job, &model),
    };
    match exchange::decode(&target.state, &target.call, body, decode).await? {
        Decoded::Lines(_) if format == Format::Npy => {
            Err(Error::new(Kind::NotAcceptable, "lines are answered by lines of JSON or CSV"))
        }
        Decoded::Lines(sheet) => {
            Job::new(target, Format::JsonLines).reply(sheet, (format, media_type)).await
        }
        Decoded::One(exchange) => {
            let named = target.adapter_in_model_field(exchange.model.as_deref()).await?;
            let whole = target.within_deadline(target.perform(exchange, named)).await?;
            Ok(HttpResponse::Ok().content_type(media_type).body(whole.body))
        }
    }
}

fn decode_text(
    text: &str,
    kind: Body,
    style: Style,
    is_job: bool,
    model: &Model,
) -> Result<Decoded> {
    // Browsers send JSON as text/plain.
    let is_request = || {
        Fields::parse(text.as_bytes()).is_ok_and(|fields| {
            ["inputs", "input", "query", "question"].iter().any(|key| fields.has(key))
        })
    };
    let body = match kind {
        Body::Typed(Format::Csv, has_header) => {
            let sheet =
                Job::split(text.as_bytes(), 0, model, &Layout::new(Format::Csv, has_header))?;
            return if matches!(style.format, Format::Json | Format::Npy) {
                as_list(sheet, style).map(Decoded::One)
            } else {
                Ok(Decoded::Lines(sheet))
            };
        }
        Body::Plain if is_job => return Ok(Decoded::Lines(Sheet::from_plain(text))),
        Body::Plain if !is_request() => text.into(),
        Body::Typed(Format::JsonLines, _) => return Ok(Decoded::Lines(Sheet::from_json(text))),
        _ if has_several_lines(text) => return Ok(Decoded::Lines(Sheet::from_json(text))),
        _ => codec::parse_json(text)?,
    };
    pipeline::decode(body, style).map(Decoded::One)
}

/// The Hugging Face container answers CSV as it would a list of its lines.
fn as_list(sheet: Sheet, style: Style) -> Result<Exchange> {
    sheet.first_bad().map_or(Ok(()), Err)?;
    let items = sheet.records.into_iter().filter_map(|record| match record.content {
        Content::Texts(texts) => pipeline::item_of(texts).map(Ok),
        Content::Input(cell) => Some(images::from_bytes(cell.into())),
        _ => None,
    });
    pipeline::of_items(items.collect::<Result<Vec<Item>>>()?, true, Fields::default(), style)
}
