//! Text Generation Inference 3.3's launcher.

use super::{entry::*, hugging_face};
use crate::values;

pub const SERVER: Server = Server {
    like: Like::Tgi,
    name: "tgi",
    title: "TGI",
    program: Some("text-generation-launcher"),
    prefix: Some(""),
    defaults: &[("http-port", "80"), ("allow-origin", "*"), ("usual-format", "tgi")],
    entries: ENTRIES,
    wraps: None,
};

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    sets("model-id=", "weights"),
    sets("revision=", "revision"),
    sets("hostname=", "host"),
    sets("port= -p=", "http-port"),
    sets("prometheus-port=", "metrics-port"),
    sets("api-key=", "api-key"),
    sets("dtype=", "dtype"),
    sets("trust-remote-code", "trust-remote-code"),
    sets("num-shard=", "tensor-parallel"),
    sets("max-concurrent-requests=", "max-queue"),
    sets("max-total-tokens=", "max-model-len"),
    sets("max-batch-size=", "max-batch-requests"),
    sets_in("payload-limit=", "max-request-size", "B"),
    sets_in("graceful-termination-timeout= -g=", "shutdown-timeout", "s"),
    becomes("sharded=", sharded, "`--tensor-parallel=max`"),
    becomes("quantize=", quantization, "The checkpoint's own format; `bitsandbytes` and `eetq` are `--quantize=int8`, and `bitsandbytes-nf4` is `nf4`"),
    becomes("lora-adapters=", lora_adapters, "`--adapter`"),
    becomes("cors-allow-origin=", hugging_face::origins, "`--allow-origin`"),
    becomes("json-output", hugging_face::json_output, "`--log-format=json`"),
    warned("max-input-tokens= max-input-length=", "--max-model-len limits a prompt with its answer"),
    warned("cuda-memory-fraction= max-batch-total-tokens=", "the KV cache grows as it is needed, up to --kv-cache-size"),
    warned("kv-cache-dtype=", "the KV cache has the model's own type"),
    warned("speculate=", "see --speculation"),
    warned("otlp-endpoint=", "set OTEL_EXPORTER_OTLP_ENDPOINT for traces"),
    harmless("max-batch-prefill-tokens= max-waiting-tokens= waiting-served-ratio= max-best-of= max-stop-sequences= max-top-n-tokens= max-client-batch-size= validation-workers= cuda-graphs= disable-custom-kernels disable-grammar-support enable-prefill-logprobs"),
    harmless("shard-uds-path= master-addr= master-port= huggingface-hub-cache= weights-cache-override= otlp-service-name= usage-stats= env -e watermark-gamma= watermark-delta="),
    refused("rope-scaling= rope-factor=", "set rope_parameters in a copy of config.json"),
    refused("tokenizer-config-path=", "see --chat-template"),
    refused("ngrok ngrok-*=", "run the tunnel beside berth"),
];

fn sharded(value: &str) -> Translation {
    if values::boolean(value)? { one("usual-tensor-parallel", "max") } else { Ok(Vec::new()) }
}

fn quantization(method: &str) -> Translation {
    hugging_face::quantization(if method == "bitsandbytes" { "int8" } else { method })
}

/// Each is `NAME=PATH`, or a Hub id with any revision after `@`.
pub fn lora_adapters(list: &str) -> Translation {
    let adapter = |entry: &str| match entry.contains('=') {
        true => ("adapter", entry.to_owned()),
        false => ("adapter", format!("{}=hf://{entry}", entry.split('@').next().unwrap_or(entry))),
    };
    Ok(list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(adapter).collect())
}
