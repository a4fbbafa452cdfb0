//! Text Embeddings Inference 1.9's router.

use serde_json::json;

use super::{entry::*, hugging_face};
use crate::values;

pub const SERVER: Server = Server {
    like: Like::Tei,
    name: "tei",
    title: "TEI",
    program: Some("text-embeddings-router"),
    prefix: Some(""),
    defaults: &[("http-port", "80"), ("allow-origin", "*")],
    entries: ENTRIES,
    wraps: None,
};

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    sets("model-id=", "weights"),
    sets("revision=", "revision"),
    sets("served-model-name=", "served-name"),
    sets("hostname=", "host"),
    sets("port= -p=", "http-port"),
    sets("prometheus-port=", "metrics-port"),
    sets("api-key=", "api-key"),
    sets("dtype=", "dtype"),
    sets("pooling=", "pooling"),
    sets("max-concurrent-requests=", "max-queue"),
    sets("max-batch-tokens=", "max-batch-tokens"),
    sets("max-batch-requests=", "max-batch-requests"),
    sets_in("payload-limit=", "max-request-size", "B"),
    becomes("auto-truncate", |is_on| one("parameter", json!({"truncate": values::boolean(is_on)?})), "`truncate` in `--parameters`"),
    becomes("default-prompt=", |prompt| one("parameter", json!({"default_prompt": prompt})), "`default_prompt` in `--parameters`"),
    becomes("default-prompt-name=", |name| one("parameter", json!({"prompt_name": name})), "`prompt_name` in `--parameters`"),
    becomes("cors-allow-origin=", hugging_face::origins, "`--allow-origin`"),
    becomes("json-output", hugging_face::json_output, "`--log-format=json`"),
    warned("otlp-endpoint=", "set OTEL_EXPORTER_OTLP_ENDPOINT for traces"),
    harmless("tokenization-workers= max-client-batch-size= uds-path= huggingface-hub-cache= disable-spans otlp-service-name="),
    refused_unless("device-id=", "0", "see --devices"),
    refused("dense-path=", "name the folder in a copy of modules.json"),
    refused("hf-token= hf-api-token=", "set HF_TOKEN"),
];
