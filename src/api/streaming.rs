//! Sends a generation as it grows, as server-sent events or as JSON Lines.

use std::{convert::Infallible, fmt::Display, io::Write};

use actix_web::HttpResponse;
use bytes::Bytes;
use futures_util::stream;

use super::{generation::received, target::Target};
use crate::{
    codec::{Heading, generation::Reply},
    config::StreamFormat,
    error::{Error, Result},
    generation::{Event, Generation},
};

/// A reader that has fallen behind gets about this much at a time.
const CHUNK_SIZE: usize = 32 << 10;

/// actix drops it when the client leaves, which frees the model's slot.
pub struct Source {
    pub target: Target,
    pub heading: Heading,
    pub reply: Box<dyn Reply>,
    pub generation: Generation,
}

struct Stream {
    source: Source,
    format: StreamFormat,
    first: Option<Event>,
    unfinished: usize,
    chunk: Vec<u8>,
}

pub fn respond(format: StreamFormat, source: Source, first: Event) -> HttpResponse {
    let unfinished = source.generation.completions.len();
    let start = Stream { source, format, first: Some(first), unfinished, chunk: Vec::new() };
    let chunks = stream::unfold(start, async |mut stream| {
        Some((Ok::<_, Infallible>(stream.next_chunk().await?), stream))
    });
    let media_type = match format {
        StreamFormat::Events => "text/event-stream; charset=utf-8",
        StreamFormat::JsonLines => "application/jsonlines",
    };
    let mut response = HttpResponse::Ok();
    response.content_type(media_type).insert_header(("cache-control", "no-cache"));
    response.insert_header(("x-accel-buffering", "no")).streaming(chunks)
}

impl Stream {
    async fn next_chunk(&mut self) -> Option<Bytes> {
        while self.unfinished > 0 && self.chunk.len() < CHUNK_SIZE {
            let Source { target, generation, .. } = &mut self.source;
            let event =
                match self.first.take().map(Ok).or_else(|| generation.events.try_recv().ok()) {
                    Some(event) => event,
                    None if !self.chunk.is_empty() => break,
                    None => {
                        target
                            .within_deadline(async { received(generation.events.recv().await) })
                            .await
                    }
                };
            self.take(event);
        }
        (!self.chunk.is_empty()).then(|| std::mem::take(&mut self.chunk).into())
    }

    fn take(&mut self, event: Result<Event>) {
        let event = match event {
            Ok(event) => event,
            Err(error) => return self.fail(&error),
        };
        let Source { heading, reply, generation, .. } = &mut self.source;
        let (index, completions) = (event.completion, &mut generation.completions);
        self.unfinished -= usize::from(event.finish.is_some());
        let text = completions[index].absorb(event);
        let mut pieces = reply.piece(heading, index, &completions[index], text);
        pieces.extend(
            (self.unfinished == 0).then(|| reply.last_piece(heading, completions)).flatten(),
        );
        let says_done =
            self.unfinished == 0 && reply.says_done() && self.format == StreamFormat::Events;
        pieces.iter().for_each(|piece| self.write(piece));
        if says_done {
            self.write("[DONE]");
        }
    }

    /// The status has gone out as 200, so the error is the last event.
    fn fail(&mut self, error: &Error) {
        let call = self.source.target.call.clone();
        call.record_late(error);
        self.unfinished = 0;
        self.write(call.protocol.body(error, true));
    }

    fn write(&mut self, piece: impl Display) {
        // Writing to memory cannot fail.
        _ = match self.format {
            StreamFormat::Events => write!(self.chunk, "data: {piece}\n\n"),
            StreamFormat::JsonLines => writeln!(self.chunk, "{piece}"),
        };
    }
}
