//! What KServe's v2 protocol does, whether it comes over REST or gRPC.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, future::OptionFuture};
use serde::Serialize;

use super::{
    Shared, State,
    body::Source,
    call::Call,
    exchange::{self, Dialect},
    target::Target,
};
use crate::{
    codec::{
        Encoded, Heading, strings,
        tasks::kserve as tasks,
        v2,
        {Whole, generation::oip},
    },
    config::Models,
    error::{Error, Result, quoted},
    registry::{Model, Resolved, access},
    servable::{Request, Response},
    task::Task,
    tensor::TensorSpec,
    workflow,
};

pub const SERVER_NAME: &str = "berth";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Triton and KServe each have a name for the repository.
pub const EXTENSIONS: [&str; 4] =
    ["binary_tensor_data", "generate", "model_repository", "model_repository_extension"];

#[derive(Serialize)]
pub struct Metadata {
    pub name: String,
    pub versions: Vec<String>,
    pub platform: &'static str,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Serialize)]
pub struct Port {
    pub name: String,
    pub datatype: &'static str,
    pub shape: Vec<i64>,
}

/// A model of images is described by the tensors that it takes too.
pub async fn metadata(
    state: &Shared,
    call: &Arc<Call>,
    (model, name): Resolved,
) -> Result<Metadata> {
    let description = model.servable.describe();
    let port =
        |TensorSpec { name, datatype, shape }| Port { name, datatype: datatype.name(), shape };
    let text = |name: &&str| Port { name: name.to_string(), datatype: "BYTES", shape: vec![-1] };
    let (inputs, outputs) = match (model.kind, model.servable.performer()) {
        (Models::Decoder, _) => (vec![text(&oip::INPUT)], vec![text(&oip::OUTPUT)]),
        (Models::Workflow, _) => (vec![text(&workflow::INPUT)], vec![text(&tasks::OUTPUT)]),
        (Models::Encoder, Some(performer)) => {
            let adapters = model.adapters.as_ref();
            let adapter = adapters.zip(name.as_ref().or(adapters.and_then(|all| all.own.as_ref())));
            let loading = OptionFuture::from(adapter.map(|(adapters, name)| adapters.get(name)))
                .map(Option::transpose);
            let task =
                performer.task(exchange::within_longest(state, call, loading).await?.as_deref());
            let output = match task {
                Task::SentenceEmbedding => {
                    Port { datatype: "FP32", shape: vec![-1, -1], ..text(&tasks::OUTPUT) }
                }
                Task::Ranking => Port { datatype: "FP32", ..text(&tasks::OUTPUT) },
                _ => text(&tasks::OUTPUT),
            };
            (tasks::input_names(task).iter().map(text).collect(), vec![output])
        }
        _ => [description.inputs, description.outputs]
            .map(|specs| specs.into_iter().map(port).collect::<Vec<_>>())
            .into(),
    };
    Ok(Metadata {
        name: name.unwrap_or_else(|| model.name.clone()),
        versions: state.registry.versions(&model.name),
        platform: description.platform,
        inputs,
        outputs,
    })
}

/// `parameters` are the names of those that were sent. Triton's bring a configuration or files.
pub async fn load(
    state: &State,
    name: &str,
    mut parameters: impl Iterator<Item = &String>,
) -> Result<()> {
    access::may_manage_models(&state.settings)?;
    if let Some(parameter) = parameters.next() {
        let parameter = quoted(parameter);
        return Err(Error::bad_input(format!(
            "the parameter {parameter} is not supported; a model is loaded as its folder says"
        )));
    }
    exchange::until_stopped(state, state.registry.load(name)).await
}

pub async fn unload(state: &State, name: &str) -> Result<()> {
    access::may_manage_models(&state.settings)?;
    exchange::until_stopped(state, state.registry.unload(name)).await
}

/// `json_length` is that of the body's JSON, when binary tensors follow it.
pub async fn infer(
    state: &Shared,
    call: &Arc<Call>,
    found: Resolved,
    body: impl Source,
    json_length: Result<Option<usize>>,
) -> Result<Whole> {
    let (target, own) = (Target::new(state.clone(), call.clone(), found), call.clone());
    let note_id = move |id| _ = own.body_id.set(id);
    match target.task().map(Task::takes_images) {
        Some(takes_images) if !(takes_images && matches!(json_length, Ok(Some(0)))) => {
            let json_length = json_length?;
            let question = move |body: &Bytes| !takes_images || strings::are_in(body, json_length);
            let (holds_strings, body) = exchange::look(state, call, body, question).await?;
            if !holds_strings {
                return infer_tensors(&target, body, Ok(json_length)).await;
            }
            let decode = move |body| tasks::infer(&body, json_length, takes_images, note_id);
            let exchange = exchange::decode(state, call, body, decode).await?;
            target.within_deadline(target.perform(exchange, None)).await
        }
        None if target.model.kind.reads_bodies() => target.host_v2(body, json_length?).await,
        None if target.model.kind == Models::Decoder => {
            let mut exchange = exchange::decode(state, call, body, move |body| {
                oip::infer(&body, json_length?, note_id)
            })
            .await?;
            target.address(&mut exchange, None)?;
            target.within_deadline(target.whole(exchange)).await
        }
        _ => infer_tensors(&target, body, json_length).await,
    }
}

async fn infer_tensors(
    target: &Target,
    body: impl Source,
    json_length: Result<Option<usize>>,
) -> Result<Whole> {
    let dialect = json_length.map(|json_length| Inference { json_length });
    let (body, json_length) =
        exchange::run(&target.state, &target.model, target.call.clone(), body, dialect).await?;
    Ok(Whole { body, json_length })
}

struct Inference {
    json_length: Option<usize>,
}

impl Dialect for Inference {
    type Plan = v2::Wanted;
    type Heading = Option<usize>;

    fn is_raw(&self) -> bool {
        self.json_length == Some(0)
    }

    fn decode(self, body: Bytes, model: &Model, call: &Call) -> Result<(Request, v2::Wanted)> {
        let decoded = if self.is_raw() {
            let description = model.servable.describe();
            v2::decode_raw(body, if description.inputs_known { &description.inputs } else { &[] })?
        } else {
            v2::decode(&body, self.json_length, |id| _ = call.body_id.set(id))?
        };
        exchange::refuse_adapter(decoded.adapter.as_deref())?;
        Ok((decoded.request, decoded.wanted))
    }

    fn encode(
        wanted: v2::Wanted,
        response: &Response,
        model: &Model,
        call: &Call,
    ) -> Result<(Encoded, Option<usize>)> {
        let heading = Heading {
            id: call.reply_id().to_owned(),
            model: model.name.clone(),
            version: model.version.clone(),
            created: 0,
        };
        let (Whole { body, json_length }, non_finite) =
            v2::encode(&heading, &response.named(), &wanted)?;
        Ok((Encoded { body, non_finite }, json_length))
    }
}
