//! What a `config.pbtxt` may ask for that berth does not do.

use berth_core::error::{Error, Kind, Result};
use serde_json::Value;

const BACKENDS: [&str; 6] =
    ["", "pytorch", "pytorch_libtorch", "onnxruntime", "onnxruntime_onnx", "ensemble"];

/// Without one of these, the answer would be wrong.
const REFUSED: [(&str, &str); 6] = [
    ("/sequence_batching", "keep the state in a Python handler, with --sessions"),
    ("/model_transaction_policy/decoupled", "a Python handler can stream"),
    ("/batch_input", "the model gets only the inputs of its requests"),
    ("/batch_output", "each output needs a row for each row of input"),
    ("/model_operations/op_library_filename", "load the library in a Python handler"),
    ("/model_repository_agents/agents", "check or decrypt the files before berth starts"),
];
const REFUSED_OF_TENSORS: [&str; 3] = ["optional", "is_shape_tensor", "is_non_linear_format_io"];

/// These change no answer, but ask for something that berth leaves undone.
const UNUSED: [&str; 7] = [
    "/cc_model_filenames",
    "/dynamic_batching/priority_levels",
    "/dynamic_batching/default_queue_policy/default_timeout_microseconds",
    "/model_warmup",
    "/optimization/execution_accelerators",
    "/parameters",
    "/response_cache/enable",
];

fn is_set(value: Option<&Value>) -> bool {
    value.is_some_and(|value| match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        other => *other != false && *other != 0,
    })
}

fn dotted(pointer: &str) -> String {
    pointer[1..].replace('/', ".")
}

pub fn check(config: &Value) -> Result<()> {
    let lack = |what: &str| Error::new(Kind::BadInput, format!("{what} is not supported"));
    for key in ["backend", "platform"] {
        let name = config[key].as_str().unwrap_or_default();
        if !BACKENDS.contains(&name) {
            return Err(lack(&format!("the {key} {name}")).advise(way_out(name, config)));
        }
    }
    if let Some((key, advice)) = REFUSED.iter().find(|(key, _)| is_set(config.pointer(key))) {
        return Err(lack(&dotted(key)).advise(advice));
    }
    for tensor in ["input", "output"].iter().filter_map(|key| config[key].as_array()).flatten() {
        if let Some(key) = REFUSED_OF_TENSORS.iter().find(|key| tensor[key] == true) {
            return Err(lack(&format!("{key}, of {},", tensor["name"])));
        }
    }
    Ok(())
}

pub fn unused(config: &Value) -> Vec<String> {
    UNUSED.into_iter().filter(|key| is_set(config.pointer(key))).map(dotted).collect()
}

fn way_out(backend: &str, config: &Value) -> String {
    let parameter = |name: &str| config["parameters"][name]["string_value"].as_str();
    match backend {
        "fastertransformer" => {
            let shards = parameter("tensor_para_size").unwrap_or("1");
            let dtype = parameter("data_type").unwrap_or("auto");
            let quantize = if parameter("int8_mode").is_some_and(|mode| mode != "0") {
                "\nquantize = \"int8\""
            } else {
                ""
            };
            format!(
                "serve the checkpoint that was converted, with this berth.toml in place of the file:\n\
                 weights = \"hf://ORG/NAME\"\ntensor_parallel = {shards}\ndtype = \"{dtype}\"{quantize}"
            )
        }
        "vllm" | "tensorrtllm" => "serve the Hugging Face checkpoint itself".into(),
        "python" => "write model.py again as a berth_handler.py".into(),
        "fil" => "remove the file, and berth serves an XGBoost or LightGBM model itself".into(),
        _ => "berth has the backends pytorch and onnxruntime, and ensembles".into(),
    }
}
