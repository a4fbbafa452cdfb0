//! DJL's settings: `serving.properties`, and the `OPTION_*` and `SERVING_*` variables.

use std::path::Path;

use berth_core::{error::Result, kind::ModelKind};

use crate::{Layers, Origin, Properties, files::warn_of_unused, values};

pub const PROPERTIES_FILE: &str = "serving.properties";

/// A key in lower case, the setting that it gives, and the unit of its bare number.
const SETTINGS: [(&str, &str, &str); 12] = [
    ("job_queue_size", "max-queue", ""),
    ("option.dtype", "dtype", ""),
    ("option.enable_lora", "platform-manages-adapters", ""),
    ("option.max_cpu_loras", "max-adapters", ""),
    ("option.max_model_len", "max-model-len", ""),
    ("option.max_num_batched_tokens", "max-batch-tokens", ""),
    ("option.max_rolling_batch_size", "max-batch-requests", ""),
    ("option.model_loading_timeout", "load-timeout", "s"),
    ("option.predict_timeout", "request-timeout", "s"),
    ("option.quantize", "quantize", ""),
    ("option.task", "task", ""),
    ("option.tensor_parallel_degree", "tensor-parallel", ""),
];

/// In place of [`SETTINGS`] for a model with a handler, which reads its `option` keys itself.
const HANDLER_SETTINGS: [(&str, &str, &str); 7] = [
    ("batch_size", "max-batch-requests", ""),
    ("job_queue_size", "max-queue", ""),
    ("max_batch_delay", "max-batch-delay", "ms"),
    ("maxworkers", "usual-workers", ""),
    ("minworkers", "usual-workers", ""),
    ("option.model_loading_timeout", "load-timeout", "s"),
    ("option.predict_timeout", "worker-timeout", "s"),
];

/// The search for the model reads the first three. The others choose among DJL's own engines.
const MET_ALREADY: [&str; 6] = [
    "option.model_id",
    "option.revision",
    "option.entrypoint",
    "engine",
    "option.rolling_batch",
    "option.async_mode",
];

/// As in DJL, the file beats the platform's variables.
pub fn add_file(path: &Path, kind: ModelKind, layers: &mut Layers) -> Result<()> {
    let mut from_file = Layers::new();
    let mut unused = Vec::new();
    from_file.add("usual-format", "lmi", &Origin::Implied(PROPERTIES_FILE));
    for (key, (spelling, value)) in Properties::read(path)?.0 {
        let origin = Origin::Key(spelling.clone(), path.to_owned());
        let is_used = match (kind, HANDLER_SETTINGS.iter().find(|(known, ..)| *known == key)) {
            (ModelKind::Python, Some((_, name, unit))) => {
                from_file.add_with_unit(name, &value, unit, &origin);
                true
            }
            (ModelKind::Python, None) if key != "option.task" => {
                key.starts_with("option.") || key == "engine"
            }
            _ => add(&mut from_file, &key, &value, &origin),
        };
        if !is_used {
            unused.push(spelling);
        }
    }
    warn_of_unused(path, &unused);
    layers.add_above_platform(from_file);
    Ok(())
}

/// Passes over a variable that is not DJL's.
pub fn add_variable(layers: &mut Layers, variable: &str, value: &str) {
    let origin = &Origin::Variable(variable.to_owned());
    let key = match (variable.strip_prefix("OPTION_"), variable.strip_prefix("SERVING_")) {
        (Some(name), _) => {
            layers.add("usual-format", "lmi", origin);
            format!("option.{name}")
        }
        (_, Some(name)) => name.to_owned(),
        _ if ["TENSOR_PARALLEL_DEGREE", "SM_NUM_GPUS"].contains(&variable) => {
            "option.tensor_parallel_degree".to_owned()
        }
        _ => return,
    };
    if !add(layers, &key.to_lowercase(), value.trim(), origin) {
        layers.warnings.push(format!("{variable} has no effect here"));
    }
}

/// False if the key has no effect.
fn add(layers: &mut Layers, key: &str, value: &str, origin: &Origin) -> bool {
    match (key, SETTINGS.iter().find(|(known, ..)| *known == key)) {
        (_, Some((_, name, unit))) => layers.add_with_unit(name, value, unit, origin),
        ("option.tgi_compat", _) => {
            let format = if values::boolean(value) == Ok(true) { "tgi" } else { "lmi" };
            layers.add("invocations-format", format, origin);
        }
        ("option.output_formatter", _) if value == "json" => {}
        ("option.output_formatter", _) => layers.add("stream-format", value, origin),
        _ => return MET_ALREADY.contains(&key),
    }
    true
}
