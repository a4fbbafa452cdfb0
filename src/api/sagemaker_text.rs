//! `/invocations` for a model that generates text.

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;

use super::{
    generation::{self, Target},
    media::{self, Accept},
};
use crate::{
    codec::{
        Format,
        generation::{Exchange, Fields, invocations},
    },
    config::{InvocationsFormat, StreamFormat},
    error::{Error, Kind, Result},
    text,
};

pub async fn answer(
    target: Target,
    http: &HttpRequest,
    payload: web::Payload,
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
    // Browsers send JSON as text/plain.
    let has_prompt = |body: &[u8]| {
        Fields::parse(body)
            .is_ok_and(|fields| ["inputs", "messages", "prompt"].iter().any(|key| fields.has(key)))
    };
    let decode = move |body: Bytes| match is_plain && !has_prompt(&body) {
        true => Ok(vec![(None, invocations::decode_value(text::decode(&body)?.into(), shape)?)]),
        false => invocations::decode(&body, format == Format::JsonLines, shape),
    };
    let mut exchanges =
        generation::decode(&target.state, &target.call, http, payload, decode).await?;
    for (line, exchange) in &mut exchanges {
        let chosen = adapter_in_model_field(&target, exchange)
            .await
            .and_then(|name| target.choose_adapters(exchange, name));
        chosen.map_err(|error| {
            line.iter().fold(error, |error, line| error.at(format_args!("line {line}")))
        })?;
    }

    let is_streamed = exchanges.iter().any(|(_, exchange)| exchange.is_streamed);
    let media_type =
        accept.choose(format, |format| matches!(format, Format::Json | Format::JsonLines));
    let media_type = if is_streamed { format.media_type() } else { media_type?.1 };
    let stream_format = match settings.stream_format {
        _ if accept.names(&["text/event-stream"]) => StreamFormat::Events,
        _ if accept.names(Format::JsonLines.media_types()) => StreamFormat::JsonLines,
        Some(format) => format,
        None if shape == InvocationsFormat::Lmi => StreamFormat::JsonLines,
        None => StreamFormat::Events,
    };
    match exchanges.pop_if(|(line, _)| line.is_none()) {
        Some((_, exchange)) => target.answer(exchange, stream_format).await,
        None => {
            let records =
                exchanges.into_iter().map(|(line, exchange)| (line.unwrap_or(1), exchange));
            target.answer_lines(records.collect(), media_type).await
        }
    }
}

/// Clients put anything in `model`, so an unknown name matters only where it could be a mistyped
/// adapter.
pub async fn adapter_in_model_field(
    target: &Target,
    exchange: &Exchange,
) -> Result<Option<String>> {
    let Some(name) = exchange.model.as_deref().filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    let has_adapters =
        target.model.adapters.as_ref().is_some_and(|adapters| adapters.may_have_any());
    let resolving = target.state.registry.resolve(name, None);
    match target.within_deadline(resolving).await {
        Ok((model, adapter)) if model.name == target.model.name => Ok(adapter),
        Ok((other, _)) => Err(Error::bad_input(format!(
            "to reach model {}, name it in X-Amzn-SageMaker-Target-Model",
            other.name
        ))),
        Err(error) if error.kind == Kind::NotFound && !has_adapters => Ok(None),
        Err(error) => Err(error),
    }
}
