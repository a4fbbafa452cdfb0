//! The path that every request for text takes, whatever its dialect: find the adapter, queue the
//! prompts, and reply whole or as a stream.

use std::{sync::Arc, time::SystemTime};

use actix_web::HttpResponse;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Shared, call::Call, exchange, streaming, with_body};
use crate::{
    codec::generation::{Exchange, Heading, Part, Whole},
    config::StreamFormat,
    error::{Error, Kind, Result, quoted},
    generation::{Completion, Event, Generation, Request},
    registry::{Model, Resolved},
};

/// A byte costs about this many times more to tokenise than to parse.
const TOKENISING_COST: usize = 32;
/// How many of one request's records, or adapters, are worked on together.
const AT_ONCE: usize = 64;

/// One request to one model.
pub struct Target {
    pub state: Shared,
    pub call: Arc<Call>,
    pub model: Arc<Model>,
    /// The adapters that were named outside the body.
    pub adapters: Vec<String>,
}

impl Target {
    pub fn new(state: Shared, call: Arc<Call>, (model, adapter): Resolved) -> Result<Self> {
        call.model.get_or_init(|| model.clone());
        if model.servable.generation().is_none() {
            return Err(Error::bad_input(format!(
                "model {} takes tensors, and does not generate text",
                model.name
            )));
        }
        let adapters = call.adapters.iter().cloned().chain(adapter).collect();
        Ok(Self { state, call, model, adapters })
    }

    pub async fn within_deadline<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        exchange::within(&self.state, &self.call, &self.model.settings.request_timeout, work).await
    }

    /// Settles each part's adapter, which all the ways of naming one must agree on.
    pub fn choose_adapters(
        &self,
        exchange: &mut Exchange,
        by_model_name: Option<String>,
    ) -> Result<()> {
        if let (Some(name), [_, _, ..]) =
            (self.adapters.iter().chain(&by_model_name).next(), &exchange.parts[..])
        {
            return Err(Error::bad_input(format!(
                "the request names {}, and other adapters in its list",
                quoted(name)
            )));
        }
        for part in &mut exchange.parts {
            let wants_base = part.adapter.take_if(|name| name.is_empty()).is_some();
            let mut named = self.adapters.iter().chain(&by_model_name).chain(&part.adapter);
            let first = named.next().cloned();
            if let Some((first, other)) =
                first.as_ref().zip(named.find(|other| Some(*other) != first.as_ref()))
            {
                return Err(Error::bad_input(format!(
                    "the request names two adapters, {} and {}",
                    quoted(first),
                    quoted(other)
                )));
            }
            part.adapter =
                first.or_else(|| self.model.adapters.as_ref()?.own.clone().filter(|_| !wants_base));
            part.adapter.iter().for_each(|name| self.call.note_adapter(name));
        }
        Ok(())
    }

    async fn start(&self, part: Part) -> Result<Generation> {
        let (size, Part { adapter, prompts, options }) = (part.size() * TOKENISING_COST, part);
        let adapter = match (&adapter, &self.model.adapters) {
            (Some(name), Some(adapters)) => Some(adapters.get(name).await?),
            _ => exchange::refuse_adapter(adapter.as_deref()).map(|()| None)?,
        };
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

    fn heading(&self, exchange: &Exchange) -> Heading {
        let adapter = exchange
            .parts
            .first()
            .filter(|_| exchange.parts.len() == 1)
            .and_then(|part| part.adapter.clone());
        Heading {
            id: self.call.reply_id().to_owned(),
            model: adapter.unwrap_or_else(|| self.model.name.clone()),
            version: self.model.version.clone(),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
        }
    }

    /// Each part holds only its own adapter, so that a list can name more than fit in memory.
    pub async fn whole(&self, exchange: Exchange) -> Result<Whole> {
        let (heading, Exchange { parts, reply, .. }) = (self.heading(&exchange), exchange);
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

    /// A request must not fill the queue by itself.
    pub fn at_once(&self) -> usize {
        AT_ONCE.min(self.model.settings.max_queue.value)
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
        let heading = self.heading(&exchange);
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
    event.unwrap_or_else(|| {
        Err(Error::new(Kind::Internal, "the model stopped while it held this request"))
    })
}
