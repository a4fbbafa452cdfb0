//! Metadata, and the model repository.

use berth_codec::{
    kserve::{generation, tasks},
    workflow,
};
use berth_core::{
    bail,
    error::{Result, quoted},
    task::Task,
    tensor::TensorSpec,
};
use berth_serve::{
    RequestContext,
    registry::{Service, access},
};
use serde::Serialize;

pub const SERVER_NAME: &str = "berth";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Triton and KServe each have a name for the repository.
pub const EXTENSIONS: [&str; 7] = [
    "binary_tensor_data",
    "generate",
    "model_repository",
    "model_repository_extension",
    "classification",
    "model_configuration",
    "statistics",
];

#[derive(Serialize)]
pub struct Metadata {
    pub name: String,
    pub versions: Vec<String>,
    pub platform: &'static str,
    pub inputs: Vec<TensorMetadata>,
    pub outputs: Vec<TensorMetadata>,
}

#[derive(Serialize)]
pub struct TensorMetadata {
    pub name: String,
    pub datatype: &'static str,
    pub shape: Vec<i64>,
}

fn text(name: &str) -> TensorMetadata {
    TensorMetadata { name: name.to_owned(), datatype: "BYTES", shape: vec![-1] }
}

fn tensors(specs: Vec<TensorSpec>) -> Vec<TensorMetadata> {
    let tensor = |spec: TensorSpec| TensorMetadata {
        name: spec.name,
        datatype: spec.datatype.name(),
        shape: spec.shape,
    };
    specs.into_iter().map(tensor).collect()
}

/// A model of images is described by the tensors that it takes too.
pub async fn metadata(
    context: &RequestContext,
    name: &str,
    version: Option<&str>,
) -> Result<Metadata> {
    let registry = &context.app.registry;
    let (model, adapter) = match registry.find(name, version)? {
        Some(model) => (model, None),
        None => (context.within_longest(registry.base_of(name, version)).await?, Some(name)),
    };
    let (inputs, outputs) = match (model.port_info(), &model.services.task, &model.adapters) {
        (Some(info), ..) => (tensors(info.inputs), tensors(info.outputs)),
        (_, Some(service), Some(adapters)) => {
            let adapter = match adapter.or(adapters.default_name.as_deref()) {
                Some(name) => Some(context.within_longest(adapters.get(name)).await?),
                None => None,
            };
            let task = service.task(adapter.as_deref());
            let output = match task {
                Task::SentenceEmbedding => {
                    TensorMetadata { datatype: "FP32", shape: vec![-1, -1], ..text(tasks::OUTPUT) }
                }
                Task::Ranking => TensorMetadata { datatype: "FP32", ..text(tasks::OUTPUT) },
                _ => text(tasks::OUTPUT),
            };
            (tasks::input_names(task).iter().copied().map(text).collect(), vec![output])
        }
        _ => match model.service() {
            Service::Generate => (vec![text(generation::INPUT)], vec![text(generation::OUTPUT)]),
            Service::Workflow => (vec![text(workflow::INPUT)], vec![text(tasks::OUTPUT)]),
            _ => (Vec::new(), Vec::new()),
        },
    };
    Ok(Metadata {
        name: adapter.unwrap_or(&model.name).to_owned(),
        versions: registry.versions(&model.name),
        platform: model.services.info.platform,
        inputs,
        outputs,
    })
}

/// `parameter` is the name of any that was sent. Triton's bring a configuration or files.
pub async fn load(context: &RequestContext, name: &str, parameter: Option<&String>) -> Result<()> {
    access::may_manage_models(&context.app.settings)?;
    if let Some(parameter) = parameter {
        let parameter = quoted(parameter);
        bail!("the parameter {parameter} is not supported; a model is loaded as its folder says");
    }
    context.until_stopped(context.app.registry.load(name)).await
}

pub async fn unload(context: &RequestContext, name: &str) -> Result<()> {
    access::may_manage_models(&context.app.settings)?;
    context.until_stopped(context.app.registry.unload(name)).await
}
