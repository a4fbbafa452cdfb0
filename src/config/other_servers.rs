//! Variables of other servers that berth does not read. Each is known to be harmless, or gets a
//! warning.

use berth_core::words::is_among;

use crate::servers;

/// Read elsewhere, set by the platform on every container, or about another server's own logs.
const HARMLESS: &str = "SAGEMAKER_BASE_DIR SAGEMAKER_BATCH SAGEMAKER_BATCH_STRATEGY \
    SAGEMAKER_CONTAINER_LOG_LEVEL SAGEMAKER_ENABLE_CLOUDWATCH_METRICS SAGEMAKER_ENV \
    SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT SAGEMAKER_JOB_NAME SAGEMAKER_MAX_CONCURRENT_TRANSFORMS \
    SAGEMAKER_MODEL_PATH SAGEMAKER_PROGRAM SAGEMAKER_REGION SAGEMAKER_SAFE_PORT_RANGE \
    SAGEMAKER_SERVING_MODULE SAGEMAKER_SUBMIT_DIRECTORY SAGEMAKER_TRAINING_MODULE \
    TS_DECODE_INPUT_REQUEST TS_SERVICE_ENVELOPE VLLM_CONFIGURE_LOGGING VLLM_DO_NOT_TRACK \
    VLLM_LOGGING_LEVEL VLLM_NO_USAGE_STATS VLLM_USAGE_SOURCE";

/// Those of AWS's hosting standards, which a worker reads.
pub const HOOKS: &str = "CUSTOM_FASTAPI_INVOCATION_HANDLER CUSTOM_FASTAPI_MIDDLEWARE_PRE_POST_PROCESS \
    CUSTOM_FASTAPI_MIDDLEWARE_THROTTLE CUSTOM_FASTAPI_PING_HANDLER CUSTOM_POST_PROCESS \
    CUSTOM_PRE_PROCESS";

/// Names, and why they change nothing.
const EXPLAINED: [(&str, &str); 5] = [
    ("API_KEY", "anyone can call this server, unless --like is tgi or tei, or --api-key is set"),
    ("CA_REPOSITORY_ARN", "name the package index in PIP_INDEX_URL"),
    ("SAGEMAKER_MODEL_SERVER_VMARGS", "there is no JVM"),
    ("SAGEMAKER_SESSIONS_PATH", "a session's state stays in its worker"),
    ("TS_MAX_RESPONSE_SIZE", "--request-memory limits a reply"),
];

/// How the names of each server's variables start.
const PREFIXES: [(&str, &str); 5] = [
    ("CUSTOM_FASTAPI_", "AWS's hosting standards have no such hook"),
    ("SM_VLLM_", "berth does not know this flag of vLLM"),
    ("VLLM_", "it is for vLLM"),
    ("TS_", "it is for TorchServe"),
    ("SAGEMAKER_", "only a model's own code could read it"),
];

/// `None` for one that is harmless, or no server's.
pub fn why_unused(variable: &str) -> Option<String> {
    if is_among(variable, &[HARMLESS, HOOKS]) {
        return None;
    }
    let names = Vec::from_iter(servers::owners_of(variable).iter().map(|server| server.name));
    let owned = (!names.is_empty())
        .then(|| format!("it is read when --like, or BERTH_LIKE, is {}", names.join(" or ")));
    let explained = EXPLAINED.iter().find(|(name, _)| *name == variable);
    let prefixed = PREFIXES.iter().find(|(prefix, _)| variable.starts_with(prefix));
    let text = |(_, why): &(&str, &str)| why.to_string();
    explained.map(text).or(owned).or(prefixed.map(text))
}
