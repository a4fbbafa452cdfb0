//! Variables of other servers that berth does not read. Each is known to be harmless, or gets a
//! warning.

use berth_core::text::is_among;

/// Read elsewhere, set by the platform on every container, or about another server's own logs.
const HARMLESS: &str = "SAGEMAKER_BASE_DIR SAGEMAKER_BATCH SAGEMAKER_BATCH_STRATEGY \
    SAGEMAKER_CONTAINER_LOG_LEVEL SAGEMAKER_ENABLE_CLOUDWATCH_METRICS SAGEMAKER_ENV \
    SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT SAGEMAKER_JOB_NAME SAGEMAKER_MAX_CONCURRENT_TRANSFORMS \
    SAGEMAKER_MODEL_PATH SAGEMAKER_PROGRAM SAGEMAKER_REGION SAGEMAKER_SAFE_PORT_RANGE \
    SAGEMAKER_SERVING_MODULE SAGEMAKER_SUBMIT_DIRECTORY SAGEMAKER_TRAINING_MODULE \
    VLLM_CONFIGURE_LOGGING VLLM_DO_NOT_TRACK VLLM_LOGGING_LEVEL VLLM_NO_USAGE_STATS \
    VLLM_USAGE_SOURCE";

/// Those of AWS's hosting standards, which a worker reads.
pub const HOOKS: &str = "CUSTOM_FASTAPI_INVOCATION_HANDLER CUSTOM_FASTAPI_MIDDLEWARE_PRE_POST_PROCESS \
    CUSTOM_FASTAPI_MIDDLEWARE_THROTTLE CUSTOM_FASTAPI_PING_HANDLER CUSTOM_POST_PROCESS \
    CUSTOM_PRE_PROCESS";

/// Names, and why they change nothing.
const EXPLAINED: [(&str, &str); 12] = [
    ("API_KEY", "anyone can call this server unless BERTH_API_KEY or --api-key is set"),
    ("CA_REPOSITORY_ARN", "name the package index in PIP_INDEX_URL"),
    (
        "DEFAULT_PROMPT DEFAULT_PROMPT_NAME",
        "vectors may differ from TEI's; set prompt or prompt_name in --parameters",
    ),
    (
        "POOLING DENSE_PATH",
        "vectors may differ from TEI's; the model's modules.json chooses its pooling",
    ),
    ("MAX_INPUT_LENGTH MAX_INPUT_TOKENS", "--max-model-len limits a prompt with its answer"),
    ("MODEL_ID REVISION", "give the model as an argument, or in HF_MODEL_ID and HF_MODEL_REVISION"),
    ("DTYPE QUANTIZE KV_CACHE_DTYPE", "see --dtype and --quantize"),
    ("NUM_SHARD SHARDED", "see --tensor-parallel"),
    ("SAGEMAKER_MODEL_SERVER_VMARGS", "there is no JVM"),
    ("TS_MAX_RESPONSE_SIZE", "--request-memory limits a reply"),
    (
        "ROPE_FACTOR ROPE_SCALING TOKENIZER_CONFIG_PATH",
        "answers may differ from TGI's; the model's own files decide",
    ),
    (
        "AUTO_TRUNCATE CORS_ALLOW_ORIGIN CUDA_GRAPHS CUDA_MEMORY_FRACTION MAX_BATCH_PREFILL_TOKENS \
         MAX_BATCH_REQUESTS MAX_BATCH_TOKENS MAX_BATCH_TOTAL_TOKENS MAX_BEST_OF \
         MAX_CLIENT_BATCH_SIZE MAX_STOP_SEQUENCES MAX_TOP_N_TOKENS MAX_WAITING_TOKENS PAYLOAD_LIMIT \
         SPECULATE TOKENIZATION_WORKERS WAITING_SERVED_RATIO",
        "it is for TGI or TEI",
    ),
];

/// How the names of each server's variables start.
const PREFIXES: [(&str, &str); 5] = [
    ("CUSTOM_FASTAPI_", "AWS's hosting standards have no such hook"),
    ("SM_VLLM_", "it is for vLLM"),
    ("VLLM_", "it is for vLLM"),
    ("TS_", "it is for TorchServe"),
    ("SAGEMAKER_", "only a model's own code could read it"),
];

/// `None` for one that is harmless, or no server's.
pub fn why_unused(variable: &str) -> Option<&'static str> {
    let explained = EXPLAINED.iter().find(|(names, _)| is_among(variable, &[names]));
    let prefixed = PREFIXES.iter().find(|(prefix, _)| variable.starts_with(prefix));
    explained.or(prefixed).filter(|_| !is_among(variable, &[HARMLESS, HOOKS])).map(|(_, why)| *why)
}
