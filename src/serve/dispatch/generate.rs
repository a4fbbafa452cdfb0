//! Queues prompts, and gathers their tokens or hands them on as they come.

use std::sync::Arc;

use berth_codec::{
    Group, Heading,
    generation::{Prompts, size_of_prompts},
};
use berth_core::{
    bad_input, bail,
    error::{Error, Result},
    generation::{Completion, Event, Generation, Options, Prompt, Request},
};
use berth_runtime::service::GenerateService;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::target::Target;

/// A byte costs about this many times more to tokenise than to parse.
const TOKENISING_COST: usize = 32;

/// Dropping it frees the model's slot.
pub struct TokenStream {
    target: Arc<Target>,
    generation: Generation,
    first: Option<Event>,
    unfinished: usize,
}

impl Target {
    fn generator(&self) -> Result<&Arc<dyn GenerateService>> {
        self.model.services.generate.as_ref().ok_or_else(|| {
            let name = &self.model.name;
            let work = self.model.service();
            bad_input!("model {name} {work}, and does not generate text")
        })
    }

    pub(super) async fn address_prompts(&self, prompts: &mut Prompts) -> Result<Heading> {
        self.generator()?;
        self.address(&mut prompts.groups, prompts.model.take()).await
    }

    async fn start(&self, group: Group<Prompt>, options: Arc<Options>) -> Result<Generation> {
        let size = TOKENISING_COST * size_of_prompts(&group.items, &options);
        let call = self.call(self.load_adapter(group.adapter.as_deref()).await?);
        let generator = self.generator()?.clone();
        let request = Request { prompts: group.items, options };
        self.pool().admit(size, move || generator.generate(request, call)).await
    }

    async fn complete(
        &self,
        group: Group<Prompt>,
        options: Arc<Options>,
    ) -> Result<Vec<Completion>> {
        let Generation { mut completions, mut events } = self.start(group, options).await?;
        let mut unfinished = completions.len();
        while unfinished > 0 {
            let event = received(events.recv().await)?;
            unfinished -= usize::from(event.finish.is_some());
            completions[event.completion].absorb(event);
        }
        Ok(completions)
    }

    /// Each group holds only its own adapter, so that a list can name more than fit in memory.
    pub(super) async fn generate(&self, prompts: Prompts) -> Result<Vec<Completion>> {
        let groups = stream::iter(prompts.groups);
        let completions = groups.map(|group| self.complete(group, prompts.options.clone()));
        completions.buffered(self.at_once()).try_concat().await
    }

    /// Waits for the first token, since until then a failure can still have its own status.
    pub(super) async fn stream(self: &Arc<Self>, prompts: Prompts) -> Result<TokenStream> {
        let Ok::<[_; 1], _>([group]) = prompts.groups.try_into() else {
            bail!("a stream takes one adapter for all of its inputs");
        };
        let mut generation = self.start(group, prompts.options).await?;
        let first = Some(received(generation.events.recv().await)?);
        let unfinished = generation.completions.len();
        Ok(TokenStream { target: self.clone(), generation, first, unfinished })
    }
}

impl TokenStream {
    pub fn completions(&self) -> &[Completion] {
        &self.generation.completions
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Whether [`Self::next`] need not wait.
    pub fn is_ready(&self) -> bool {
        self.first.is_some() || !self.generation.events.is_empty()
    }

    /// Which completion has grown, and by what text. An error finishes the stream.
    pub async fn next(&mut self) -> Result<(usize, String)> {
        let events = &mut self.generation.events;
        let event = match self.first.take() {
            Some(first) => Ok(first),
            None => self.target.within_deadline(async { received(events.recv().await) }).await,
        };
        let event = event.inspect_err(|error| {
            self.unfinished = 0;
            self.target.context.record_late(error);
        })?;
        self.unfinished -= usize::from(event.finish.is_some());
        Ok((event.completion, self.generation.completions[event.completion].absorb(event)))
    }
}

fn received(event: Option<Result<Event>>) -> Result<Event> {
    event.unwrap_or_else(|| Err(Error::dropped()))
}
