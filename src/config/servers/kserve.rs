//! KServe 0.20's runtimes: Hugging Face, scikit-learn, XGBoost and LightGBM.

use super::{entry::*, vllm};
use crate::values;

pub const SERVER: Server = Server {
    like: Like::KServe,
    name: "kserve",
    title: "KServe",
    program: None,
    prefix: None,
    defaults: &[("http-port", "8080"), ("grpc-port", "8081")],
    entries: ENTRIES,
    wraps: Some(&vllm::SERVER),
};

/// All of its servers take these, so any InferenceService may pass them. Each gets a warning.
pub const STOCK_FLAGS: [&str; 18] = [
    "access-log-format",
    "configure-logging",
    "enable-docs-url",
    "enable-latency-logging",
    "enable-predictor-health-check",
    "event-loop",
    "grpc-max-receive-message-length",
    "grpc-max-send-message-length",
    "log-config-file",
    "max-asyncio-workers",
    "max-threads",
    "predictor-host",
    "predictor-protocol",
    "predictor-request-retries",
    "predictor-request-timeout-seconds",
    "predictor-use-ssl",
    "protocol",
    "workers",
];

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    sets("model_id=", "weights"),
    sets("model_revision=", "revision"),
    sets("max_length=", "max-model-len"),
    sets("nthread=", "threads"),
    becomes("return_probabilities", |is_on| scores(is_on, "probabilities"), "Each label's probability, in place of the best one's index"),
    becomes("return_raw_logits", |is_on| scores(is_on, "logits"), "Each label's logit"),
    harmless("backend= disable_lower_case return_token_type_ids tensor_input_names="),
    refused("disable_special_tokens", "change the post-processor in a copy of tokenizer.json"),
];

fn scores(is_on: &str, kind: &str) -> Translation {
    if values::boolean(is_on)? { one("kserve-scores", kind) } else { Ok(Vec::new()) }
}
