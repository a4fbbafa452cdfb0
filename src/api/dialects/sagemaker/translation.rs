//! `/invocations` for each service.

use berth_codec::{Heading, media::Accept, workflow::Datum};
use berth_core::{error::Result, infer::Form, raw::Message, task::Task};
use berth_serve::{
    Reading,
    dispatch::{Dialect, Exchange, Target},
    registry::Service,
};
use bytes::Bytes;

use super::{invocation::Invocation, tasks, tensors, text};
use crate::http::{Outgoing, pass_on};

impl Dialect for Invocation {
    type Reply = Outgoing;

    fn cost(&self, service: Service) -> usize {
        Reading::for_service(service).cost(&self.body)
    }

    fn json(&self) -> Option<Bytes> {
        Some(self.body.clone())
    }

    fn holds_images(&self) -> bool {
        tasks::holds_images(self)
    }

    fn tensors(self, target: &Target) -> Result<Exchange<Outgoing>> {
        tensors::decode(self, target)
    }

    fn prompts(self, target: &Target) -> Result<Exchange<Outgoing>> {
        text::decode(self, target)
    }

    fn task(self, target: &Target, task: Task) -> Result<Exchange<Outgoing>> {
        tasks::decode(self, target, task)
    }

    fn raw(self, target: &Target) -> Result<Exchange<Outgoing>> {
        let message = Message { body: self.body, ..target.envelope.clone() };
        let context = target.context.clone();
        Ok(Exchange::RawStream(message, Box::new(|_, reply| pass_on(reply, context))))
    }

    fn workflow(self, _: &Target) -> Result<Exchange<Outgoing>> {
        let input = Datum::of_body(&self.content_type.unwrap_or_default(), self.body)?;
        let accept = Accept::unchecked(self.accept.as_deref());
        let encode = move |heading: &Heading, answer: Datum| {
            let (content_type, body) = answer.to_reply(&accept, &heading.memory)?;
            Ok(Outgoing::whole(body).header("content-type", content_type))
        };
        Ok(Exchange::Workflow(input, Form::Arrays, Box::new(encode)))
    }
}
