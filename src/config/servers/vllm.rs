//! vLLM 0.36's `vllm serve`, with the older flags that are still in use. AWS's image of it takes
//! each as a variable.

use serde::Deserialize;

use super::{entry::*, hugging_face};
use crate::values;

const OWN_FILES: &str = "the checkpoint's own files decide; change them in a copy of its folder";
const ONE_HOST: &str = "a model runs on one host; see --tensor-parallel and --devices";

pub const SERVER: Server = Server {
    like: Like::Vllm,
    name: "vllm",
    title: "vLLM",
    program: Some("vllm"),
    prefix: Some("SM_VLLM_"),
    defaults: &[("http-port", "8000")],
    entries: ENTRIES,
    wraps: None,
};

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    sets("model=", "weights"),
    sets("revision=", "revision"),
    sets("served-model-name+", "served-name"),
    sets("host=", "host"),
    sets("port=", "http-port"),
    sets("api-key+", "api-key"),
    sets("dtype=", "dtype"),
    sets("trust-remote-code", "trust-remote-code"),
    sets("tensor-parallel-size= -tp=", "tensor-parallel"),
    sets("max-num-seqs=", "max-batch-size"),
    sets("max-num-queued-reqs=", "max-queue"),
    sets("max-cpu-loras=", "max-adapters"),
    sets("chat-template=", "chat-template"),
    sets("default-chat-template-kwargs=", "chat-template-kwargs"),
    sets("allow-credentials", "allow-credentials"),
    sets_in("kv-cache-memory-bytes=", "kv-cache-size", "B"),
    sets_in("shutdown-timeout=", "shutdown-timeout", "s"),
    becomes("max-model-len=", |text| tokens("max-model-len", text), "`--max-model-len`"),
    becomes("max-num-batched-tokens=", |text| tokens("max-batch-tokens", text), "`--max-batch-tokens`"),
    becomes("lora-modules+", lora_modules, "`--adapter`"),
    becomes("quantization= -q=", quantization, "The checkpoint's own format; `bitsandbytes` is `--quantize=nf4`"),
    becomes("enable-prefix-caching", prefix_caching, "On already; its `--no-` form is `--prefix-cache-size=off`"),
    becomes("task= convert=", task, "`--task`"),
    becomes("allowed-origins=", origins, "`--allow-origin`"),
    warned("gpu-memory-utilization= device-memory-utilization= num-gpu-blocks-override=", "the KV cache grows as it is needed, up to --kv-cache-size"),
    warned("kv-cache-dtype*=", "the KV cache has the model's own type"),
    warned("data-parallel-size= -dp= device-ids= device=", "each of --devices, by default every GPU, has a replica or a shard"),
    warned("speculative-config= spec-*= num-speculative-tokens=", "see --speculation"),
    warned("download-dir=", "see --cache-dir and HF_HOME"),
    warned("cpu-offload-*= offload-*= kv-offloading-*=", "a model stays on its devices; see --quantize"),
    warned("otlp-traces-endpoint= collect-detailed-traces=", "set OTEL_EXPORTER_OTLP_ENDPOINT for traces"),
    warned("scheduling-policy=", "callers take turns"),
    warned("enable-sleep-mode", "there is no /sleep; see --enable-management"),
    warned("enable-force-include-usage", "a stream has its usage if stream_options asks for it"),
    harmless("enable-lora max-loras= max-lora-rank= lora-dtype= fully-sharded-loras"),
    harmless("enable-auto-tool-choice tool-call-parser= reasoning-parser= enable-reasoning structured-outputs-config= guided-decoding-*= chat-template-content-format= enable-prompt-tokens-details"),
    harmless("runner= seed= load-format= model-impl= config-format= tokenizer-mode= safetensors-*= model-loader-extra-config= max-parallel-loading-workers= ignore-patterns+ max-logprobs= language-model-only limit-mm-per-prompt= mm-*="),
    harmless("enforce-eager enable-chunked-prefill async-scheduling block-size= swap-space= compilation-config= optimization-level= -O* performance-mode= cudagraph-*+ max-cudagraph-capture-size= max-seq-len-to-capture= attention-*= moe-backend= linear-backend= kernel-config= mamba-*= long-prefill-token-threshold= prefix-caching-hash-algo= stream-interval= enable-expert-parallel disable-custom-all-reduce distributed-executor-backend= api-server-count="),
    harmless("disable-log-* enable-log-* max-log-len= uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= disable-fastapi-docs enable-request-id-headers enable-tokenizer-info-endpoint"),
    refused_unless("pipeline-parallel-size= -pp= nnodes= decode-context-parallel-size= prefill-context-parallel-size=", "1", ONE_HOST),
    refused("data-parallel-*= headless node-rank= master-*= kv-transfer-config= kv-events-config=", ONE_HOST),
    refused_unless("generation-config=", "auto", OWN_FILES),
    refused("tokenizer= tokenizer-revision= code-revision= hf-config-path= hf-overrides= rope-*= override-generation-config= disable-sliding-window skip-tokenizer-init", OWN_FILES),
    refused_unless("response-role=", "assistant", "answers are the assistant's"),
    refused("pooler-config= override-pooler-config=", "see --pooling and --parameters"),
    refused("ssl-*= enable-ssl-refresh root-path= uds=", "berth speaks plain HTTP on a port; put a proxy before it"),
    refused_unless("allowed-methods= allowed-headers=", r#"["*"]"#, "an allowed origin may use any"),
    refused("middleware= logits-processors+ tool-parser-plugin= reasoning-parser-plugin= io-processor-plugin=", "code goes in hooks"),
    refused("hf-token=", "set HF_TOKEN"),
    refused("config=", "give its keys as flags"),
];

/// A small letter counts in thousands, and a capital in 1,024s.
fn tokens(setting: &'static str, text: &str) -> Translation {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1048576.0)];
    match (number.parse::<f64>(), units.into_iter().find(|(known, _)| *known == unit)) {
        _ if ["-1", "auto"].contains(&text) => Ok(Vec::new()),
        (Ok(number), Some((_, factor))) => one(setting, (number * factor) as u64),
        _ => one(setting, text),
    }
}

fn lora_modules(text: &str) -> Translation {
    #[derive(Deserialize)]
    struct Module {
        name: String,
        path: String,
    }
    let listed = serde_json::from_str::<Vec<Module>>(text);
    let modules = listed.or_else(|_| serde_json::from_str(text).map(|module| vec![module]));
    match (modules, text.split_once('=')) {
        (Ok(all), _) => {
            Ok(all.iter().map(|one| hugging_face::adapter(&one.name, &one.path)).collect())
        }
        (_, Some((name, path))) => Ok(vec![hugging_face::adapter(name, path)]),
        _ => Err("give NAME=PATH, or JSON with name and path".into()),
    }
}

fn quantization(method: &str) -> Translation {
    hugging_face::quantization(if method == "bitsandbytes" { "bitsandbytes-nf4" } else { method })
}

fn prefix_caching(value: &str) -> Translation {
    if values::boolean(value)? { Ok(Vec::new()) } else { one("prefix-cache-size", "off") }
}

fn task(name: &str) -> Translation {
    match name {
        "auto" | "none" | "generate" | "score" => Ok(Vec::new()),
        "embed" | "embedding" => one("task", "sentence-embeddings"),
        "classify" => one("task", "text-classification"),
        _ => one("task", name),
    }
}

fn origins(list: &str) -> Translation {
    let list = serde_json::from_str::<Vec<String>>(list).map_err(|_| "give a JSON list")?;
    hugging_face::origins(&list.join(","))
}
