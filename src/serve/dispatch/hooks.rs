//! Sends a request through the hooks of its model or its adapter, and generates what they ask for.

use std::sync::Arc;

use berth_codec::{Group, Heading, Json, generation, named_in, parse_json, sagemaker};
use berth_core::{
    bail,
    error::{Error, Result},
    format::InvocationsFormat,
    generation::Completion,
    memory::Permit,
    raw::{Message, Reply, Route},
    task::Task,
    text,
};
use berth_runtime::service::{Adapter, Generate, HookService};
use bytes::Bytes;
use futures_util::{
    StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{
    dialect::Exchange,
    generate::TokenStream,
    target::{Passage, Target},
};
use crate::{Reading, RequestContext};

type Pieces = BoxStream<'static, Result<Bytes>>;

impl Target {
    /// The same request, bound for its hooks, if it has any. Its `body` may name its adapter.
    pub async fn through_hooks(&self, body: Option<Bytes>) -> Result<Option<Arc<Self>>> {
        if !self.model.may_have_hooks() {
            return Ok(None);
        }
        let body = body.unwrap_or_default();
        let memory = self.context.memory.part();
        let size = body.len();
        let read = move || memory.charge(Reading::Values.cost(&body)).map(|()| named_in(&body));
        let (model, adapter) = self.context.offload(size, read).await?;
        let mut groups = [Group { adapter, items: Vec::<()>::new() }];
        self.address(&mut groups, model, &self.context.memory).await?;
        let [Group { adapter: name, .. }] = groups;
        let adapter = self.load_adapter(name.as_deref()).await?;
        let own = adapter.and_then(|adapter| adapter.hooks.clone());
        let is_default = self.model.adapters.as_ref().is_some_and(|all| all.default_name == name);
        // A hook may name an adapter in place of the default one.
        let adapter = name.filter(|_| own.is_some() || !is_default);
        let hooks = own.or(self.model.hooks.clone());
        Ok(hooks.map(|hooks| {
            Arc::new(Self { adapter, passage: Passage::Before(hooks), ..self.clone() })
        }))
    }

    /// The answer of the default model's own handler of `/ping`, if it has one.
    pub async fn ping_hooks(context: &Arc<RequestContext>) -> Result<Option<Reply>> {
        let Ok(model) = context.app.registry.default_model() else { return Ok(None) };
        let Some(hooks) = model.hooks.clone() else { return Ok(None) };
        hooks.ready()?;
        if !hooks.has_ping() {
            return Ok(None);
        }
        let target = Self::unrecorded(context.clone(), model);
        let message = Message { route: Route::Path("/ping"), ..Message::default() };
        target.within_deadline(target.call_hooks(&*hooks, message, &context.memory)).await.map(Some)
    }

    /// No answer may go round a guardrail.
    pub(super) fn check_passage(
        &self,
        name: Option<&str>,
        adapter: Option<&Adapter>,
    ) -> Result<()> {
        let is_behind = matches!(self.passage, Passage::Behind);
        let has_own = adapter.is_some_and(|adapter| adapter.hooks.is_some());
        if has_own && !(is_behind && self.adapter.as_deref() == name) {
            bail!(
                "this adapter has hooks; name it, and no other, on /invocations or an OpenAI route"
            );
        }
        if self.model.hooks.is_some() && !is_behind {
            return refuse_route();
        }
        Ok(())
    }

    pub(super) async fn call_hooks(
        &self,
        hooks: &dyn HookService,
        message: Message,
        memory: &Permit,
    ) -> Result<Reply> {
        if matches!(message.route, Route::V1 | Route::V2(..)) {
            return refuse_route();
        }
        hooks.call(message, self.call(None, memory), self.generator_for_hooks(memory.clone())).await
    }

    fn generator_for_hooks(&self, memory: Permit) -> Generate {
        let behind = Arc::new(Self { passage: Passage::Behind, ..self.clone() });
        Box::new(move |body, as_lmi| {
            behind.clone().answer_hook(body, as_lmi, memory.part()).try_flatten_stream().boxed()
        })
    }

    async fn answer_hook(
        self: Arc<Self>,
        body: Bytes,
        as_lmi: bool,
        memory: Permit,
    ) -> Result<Pieces> {
        let format = if as_lmi { InvocationsFormat::Lmi } else { self.model.generation_format() };
        memory.charge(Reading::Values.cost(&body))?;
        let size = body.len();
        let defaults = self.parameters.clone();
        let decode = move || {
            sagemaker::generation::decode(
                parse_json(&text::decode(&body)?)?,
                format,
                Task::TextGeneration,
                &defaults,
            )
        };
        let (prompts, reply) = self.context.offload(size, decode).await?;
        let exchange = if prompts.is_streamed {
            Exchange::Stream(
                prompts,
                Box::new(|heading, tokens| Ok(pieces(tokens, heading.clone(), reply))),
            )
        } else {
            let encode = move |heading: &Heading, completions: Vec<Completion>| {
                Ok(stream::iter([encode(reply.whole(heading, &completions), heading)]).boxed())
            };
            Exchange::Generate(prompts, Box::new(encode))
        };
        self.dispatch_within(exchange, &memory).await
    }
}

fn refuse_route<T>() -> Result<T> {
    bail!(
        "this model has hooks, which run on /invocations and OpenAI's routes for completions; use one of those"
    )
}

/// It stays charged until the worker has been sent it.
fn encode(piece: Json<'_>, heading: &Heading) -> Result<Bytes> {
    let memory = heading.memory.part();
    let body = piece.encode(&memory)?.body;
    Ok(memory.attach(body.into()))
}

fn pieces(tokens: TokenStream, heading: Heading, reply: Box<dyn generation::Reply>) -> Pieces {
    let of_each_token =
        stream::try_unfold((tokens, heading, reply), |(mut tokens, heading, reply)| async {
            if tokens.is_finished() {
                return Ok(None);
            }
            let (index, delta) = tokens.next().await?;
            let pieces = tokens.pieces(&*reply, &heading, index, delta);
            let encoded = Vec::from_iter(pieces.map(|piece| encode(piece, &heading)));
            Ok::<_, Error>(Some((stream::iter(encoded), (tokens, heading, reply))))
        });
    of_each_token.try_flatten().boxed()
}
