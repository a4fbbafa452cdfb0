//! `/invocations` for a model that generates text.

use berth_codec::{Fields, media::Accept, parse_json, records::has_several_lines};
use berth_core::{
    bail,
    error::Result,
    format::{Format, InvocationsFormat, StreamFormat},
    text,
};
use berth_serve::dispatch::{Exchange, RecordSyntax, Target};

use super::{
    invocation::{Invocation, not_text},
    records,
};
use crate::http::{Outgoing, generation_exchange, usual_error};

pub fn decode(invocation: Invocation, target: &Target) -> Result<Exchange<Outgoing>> {
    let is_plain = invocation.content_type_starts("text/plain");
    let format = match invocation.media.map(|given| given.format) {
        _ if is_plain => Format::Json,
        Ok(None) => Format::Json,
        Ok(Some(format @ (Format::Json | Format::JsonLines))) => format,
        _ => return Err(not_text()),
    };
    let accept = Accept::unchecked(invocation.accept.as_deref());
    let chosen = accept.choose(format, |format| matches!(format, Format::Json | Format::JsonLines));
    let text = text::decode(&invocation.body)?;
    let body = if is_plain {
        // Browsers send JSON as text/plain.
        let is_request =
            |fields: &Fields| ["inputs", "messages", "prompt"].iter().any(|key| fields.has(key));
        let fields = Fields::parse(&invocation.body).ok().filter(is_request);
        fields.map_or_else(|| text.into(), Fields::into_value)
    } else if text.trim().is_empty() {
        bail!("the body is empty");
    } else if format == Format::JsonLines || has_several_lines(&text) {
        let lines = target.split_records(text.as_bytes(), RecordSyntax::Json)?;
        return records::exchange(target, lines, chosen?);
    } else {
        parse_json(&text)?
    };

    let settings = &target.model.settings.text;
    let (prompts, reply) = target.decode_prompts(body)?;
    if !prompts.is_streamed {
        chosen?;
    }
    let stream_format = match settings.stream_format {
        _ if accept.names(&["text/event-stream"]) => StreamFormat::Events,
        _ if accept.names(Format::JsonLines.media_types()) => StreamFormat::JsonLines,
        Some(format) => format,
        None if target.model.generation_format() == InvocationsFormat::Lmi => {
            StreamFormat::JsonLines
        }
        None => StreamFormat::Events,
    };
    Ok(generation_exchange((prompts, reply), stream_format, usual_error))
}
