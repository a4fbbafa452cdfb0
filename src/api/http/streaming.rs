//! Sends a generation whole, or as it grows, as server-sent events or as JSON Lines.

use std::{fmt::Display, io::Write};

use berth_codec::{
    Heading,
    generation::{Decoded, Reply},
};
use berth_core::format::StreamFormat;
use berth_serve::dispatch::{Exchange, TokenStream};
use bytes::Bytes;
use futures_util::stream;

use super::{outgoing::Outgoing, protocol::ErrorBody};

/// A reader that has fallen behind gets about this much at a time.
const CHUNK_SIZE: usize = 32 << 10;

pub fn generation_exchange(
    (prompts, reply): Decoded,
    format: StreamFormat,
    error_body: ErrorBody,
) -> Exchange<Outgoing> {
    if !prompts.is_streamed {
        let encode =
            move |heading: &_, completions| Ok(Outgoing::json(reply.whole(heading, completions)));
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
            match self.tokens.next().await {
                Ok((index, text)) => self.write_token(index, text),
                // The status has gone out as 200, so the error is the last event.
                Err(error) => self.write((self.error_body)(&error, true)),
            }
        }
        (!self.chunk.is_empty()).then(|| std::mem::take(&mut self.chunk).into())
    }

    fn write_token(&mut self, index: usize, text: String) {
        let completion = &self.tokens.completions()[index];
        for piece in self.reply.piece(&self.heading, index, completion, text) {
            self.write(piece);
        }
        if !self.tokens.is_finished() {
            return;
        }
        if let Some(piece) = self.reply.last_piece(&self.heading, self.tokens.completions()) {
            self.write(piece);
        }
        if self.reply.says_done() && self.format == StreamFormat::Events {
            self.write("[DONE]");
        }
    }

    fn write(&mut self, piece: impl Display) {
        // Writing to memory cannot fail.
        _ = match self.format {
            StreamFormat::Events => write!(self.chunk, "data: {piece}\n\n"),
            StreamFormat::JsonLines => writeln!(self.chunk, "{piece}"),
        };
    }
}
