//! Chooses a request's service, calls it, and has the answer encoded.

use std::sync::Arc;

use berth_codec::{Heading, generation::size_of_prompts, workflow::Datum};
use berth_core::{
    error::Result,
    generation::Completion,
    infer::{Request, Response},
    memory::Permit,
};

use super::{
    dialect::{Dialect, Encoder, Exchange},
    target::{Passage, Target},
};
use crate::registry::Service;

impl Target {
    /// `open` gives a new request of about `size` bytes, which is refused if too many wait already.
    pub async fn answer<D: Dialect>(
        self: &Arc<Self>,
        size: usize,
        open: impl FnOnce() -> Result<D> + Send + 'static,
    ) -> Result<D::Reply> {
        if self.model.may_have_hooks() {
            let dialect = self.context.admit(size, open).await?;
            return Box::pin(self.answer_within(size, dialect, &self.context.memory)).await;
        }
        let target = self.clone();
        let decode = move || target.model.metrics.decode.time(|| target.decode(open()?));
        let exchange = self.context.admit(size, decode).await?;
        self.dispatch(exchange).await
    }

    /// For a record or a step, whose request has been admitted already.
    pub(super) async fn answer_within<D: Dialect>(
        self: &Arc<Self>,
        size: usize,
        dialect: D,
        memory: &Permit,
    ) -> Result<D::Reply> {
        let mut target = self.clone();
        if self.model.may_have_hooks() {
            target = Box::pin(self.through_hooks(dialect.json())).await?.unwrap_or(target);
        }
        let decoder = target.clone();
        let exchange = self.context.offload(size, move || decoder.decode(dialect)).await?;
        target.dispatch_within(exchange, memory).await
    }

    fn decode<D: Dialect>(&self, dialect: D) -> Result<Exchange<D::Reply>> {
        let charge = |service| self.context.memory.grow_to(dialect.cost(service));
        let mut service = self.model.service();
        if self.model.takes_images_and_tensors() {
            // Looking for images takes memory too.
            charge(Service::Infer)?;
            if !dialect.holds_images() {
                service = Service::Infer;
            }
        }
        self.refuse_stray_adapter(service)?;
        charge(service)?;
        match service {
            Service::Infer => dialect.tensors(self),
            Service::Generate if matches!(self.passage, Passage::Before(_)) => dialect.raw(self),
            Service::Generate => dialect.prompts(self),
            Service::Task(task) => dialect.task(self, task),
            Service::Raw => dialect.raw(self),
            Service::Workflow => dialect.workflow(self),
        }
    }

    pub async fn dispatch<R: Send + 'static>(self: &Arc<Self>, exchange: Exchange<R>) -> Result<R> {
        self.dispatch_within(exchange, &self.context.memory).await
    }

    /// The larger futures are boxed, so that a small request need not move them around.
    pub(super) async fn dispatch_within<R: Send + 'static>(
        self: &Arc<Self>,
        exchange: Exchange<R>,
        memory: &Permit,
    ) -> Result<R> {
        let heading = || self.heading(None, memory);
        match exchange {
            Exchange::Infer(request, encoder) => {
                let response = self.infer(request, memory).await?;
                // Axes of no length hold no bytes, and still take text.
                let shapes = response.tensors.iter().flat_map(|tensor| tensor.shape());
                let size = response.size_in_bytes().max(shapes.copied().max().unwrap_or(0));
                self.encode(encoder, heading(), size, response).await
            }
            Exchange::Generate(mut prompts, encoder) => {
                let heading = Box::pin(self.address_prompts(&mut prompts, memory)).await?;
                // A reply may repeat its prompts.
                let groups = prompts.groups.iter();
                let repeated: usize =
                    groups.map(|group| size_of_prompts(&group.items, &prompts.options)).sum();
                let completions = Box::pin(self.generate(prompts, memory)).await?;
                let size: usize = completions.iter().map(Completion::size).sum();
                self.encode(encoder, heading, size + repeated, completions).await
            }
            Exchange::Stream(mut prompts, encoder) => {
                let heading = Box::pin(self.address_prompts(&mut prompts, memory)).await?;
                encoder(&heading, Box::pin(self.stream(prompts, memory)).await?)
            }
            Exchange::Task(mut inputs, encoder) => {
                let named = inputs.model.take();
                let heading = Box::pin(self.address(&mut inputs.groups, named, memory)).await?;
                let (answers, size) = Box::pin(self.perform(inputs, memory)).await?;
                self.encode(encoder, heading, size, answers).await
            }
            Exchange::Raw(message, encoder) => {
                let reply = self.call_handler_whole(message, memory).await?;
                self.encode(encoder, heading(), reply.size(), reply).await
            }
            Exchange::RawStream(message, encoder) => {
                encoder(&heading(), self.call_handler(message, memory).await?)
            }
            Exchange::Workflow(input, form, encoder) => {
                let answer = self.run_workflow(input, form, memory).await?;
                self.encode(encoder, heading(), answer.size(), answer).await
            }
            Exchange::WorkflowEach(inputs, parameters, encoder) => {
                let answers = Box::pin(self.run_workflow_each(inputs, &parameters, memory)).await?;
                let size = answers.iter().map(Datum::size).sum();
                self.encode(encoder, heading(), size, answers).await
            }
            Exchange::Records(records, format, encoder) => {
                let (lines, _) = self.answer_records(records, format.into()).await?;
                encoder(&heading(), lines)
            }
        }
    }

    async fn infer(self: &Arc<Self>, request: Request, memory: &Permit) -> Result<Response> {
        if let Some(service) = &self.model.services.infer {
            return service.infer(request, self.call(None, memory)).await;
        }
        let input = Datum::of_inputs(request.inputs);
        let answer = self.run_workflow(input, request.form, memory).await?;
        self.context.offload(answer.size(), move || answer.to_response()).await
    }

    async fn encode<T: Send + 'static, R: Send + 'static>(
        &self,
        encoder: Encoder<T, R>,
        heading: Heading,
        size: usize,
        answer: T,
    ) -> Result<R> {
        let metrics = self.model.metrics.clone();
        self.context.offload(size, move || metrics.encode.time(|| encoder(&heading, answer))).await
    }
}
