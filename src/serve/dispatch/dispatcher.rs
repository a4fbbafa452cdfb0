//! Chooses a request's service, calls it, and has the answer encoded.

use std::sync::Arc;

use berth_codec::{Heading, generation::size_of_prompts, workflow::Datum};
use berth_core::{
    error::Result,
    generation::Completion,
    infer::{Request, Response},
};

use super::{
    dialect::{Dialect, Encoder, Exchange},
    target::{Target, refuse_adapter},
};
use crate::registry::Service;

impl Target {
    /// `open` gives a new request of about `size` bytes, which is refused if too many wait already.
    pub async fn answer<D: Dialect>(
        self: &Arc<Self>,
        size: usize,
        open: impl FnOnce() -> Result<D> + Send + 'static,
    ) -> Result<D::Reply> {
        let target = self.clone();
        let decode = move || target.model.metrics.decode.time(|| target.decode(open()?));
        let exchange = self.pool().admit(size, decode).await?;
        self.dispatch(exchange).await
    }

    /// For a record or a step, whose request has been admitted already.
    pub(super) async fn answer_within<D: Dialect>(
        self: &Arc<Self>,
        size: usize,
        dialect: D,
    ) -> Result<D::Reply> {
        let target = self.clone();
        let exchange = self.pool().run(size, move || target.decode(dialect)).await?;
        self.dispatch(exchange).await
    }

    fn decode<D: Dialect>(&self, dialect: D) -> Result<Exchange<D::Reply>> {
        let charge = |service| self.context.memory.grow_to(dialect.cost(service));
        let mut service = self.model.service();
        if service.takes_images() {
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
            Service::Generate => dialect.prompts(self),
            Service::Task(task) => dialect.task(self, task),
            Service::Raw => dialect.raw(self),
            Service::Workflow => dialect.workflow(self),
        }
    }

    /// The larger futures are boxed, so that a small request need not move them around.
    pub async fn dispatch<R: Send + 'static>(self: &Arc<Self>, exchange: Exchange<R>) -> Result<R> {
        match exchange {
            Exchange::Infer(request, encoder) => {
                let response = self.infer(request).await?;
                self.encode(encoder, self.heading(None), response.size_in_bytes(), response).await
            }
            Exchange::Generate(mut prompts, encoder) => {
                let heading = Box::pin(self.address_prompts(&mut prompts)).await?;
                // A reply may repeat its prompts.
                let groups = prompts.groups.iter();
                let repeated: usize =
                    groups.map(|group| size_of_prompts(&group.items, &prompts.options)).sum();
                let completions = Box::pin(self.generate(prompts)).await?;
                let size: usize = completions.iter().map(Completion::size).sum();
                self.encode(encoder, heading, size + repeated, completions).await
            }
            Exchange::Stream(mut prompts, encoder) => {
                let heading = Box::pin(self.address_prompts(&mut prompts)).await?;
                encoder(&heading, Box::pin(self.stream(prompts)).await?)
            }
            Exchange::Task(mut inputs, encoder) => {
                let heading =
                    Box::pin(self.address(&mut inputs.groups, inputs.model.take())).await?;
                let (answers, size) = Box::pin(self.perform(inputs)).await?;
                self.encode(encoder, heading, size, answers).await
            }
            Exchange::Raw(message, encoder) => {
                let reply = self.call_handler_whole(message).await?;
                self.encode(encoder, self.heading(None), reply.size(), reply).await
            }
            Exchange::RawStream(message, encoder) => {
                encoder(&self.heading(None), self.call_handler(message).await?)
            }
            Exchange::Workflow(input, form, encoder) => {
                let answer = self.run_workflow(input, form).await?;
                self.encode(encoder, self.heading(None), answer.size(), answer).await
            }
            Exchange::WorkflowEach(inputs, parameters, encoder) => {
                let answers = Box::pin(self.run_workflow_each(inputs, &parameters)).await?;
                let size = answers.iter().map(Datum::size).sum();
                self.encode(encoder, self.heading(None), size, answers).await
            }
            Exchange::Records(records, format, encoder) => {
                let (lines, _) = self.answer_records(records, format).await?;
                encoder(&self.heading(None), lines)
            }
        }
    }

    async fn infer(self: &Arc<Self>, request: Request) -> Result<Response> {
        refuse_adapter(self.adapter.as_deref())?;
        if let Some(service) = &self.model.services.infer {
            return service.infer(request, self.call(None)).await;
        }
        let answer = self.run_workflow(Datum::of_inputs(request.inputs), request.form).await?;
        self.pool().run(answer.size(), move || answer.to_response()).await
    }

    async fn encode<T: Send + 'static, R: Send + 'static>(
        &self,
        encoder: Encoder<T, R>,
        heading: Heading,
        size: usize,
        answer: T,
    ) -> Result<R> {
        let metrics = self.model.metrics.clone();
        self.pool().run(size, move || metrics.encode.time(|| encoder(&heading, answer))).await
    }
}
