//! The path that every request to generate takes, whatever its dialect: queue the prompts, and
//! reply whole or as a stream.

use actix_web::HttpResponse;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{streaming, target::Target, with_body};
use crate::{
    codec::{
        Whole,
        generation::{Exchange, Part},
    },
    config::{Models, StreamFormat},
    error::{Error, Result},
    generation::{Completion, Event, Generation, Request},
};

/// A byte costs about this many times more to tokenise than to parse.
const TOKENISING_COST: usize = 32;

impl Target {
    /// Settles each part's adapter.
    pub fn address(&self, exchange: &mut Exchange, by_model_name: Option<String>) -> Result<()> {
        if self.model.servable.generation().is_none() {
            let work = self.model.servable.performer().map_or(
                match self.model.kind {
                    Models::Python => "runs in Python",
                    Models::Workflow => "is a workflow",
                    _ => "takes tensors",
                }
                .to_owned(),
                |model| format!("does {}", model.task(None)),
            );
            return Err(Error::bad_input(format!(
                "model {} {work}, and does not generate text",
                self.model.name
            )));
        }
        self.choose_adapters(exchange.parts.iter_mut().map(|part| &mut part.adapter), by_model_name)
    }

    async fn start(&self, part: Part) -> Result<Generation> {
        let (size, Part { adapter, prompts, options }) = (part.size() * TOKENISING_COST, part);
        let adapter = self.adapter(adapter.as_deref()).await?;
        let (model, deadline) = (self.model.clone(), self.call.deadline(&self.model));
        let generate =
            move || model.servable.generate(Request { prompts, options, adapter }, deadline);
        self.state.pool.admit(size, generate).await
    }

    async fn complete(&self, part: Part) -> Result<Vec<Completion>> {
        let Generation { mut completions, mut events } = self.start(part).await?;
        let mut unfinished = completions.len();
        while unfinished > 0 {
            let event = received(events.recv().await)?;
            unfinished -= usize::from(event.finish.is_some());
            completions[event.completion].absorb(event);
        }
        Ok(completions)
    }

    /// Each part holds only its own adapter, so that a list can name more than fit in memory.
    pub async fn whole(&self, exchange: Exchange) -> Result<Whole> {
        let (heading, Exchange { parts, reply, .. }) =
            (self.heading(exchange.parts.iter().map(|part| &part.adapter)), exchange);
        // A reply may repeat its prompts.
        let repeated: usize = parts.iter().map(Part::size).sum();
        let completions: Vec<_> = stream::iter(parts)
            .map(|part| self.complete(part))
            .buffered(self.at_once())
            .try_concat()
            .await?;
        let size = completions
            .iter()
            .map(|one| one.text.len() + 1024 * (one.tokens.len() + one.scored_prompt.len()))
            .sum::<usize>()
            + repeated;
        let model = self.model.clone();
        self.state
            .pool
            .run(size, move || model.metrics.encode.time(|| reply.whole(&heading, completions)))
            .await
    }

    pub async fn answer(
        self,
        mut exchange: Exchange,
        format: StreamFormat,
    ) -> Result<HttpResponse> {
        if !exchange.is_streamed {
            let Whole { body, json_length } = self.within_deadline(self.whole(exchange)).await?;
            return Ok(with_body(HttpResponse::Ok(), body, json_length));
        }
        let heading = self.heading(exchange.parts.iter().map(|part| &part.adapter));
        let (Some(part), None) = (exchange.parts.pop(), exchange.parts.pop()) else {
            return Err(Error::bad_input("a stream takes one adapter for all of its inputs"));
        };
        // Until the first token, a failure can still have its own status.
        let begin = async {
            let mut generation = self.start(part).await?;
            Ok((received(generation.events.recv().await)?, generation))
        };
        let (first, generation) = self.within_deadline(begin).await?;
        Ok(streaming::respond(
            format,
            streaming::Source { target: self, heading, reply: exchange.reply, generation },
            first,
        ))
    }
}

pub fn received(event: Option<Result<Event>>) -> Result<Event> {
    event.unwrap_or_else(|| Err(Error::dropped()))
}
