//! `/invocations` for each service.

use std::{future::ready, sync::Arc};

use actix_web::http::header::{HeaderName, HeaderValue};
use berth_codec::{Heading, media::Accept, workflow::Datum};
use berth_core::{
    error::{Error, Kind, Result},
    infer::Form,
    raw::{Message, Reply},
    task::Task,
};
use berth_serve::{
    Reading, RequestContext,
    dispatch::{Dialect, Exchange, Target},
    registry::Service,
};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{invocation::Invocation, tasks, tensors, text};
use crate::http::{CONNECTION_HEADERS, Outgoing};

impl Dialect for Invocation {
    type Reply = Outgoing;

    fn cost(&self, service: Service) -> usize {
        Reading::for_service(service).cost(&self.body)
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

fn pass_on(
    Reply { status, headers, body, rest, .. }: Reply,
    context: Arc<RequestContext>,
) -> Result<Outgoing> {
    let mut reply = match rest {
        None => Outgoing::whole(body),
        Some(rest) => {
            let rest = stream::unfold((context, rest), |(context, mut rest)| async {
                let piece = tokio::select! {
                    piece = rest.recv() => piece?,
                    error = context.app.health.given_up() => Err(error),
                };
                Some((piece.inspect_err(|error| context.record_late(error)), (context, rest)))
            });
            let pieces = stream::iter([Ok(body)]).chain(rest);
            Outgoing::stream(pieces.try_filter(|piece| ready(!piece.is_empty())))
        }
    };
    reply.status = status;
    for (name, value) in headers {
        match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            (Ok(name), _) if CONNECTION_HEADERS.contains(&name.as_str()) => {}
            (Ok(name), Ok(value)) => reply.headers.push((name, value)),
            _ => {
                let message = "the handler set a header that cannot be sent";
                return Err(Error::new(Kind::Handler(500), message));
            }
        }
    }
    Ok(reply)
}
