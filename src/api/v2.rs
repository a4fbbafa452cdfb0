//! What KServe's v2 protocol does, whether it comes over REST or gRPC.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

use super::{
    Shared, State,
    body::Source,
    call::Call,
    exchange::{self, Dialect},
    generation::Target,
};
use crate::{
    codec::{
        Encoded,
        generation::{Whole, oip},
        v2,
    },
    config::Models,
    error::{Error, Result, quoted},
    registry::{Model, Resolved, access},
    servable::{Request, Response},
    tensor::TensorSpec,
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

pub fn metadata(state: &State, (model, adapter): Resolved) -> Metadata {
    let description = model.servable.describe();
    let port =
        |TensorSpec { name, datatype, shape }| Port { name, datatype: datatype.name(), shape };
    let ports = |specs: Vec<TensorSpec>, text: &str| match model.kind {
        Models::Text => vec![Port { name: text.to_owned(), datatype: "BYTES", shape: vec![-1] }],
        _ => specs.into_iter().map(port).collect(),
    };
    Metadata {
        name: adapter.unwrap_or_else(|| model.name.clone()),
        versions: state.registry.versions(&model.name),
        platform: description.platform,
        inputs: ports(description.inputs, oip::INPUT),
        outputs: ports(description.outputs, oip::OUTPUT),
    }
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
    if found.0.kind == Models::Text {
        let (target, own) = (Target::new(state.clone(), call.clone(), found)?, call.clone());
        let decode = move |body| oip::infer(&body, json_length?, |id| _ = own.body_id.set(id));
        let mut exchange = exchange::decode(state, call, body, decode).await?;
        target.choose_adapters(&mut exchange, None)?;
        return target.within_deadline(target.whole(exchange)).await;
    }
    let dialect = json_length.map(|json_length| Inference { json_length });
    let (body, json_length) = exchange::run(state, &found.0, call.clone(), body, dialect).await?;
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
        let id = call.reply_id();
        v2::encode(
            &v2::Heading { model_name: &model.name, model_version: model.version.as_deref(), id },
            response,
            &wanted,
        )
    }
}
