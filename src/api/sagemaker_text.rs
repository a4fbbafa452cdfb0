//! `/invocations` for a model that generates text.

use actix_web::HttpResponse;
use bytes::Bytes;

use super::{
    body::Source,
    exchange,
    media::{self, Accept},
    records::Job,
    target::Target,
};
use crate::{
    codec::{
        self, Fields, Format,
        generation::{Exchange, invocations},
        records::{Sheet, has_several_lines},
    },
    config::{InvocationsFormat, StreamFormat},
    error::{Error, Kind, Result},
    text,
};

enum Decoded {
    One(Exchange),
    Lines(Sheet),
}

pub async fn answer(
    target: Target,
    body: impl Source,
    [content_type, accept]: [Option<&str>; 2],
) -> Result<HttpResponse> {
    let settings = &target.model.settings.text;
    let (shape, accept) = (settings.generation_format(), Accept::unchecked(accept));
    let is_plain = content_type.is_some_and(|given| given.to_lowercase().starts_with("text/plain"));
    let format = match media::content_type(content_type).map(|given| given.format) {
        _ if is_plain => Format::Json,
        Ok(None) => Format::Json,
        Ok(Some(format @ (Format::Json | Format::JsonLines))) => format,
        _ => {
            let message =
                "this model takes application/json, application/jsonlines, text/csv or text/plain";
            return Err(Error::new(Kind::UnsupportedMedia, message));
        }
    };
    let decode = move |body: Bytes| {
        let text = text::decode(&body)?;
        let value = match is_plain {
            // Browsers send JSON as text/plain.
            true => match Fields::parse(&body) {
                Ok(fields)
                    if ["inputs", "messages", "prompt"].iter().any(|key| fields.has(key)) =>
                {
                    fields.into_value()
                }
                _ => text.into(),
            },
            false if text.trim().is_empty() => return Err(Error::bad_input("the body is empty")),
            false if format == Format::JsonLines || has_several_lines(&text) => {
                return Ok(Decoded::Lines(Sheet::from_json(&text)));
            }
            false => codec::parse_json(&text)?,
        };
        invocations::decode_value(value, shape).map(Decoded::One)
    };
    let media_type =
        accept.choose(format, |format| matches!(format, Format::Json | Format::JsonLines));
    let mut exchange = match exchange::decode(&target.state, &target.call, body, decode).await? {
        Decoded::One(exchange) => exchange,
        Decoded::Lines(sheet) => {
            return Job::new(target, Format::JsonLines).reply(sheet, media_type?).await;
        }
    };
    let named = target.adapter_in_model_field(exchange.model.as_deref()).await?;
    target.address(&mut exchange, named)?;
    if !exchange.is_streamed {
        media_type?;
    }
    let stream_format = match settings.stream_format {
        _ if accept.names(&["text/event-stream"]) => StreamFormat::Events,
        _ if accept.names(Format::JsonLines.media_types()) => StreamFormat::JsonLines,
        Some(format) => format,
        None if shape == InvocationsFormat::Lmi => StreamFormat::JsonLines,
        None => StreamFormat::Events,
    };
    target.answer(exchange, stream_format).await
}
