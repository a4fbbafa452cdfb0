//! Sends a generation whole, or as it grows, as server-sent events or as JSON Lines.

use berth_codec::{
    Heading,
    generation::{Decoded, Reply},
};
use berth_core::{
    error::Result,
    format::StreamFormat,
    generation::{Completion, Delta},
};
use berth_serve::dispatch::{Exchange, TokenStream};
use bytes::Bytes;
use futures_util::stream;
use serde_json::Value;

use super::{outgoing::Outgoing, protocol::ErrorBody};

/// A reader that has fallen behind gets about this much at a time.
const CHUNK_SIZE: usize = 32 << 10;

pub fn generation_exchange(
    (prompts, reply): Decoded,
    format: StreamFormat,
    error_body: ErrorBody,
) -> Exchange<Outgoing> {
    if !prompts.is_streamed {
        let encode = move |heading: &Heading, completions: Vec<Completion>| {
            reply.whole(heading, &completions).encode(&heading.memory).map(Outgoing::json)
        };
        return Exchange::Generate(prompts, Box::new(encode));
    }
    let encode = move |heading: &Heading, tokens| {
        let heading = heading.clone();
        Ok(EventStream { tokens, heading, reply, format, error_body, chunk: Vec::new() }.respond())
    };
    Exchange::Stream(prompts, Box::new(encode))
}

/// actix drops it when the client leaves, which frees the model's slot.
struct EventStream {
    tokens: TokenStream,
    heading: Heading,
    reply: Box<dyn Reply>,
    format: StreamFormat,
    error_body: ErrorBody,
    chunk: Vec<u8>,
}

impl EventStream {
    fn respond(self) -> Outgoing {
        let media_type = match self.format {
            StreamFormat::Events => "text/event-stream; charset=utf-8",
            StreamFormat::JsonLines => "application/jsonlines",
        };
        let chunks = stream::unfold(self, |mut events| async {
            Some((Ok(events.next_chunk().await?), events))
        });
        let reply = Outgoing::stream(chunks).header("content-type", media_type);
        reply.header("cache-control", "no-cache").header("x-accel-buffering", "no")
    }

    async fn next_chunk(&mut self) -> Option<Bytes> {
        while !self.tokens.is_finished()
            && (self.chunk.is_empty() || (self.tokens.is_ready() && self.chunk.len() < CHUNK_SIZE))
        {
            let token = self.tokens.next().await;
            // The status has gone out as 200, so an error is the last event.
            if let Err(error) = token.and_then(|(index, delta)| self.write_token(index, delta)) {
                self.tokens.fail(&error);
                frame_named(&mut self.chunk, self.format, &(self.error_body)(&error, true));
            }
        }
        let chunk = Some(std::mem::take(&mut self.chunk)).filter(|chunk| !chunk.is_empty())?;
        Some(chunk.into())
    }

    fn write_token(&mut self, index: usize, delta: Delta) -> Result<()> {
        let Self { tokens, heading, reply, format, chunk, .. } = self;
        for event in reply.named_events(heading, &tokens.completions()[index], &delta) {
            frame_named(chunk, *format, &event);
        }
        for piece in tokens.pieces(&**reply, heading, index, delta) {
            let body = piece.encode(&heading.memory)?.body;
            frame(chunk, *format, &body);
            heading.memory.refund(body.len());
        }
        if tokens.is_finished() && reply.says_done() && *format == StreamFormat::Events {
            frame(chunk, *format, b"[DONE]");
        }
        Ok(())
    }
}

/// A server-sent event is named by its `type`, if it has one.
fn frame_named(chunk: &mut Vec<u8>, format: StreamFormat, event: &Value) {
    if let Some(name) = event["type"].as_str().filter(|_| format == StreamFormat::Events) {
        chunk.extend_from_slice(format!("event: {name}\n").as_bytes());
    }
    frame(chunk, format, event.to_string().as_bytes());
}

fn frame(chunk: &mut Vec<u8>, format: StreamFormat, piece: &[u8]) {
    let (start, end) = match format {
        StreamFormat::Events => ("data: ", "\n\n"),
        StreamFormat::JsonLines => ("", "\n"),
    };
    [start.as_bytes(), piece, end.as_bytes()].iter().for_each(|part| chunk.extend_from_slice(part));
}
