//! What Triton adds to v2: a model's configuration and its statistics.

use berth_config::triton::with_defaults;
use berth_core::error::{Error, Result};
use berth_serve::{App, RequestContext, registry::Model};
use serde::Serialize;
use serde_json::{Value, json};

use super::models::{TensorMetadata, metadata};

/// Its `config.pbtxt`, with what that leaves out filled in from the model.
pub async fn config(context: &RequestContext, name: &str, version: Option<&str>) -> Result<Value> {
    let known = metadata(context, name, version).await?;
    let model = context.app.registry.find(name, version)?;
    let written = model.as_ref().and_then(|model| model.triton.as_ref());
    let mut config = written.map_or(json!({}), |written| written.json.clone());
    let all = || known.inputs.iter().chain(&known.outputs);
    let has_rows = all().all(|tensor| tensor.shape.len() > 1 && tensor.shape[0] == -1);
    let is_empty = |value: &Value| value.as_array().is_none_or(Vec::is_empty);
    if let Some(model) = model.as_ref().filter(|_| has_rows && is_empty(&config["input"])) {
        config["max_batch_size"] = model.settings.max_batch_size.min(i32::MAX as usize).into();
    }
    let skipped = usize::from(config["max_batch_size"].as_u64() > Some(0));
    let tensor = |TensorMetadata { name, datatype, shape }: &TensorMetadata| {
        let datatype = datatype.replace("BYTES", "STRING");
        json!({"name": name, "data_type": format!("TYPE_{datatype}"), "dims": shape.get(skipped..)})
    };
    for (key, tensors) in [("input", &known.inputs), ("output", &known.outputs)] {
        if is_empty(&config[key]) {
            config[key] = tensors.iter().map(tensor).collect();
        }
    }
    if config["platform"].as_str().is_none_or(str::is_empty) {
        config["platform"] = known.platform.replace("torchscript", "libtorch").into();
    }
    config["name"] = known.name.into();
    with_defaults(&config).map_err(Error::internal)
}

#[derive(Serialize)]
pub struct Statistics {
    pub name: String,
    pub version: String,
    /// Rows, and forward calls.
    pub inference_count: u64,
    pub execution_count: u64,
    pub inference_stats: Stages,
}

#[derive(Serialize)]
pub struct Stages {
    pub success: Spent,
    pub fail: Spent,
    pub queue: Spent,
    pub compute_input: Spent,
    pub compute_infer: Spent,
    pub compute_output: Spent,
}

#[derive(Serialize)]
pub struct Spent {
    pub count: u64,
    pub ns: u64,
}

/// With no name, of every model, and with no version, of each.
pub fn statistics(app: &App, name: Option<&str>, version: Option<&str>) -> Result<Vec<Statistics>> {
    let models = match name.map(|name| app.registry.get(name, version)).transpose()? {
        Some(model) if version.is_some() => vec![model],
        Some(model) => app.registry.versions_of(&model.name),
        None => app.registry.all(),
    };
    Ok(models.iter().map(|model| of_model(model)).collect())
}

fn of_model(model: &Model) -> Statistics {
    let metrics = &model.metrics;
    let (answered, failed) = metrics.requests.totals();
    let stages = [&metrics.queue, &metrics.decode, &metrics.inference, &metrics.encode];
    let seconds = stages.map(|stage| stage.total().sum);
    let spent = |seconds: f64| Spent { count: answered, ns: (seconds * 1e9) as u64 };
    let [queue, compute_input, compute_infer, compute_output] = seconds.map(spent);
    let success = spent(seconds.iter().sum());
    let fail = Spent { count: failed, ns: 0 };
    let batches = metrics.batch_rows.total();
    Statistics {
        name: model.name.clone(),
        version: model.version.clone().unwrap_or_default(),
        inference_count: batches.sum as u64,
        execution_count: batches.count as u64,
        inference_stats: Stages {
            success,
            fail,
            queue,
            compute_input,
            compute_infer,
            compute_output,
        },
    }
}
