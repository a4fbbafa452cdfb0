//! Queues prompts, and gathers their tokens or hands them on as they come.

use std::sync::Arc;

use berth_codec::{
    Group, Heading, Json,
    generation::{Prompts, Reply, size_of_prompts},
};
use berth_core::{
    bad_input, bail,
    error::{Error, Result},
    generation::{Chat, Completion, Delta, Event, Generation, Options, Prompt, Request},
    media::Media,
    memory::Permit,
};
use berth_runtime::service::GenerateService;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};

use super::target::{AT_ONCE, Target};
use crate::pool::{INLINE_BYTES, TOKENISING_COST};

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

    pub(super) async fn address_prompts(
        &self,
        prompts: &mut Prompts,
        memory: &Permit,
    ) -> Result<Heading> {
        self.generator()?;
        self.address(&mut prompts.groups, prompts.model.take(), memory).await
    }

    async fn resolve_images(&self, images: &mut [Media], memory: &Permit) -> Result<()> {
        let limit = &self.model.settings.max_images;
        if images.len() > limit.value {
            bail!("the chat has {} images, and the limit is {limit}", images.len());
        }
        let registry = &self.context.app.registry;
        try_join_all(images.iter_mut().map(|image| registry.resolve(image, memory))).await.map(drop)
    }

    async fn start(
        &self,
        mut group: Group<Prompt>,
        options: Arc<Options>,
        memory: &Permit,
    ) -> Result<Generation> {
        for prompt in &mut group.items {
            if let Prompt::Chat(Chat { images, .. }) = prompt
                && !images.is_empty()
            {
                Box::pin(self.resolve_images(images, memory)).await?;
            }
        }
        // Setting up an answer, or one of its biases, costs about as much as tokenising a byte.
        let setting_up = group.items.len() * options.n * (1 + options.logit_bias.len());
        let size = TOKENISING_COST * (size_of_prompts(&group.items, &options) + setting_up);
        // Compiling a grammar may take long, however short it is.
        let size = if options.guidance.has_grammar() { size.max(INLINE_BYTES + 1) } else { size };
        let adapter = self.load_adapter(group.adapter.as_deref()).await?;
        self.check_passage(group.adapter.as_deref(), adapter.as_deref())?;
        let call = self.call(adapter, memory);
        let generator = self.generator()?.clone();
        let request = Request { prompts: group.items, options };
        self.context.admit(size, move || generator.generate(request, call)).await
    }

    async fn complete(
        &self,
        group: Group<Prompt>,
        options: Arc<Options>,
        memory: &Permit,
    ) -> Result<Vec<Completion>> {
        let mut generation = self.start(group, options, memory).await?;
        let mut unfinished = generation.completions.len();
        while unfinished > 0 {
            let event = generation.next().await?;
            unfinished -= usize::from(event.finish.is_some());
            generation.completions[event.completion].absorb(event);
        }
        Ok(generation.completions)
    }

    /// Each group holds only its own adapter, so that a list can name more than fit in memory.
    pub(super) async fn generate(
        &self,
        prompts: Prompts,
        memory: &Permit,
    ) -> Result<Vec<Completion>> {
        // Each group has a place in the queue, which one request must not fill.
        let groups = stream::iter(prompts.groups);
        let completions = groups.map(|group| self.complete(group, prompts.options.clone(), memory));
        completions.buffered(AT_ONCE.min(self.model.settings.max_queue.value)).try_concat().await
    }

    /// Waits for the first token, since until then a failure can still have its own status.
    pub(super) async fn stream(
        self: &Arc<Self>,
        prompts: Prompts,
        memory: &Permit,
    ) -> Result<TokenStream> {
        let Ok::<[_; 1], _>([group]) = prompts.groups.try_into() else {
            bail!("a stream takes one adapter for all of its inputs");
        };
        let mut generation = self.start(group, prompts.options, memory).await?;
        let first = Some(generation.next().await?);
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
        self.first.is_some() || self.generation.is_ready()
    }

    /// The events for what [`Self::next`] has just given.
    pub fn pieces<'a>(
        &'a self,
        reply: &'a dyn Reply,
        heading: &Heading,
        index: usize,
        delta: Delta,
    ) -> impl Iterator<Item = Json<'a>> + use<'a> {
        let completions = self.completions();
        let piece = reply.piece(heading, index, &completions[index], delta);
        let last = self.is_finished().then(|| reply.last_piece(heading, completions)).flatten();
        piece.into_iter().chain(last.map(Json::from))
    }

    /// Finishes the stream, whose status has been counted as 200.
    pub fn fail(&mut self, error: &Error) {
        self.unfinished = 0;
        self.target.context.record_late(error);
    }

    /// Which completion has grown, and by what.
    pub async fn next(&mut self) -> Result<(usize, Delta)> {
        let event = match self.first.take() {
            Some(first) => first,
            None => self.target.within_deadline(self.generation.next()).await?,
        };
        self.unfinished -= usize::from(event.finish.is_some());
        Ok((event.completion, self.generation.completions[event.completion].absorb(event)))
    }
}
