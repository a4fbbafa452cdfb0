//! Every setting, once. Flags, `BERTH_*` variables, `berth.toml` keys and the help come from here.

use berth_core::kind::ModelKind::{self, Decoder, Encoder, Python, Tensors, Workflow};

const ALL: &[ModelKind] = &[Tensors, Decoder, Encoder, Python, Workflow];
const PLACED: &[ModelKind] = &[Tensors, Decoder, Encoder, Python];
const SAMPLED: &[ModelKind] = &[Tensors, Python, Workflow];
const SCRIPTS: &[ModelKind] = &[Tensors];
const DECODERS: &[ModelKind] = &[Decoder];
const CHECKPOINTS: &[ModelKind] = &[Decoder, Encoder];
const PYTHON: &[ModelKind] = &[Python];
const QUEUED: &[ModelKind] = &[Tensors, Encoder, Python];

/// The name, placeholder and help of a flag that only some commands have.
pub type Flag = (&'static str, &'static str, &'static str);

pub struct Setting {
    pub name: &'static str,
    /// What stands for the value in the help. A switch has none.
    pub placeholder: Option<&'static str>,
    pub default: Option<&'static str>,
    /// What happens without it, where that is no fixed value.
    pub described_default: Option<&'static str>,
    pub in_model_file: bool,
    /// Each use adds a value, where otherwise the last one wins.
    pub adds_up: bool,
    pub applies_to: &'static [ModelKind],
    pub help: &'static str,
}

const fn server(
    name: &'static str,
    placeholder: &'static str,
    default: &'static str,
    help: &'static str,
) -> Setting {
    let placeholder = if placeholder.is_empty() { None } else { Some(placeholder) };
    let default = if default.is_empty() { None } else { Some(default) };
    Setting {
        name,
        placeholder,
        default,
        described_default: None,
        in_model_file: false,
        adds_up: false,
        applies_to: ALL,
        help,
    }
}

const fn model(
    name: &'static str,
    placeholder: &'static str,
    default: &'static str,
    help: &'static str,
) -> Setting {
    Setting { in_model_file: true, ..server(name, placeholder, default, help) }
}

impl Setting {
    const fn adding_up(self) -> Self {
        Self { adds_up: true, ..self }
    }

    const fn or_else(self, description: &'static str) -> Self {
        Self { described_default: Some(description), ..self }
    }

    const fn of(self, applies_to: &'static [ModelKind]) -> Self {
        Self { applies_to, ..self }
    }
}

#[rustfmt::skip]
pub const SETTINGS: &[Setting] = &[
    server("model-dir", "MODEL", "", "The same as MODEL").or_else("/opt/ml/model, else /mnt/models"),
    server("model-name", "NAME", "", "The name of a sole model").or_else("model"),
    server("served-name", "NAME", "", "Another name for it, which may have a slash; replies show the first; repeatable").adding_up(),
    server("like", "SERVER", "", "Follow the flags, variables, ports and replies of vllm, tgi, tei, triton, kserve or torchserve").or_else("from a flag that only one of them has"),
    server("load-model", "NAME", "", "Start with only this model of a folder of models; repeatable").or_else("all").adding_up(),
    server("default-model", "NAME", "", "Which of several models answers /invocations").or_else("the only ensemble or workflow"),
    server("example-if-empty", "", "false", "Serve the embedded example if no model is given, neither default folder exists, and no platform's variable is set"),
    server("multi-model", "", "false", "Start with no model, and load and unload them on request"),
    server("host", "ADDRESS", "127.0.0.1", "The address to listen on; the images set 0.0.0.0"),
    server("http-port", "PORT", "8080", "The port of every HTTP route; 0 picks a free one"),
    server("grpc-port", "PORT|off", "off", "The port of KServe's v2 protocol over gRPC"),
    server("management-port", "PORT|off", "off", "The port of TorchServe's management API"),
    server("metrics-port", "PORT|off", "off", "A further port, with only /metrics"),
    server("allow-origin", "ORIGIN", "", "A site whose pages may call the server (CORS), or *; repeatable").adding_up(),
    server("sessions", "", "false", "Turn on SageMaker's stateful sessions"),
    server("max-sessions", "N", "1024", "The most that are open at once"),
    server("session-timeout", "DURATION", "20m", "How long after it was opened a session expires"),
    server("max-request-size", "SIZE", "100MB", "The largest body, before and after decompression"),
    server("request-memory", "SIZE", "", "What all requests in flight, and their replies, may hold").or_else("half of the memory that the start-up models leave, and at least 64MB"),
    server("max-connections", "N", "10000", "The most open connections, HTTP and gRPC together"),
    server("stall-timeout", "DURATION", "60s", "A client that reads nothing of its reply for this long is cut off"),
    server("default-accept", "TYPE", "", "The media type of /invocations replies when Accept leaves it open").or_else("JSON"),
    server("shutdown-delay", "DURATION", "", "How long to keep accepting after SIGTERM").or_else("5s under Kubernetes, else 1s"),
    server("shutdown-timeout", "DURATION", "25s", "The longest time from SIGTERM to exit"),
    server("require-gpu", "", "false", "Fail if there is no GPU"),
    server("threads", "N", "", "Threads for inference").or_else("from the CPU quota and cpuset"),
    server("cpu-lanes", "N", "", "Into how many lanes, from cpu:0, the cores are divided").or_else("as many as the first models name"),
    server("memory-limit", "SIZE", "", "The memory that models on the CPU may plan for").or_else("the container's limit, else the machine's"),
    server("python", "PROGRAM", "python3", "The interpreter for models that bring code. Setting it also lets transformers run a generator that berth has no code for"),
    server("trust-remote-code", "", "false", "Run code that comes from the Hugging Face Hub, or with an adapter under --adapters"),
    server("cache-dir", "FOLDER", "", "Where downloads and unpacked archives go").or_else("the user's cache folder, else the temp folder"),
    server("cache-size", "SIZE", "100GB", "The most that the cache holds; the least recently used entries go first"),
    server("api-key", "KEY", "", "Require this bearer token on everything but health"),
    server("enable-management", "", "false", "Turn on the routes that load and unload"),
    server("allow-source", "PREFIX", "", "Another folder or URL prefix that those routes may load from, and that a request's image or recording may link to; repeatable").adding_up(),
    server("adapter", "NAME=SOURCE", "", "A LoRA adapter, checked at start; repeatable").adding_up(),
    server("log-format", "text|json", "", "The form of log lines").or_else("text on a terminal, else json"),
    server("log-level", "LEVEL", "info", "error, warn, info, or debug for a line on every request"),
    model("batching", "auto|on|off", "auto", "auto checks that rows are independent first; off never merges or splits").of(PLACED),
    model("max-batch-size", "ROWS", "256", "The most rows, or sequences of text, in one forward call").of(PLACED),
    model("max-batch-requests", "N", "", "The most requests in one forward call").of(PLACED),
    model("max-batch-delay", "DURATION", "0ms", "How long a batch with room waits for more; at 0, a batch is whatever queued while the model was busy").of(QUEUED),
    model("max-queue", "REQUESTS", "1024", "The most requests that wait for one model"),
    model("request-timeout", "DURATION", "60s", "The deadline of a request, queue time included; 15m for generation, and 1h in a batch job"),
    model("load-timeout", "DURATION", "30m", "The deadline for fetching, and for loading and warming a model"),
    model("inputs", "JSON", "", "The signature: a list of {name, datatype, shape}, where -1 is any size; a declared one is enforced").or_else("a traced model's example inputs").of(SCRIPTS),
    model("sample", "JSON|FILE", "", "A request to warm up and probe with, or a file beside the model that holds one").of(SAMPLED),
    model("known-answers", "FILE|off", "", "Requests with their replies, which a load must reproduce before it takes traffic").or_else("known-answers.jsonl beside the model, if it is there"),
    model("tolerance", "NUMBER", "0.001", "How far a number may be from a known or compared one; above 1, as a part of it"),
    model("min-cosine", "NUMBER", "0.999", "The least cosine of an embedding with a known or compared one"),
    model("csv-header", "NAMES", "", "The names of the columns of CSV, whose header may then be left out"),
    model("input-columns", "COLUMNS", "", "The columns or JSON keys that the model gets, by name, number or range").or_else("all but the ids"),
    model("id-columns", "COLUMNS", "", "Columns or JSON keys that are copied to the start of each answer"),
    model("on-bad-record", "fail|mark", "fail", "mark puts an error line in a bad record's place"),
    model("devices", "DEVICES", "", "cpu, cpu:N or cuda:N; several are replicas or shards").or_else("every GPU, else cpu").of(PLACED),
    model("tensor-parallel", "N|max", "1", "How many devices share one copy of a generator").of(DECODERS),
    model("task", "TASK", "", "What the model does, by its name on the Hugging Face Hub").or_else("from its files").of(PLACED),
    model("parameters", "JSON", "", "Defaults for a request's parameters, such as {\"truncation\": true} or {\"max_new_tokens\": 200}").of(&[Tensors, Decoder, Encoder]),
    model("pooling", "MODE", "", "How an embedding is made of a text's tokens: cls, mean, max, last-token or splade").or_else("from modules.json, else mean").of(&[Encoder]),
    model("chat-template", "FILE|TEXT", "", "A Jinja template, in place of the checkpoint's").of(DECODERS),
    model("chat-template-kwargs", "JSON", "", "Defaults for the template's variables, such as {\"enable_thinking\": false}").of(DECODERS),
    model("image-resize", "SIDE|HxW|off", "", "The shorter side, or the height and width, that images are scaled to").or_else("256").of(SCRIPTS),
    model("image-crop", "SIDE|HxW|off", "", "What is then cut from their centre").or_else("224").of(SCRIPTS),
    model("image-filter", "FILTER", "", "nearest, bilinear, bicubic or lanczos").or_else("bilinear").of(SCRIPTS),
    model("image-mean", "NUMBERS", "", "What is taken from each channel's values, which run from 0 to 1").or_else("ImageNet's").of(SCRIPTS),
    model("image-std", "NUMBERS", "", "What they are then divided by").or_else("ImageNet's").of(SCRIPTS),
    model("max-image-pixels", "N", "64000000", "The largest image").of(&[Tensors, Decoder, Encoder]),
    model("max-images", "N", "16", "The most images in one chat; with 0, a model's tower for images is not loaded").of(DECODERS),
    model("max-audio-duration", "DURATION", "30m", "The longest recording").of(DECODERS),
    model("pipeline", "", "false", "Run the checkpoint with a transformers pipeline, in Python").of(PLACED),
    model("python-workers", "N", "", "Processes that run the model's code").or_else("one a core for SageMaker and TorchServe handlers on a CPU, else 1").of(PYTHON),
    model("worker-timeout", "DURATION", "", "A worker that is silent for this long is killed").or_else("the request timeout").of(&[Tensors, Decoder, Python]),
    model("whole-bodies", "", "false", "Give the model's code a batch job's body or file as it came, and never a record at a time").of(PYTHON),
    model("invocations-format", "FORMAT", "auto", "Whose reply shapes /invocations gives: pytorch, huggingface, lmi or tgi").of(PLACED),
    model("stream-format", "jsonlines|sse", "", "How /invocations streams").or_else("jsonlines for lmi, else sse").of(DECODERS),
    model("dtype", "TYPE", "auto", "fp32, fp16 or bf16; auto is fp32 on a CPU, and the checkpoint's half type on a GPU").of(CHECKPOINTS),
    model("quantize", "int8|w8a8|int4|nf4|none", "none", "Keep the weights in 8 bits or 4; on a CPU, w8a8 and int4 also round activations to 8").of(CHECKPOINTS),
    model("gpu-kernels", "auto|on|off", "auto", "berth's own GPU kernels: on uses those that agree with libtorch; auto is off, as they have not run on a GPU; emulated runs them on a CPU, for tests").of(CHECKPOINTS),
    model("max-model-len", "TOKENS", "", "The longest text, or prompt with its answer").or_else("the model's own, or what the KV cache holds").of(CHECKPOINTS),
    model("max-batch-tokens", "TOKENS", "", "The most tokens in one forward call").or_else("256 on a CPU and 2048 on a GPU; for an encoder, 1024 and 16384").of(CHECKPOINTS),
    model("kv-cache-size", "SIZE", "", "What the KV cache may grow to").or_else("most of the spare memory").of(DECODERS),
    model("prefix-cache-size", "SIZE|off", "", "How much of it finished prompts may keep").or_else("half the size of the weights, and at least 64MB").of(DECODERS),
    model("speculation", "on|off", "on", "On a CPU with room in its batch, check tokens guessed from the text so far; no answer changes").of(DECODERS),
    model("adapters", "SOURCE", "", "A folder or S3 prefix of adapters, each fetched on first use"),
    model("adapter-refresh", "DURATION", "60s", "How soon a replaced adapter is picked up").of(CHECKPOINTS),
    model("max-adapters", "N", "128", "The most adapters in memory").of(CHECKPOINTS),
    model("adapter-memory", "SIZE", "", "The most memory for adapters").or_else("a quarter of the spare memory").of(CHECKPOINTS),
    model("pin-adapters", "NAMES", "", "Adapters, with commas between them, that are loaded at start and never evicted").of(CHECKPOINTS),
];

pub fn find(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name)
}

pub fn default_of(name: &str) -> Option<&'static str> {
    find(name)?.default
}

pub fn adds_up(name: &str) -> bool {
    // These have no flag of their own: further MODELs and other servers' launch lines give them.
    ["source", "torchserve-models"].contains(&name) || find(name).is_some_and(|found| found.adds_up)
}

/// The name that `mistyped` most likely stands for.
pub fn nearest<'a>(
    mistyped: &str,
    settings: impl Iterator<Item = &'a Setting>,
) -> Option<&'static str> {
    let scored = settings.map(|setting| (strsim::jaro(mistyped, setting.name), setting.name));
    let best = scored.filter(|(score, _)| *score > 0.7).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, name)| name)
}
