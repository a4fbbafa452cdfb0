//! The settings of a model that takes text.

use std::path::Path;

use berth_core::{
    device::GpuKernels,
    error::{Error, Kind, Result, listed},
    format::{InvocationsFormat, KServeScores, StreamFormat},
    task::{TASKS, Task},
    tensor::{Datatype, Quantization},
    units::Size,
};
use serde_json::{Map, Value};

use crate::{
    Layers, Like,
    files::read_text,
    launch,
    values::{self, Parsed},
};

#[derive(Clone)]
pub struct TextSettings {
    /// Asked for by name.
    pub format: Option<InvocationsFormat>,
    /// What the platform's variables and files suggest.
    usual_format: Option<InvocationsFormat>,
    pub stream_format: Option<StreamFormat>,
    /// As it was written, since it may be one that berth lacks.
    pub task: Option<String>,
    pub parameters: Map<String, Value>,
    /// As sentence-transformers names it.
    pub pooling: Option<&'static str>,
    pub chat_template: Option<String>,
    pub template_variables: Map<String, Value>,
    /// Set if KServe's routes answer as its Hugging Face runtime does.
    pub kserve_scores: Option<KServeScores>,
    pub dtype: Option<Datatype>,
    pub quantization: Option<Quantization>,
    pub gpu_kernels: GpuKernels,
    pub max_model_len: Option<usize>,
    pub max_batch_tokens: Option<usize>,
    pub kv_cache_size: Option<Size>,
    pub prefix_cache_size: Option<Size>,
    pub speculates: bool,
}

impl TextSettings {
    pub(super) fn read(layers: &Layers) -> Result<Self> {
        // Other servers have a flag for each.
        let mut parameters =
            Map::from_iter(layers.every("parameter", object)?.into_iter().flatten());
        parameters.extend(layers.optional("parameters", object)?.unwrap_or_default());
        let is_kserve = layers.optional("like", launch::like)? == Some(Like::KServe);
        let scores = layers.optional("kserve-scores", kserve_scores)?;
        Ok(Self {
            parameters,
            pooling: layers.optional("pooling", pooling)?,
            chat_template: layers.optional("chat-template", template)?,
            template_variables: layers
                .optional("chat-template-kwargs", object)?
                .unwrap_or_default(),
            kserve_scores: is_kserve.then_some(scores.unwrap_or(KServeScores::Best)),
            format: layers.required("invocations-format", invocations_format)?,
            usual_format: layers.optional("usual-format", invocations_format)?.flatten(),
            stream_format: layers.optional("stream-format", stream_format)?,
            task: layers.optional("task", values::text)?,
            dtype: layers.required("dtype", dtype)?,
            quantization: layers.required("quantize", quantisation)?,
            gpu_kernels: layers.required("gpu-kernels", gpu_kernels)?,
            max_model_len: layers.optional("max-model-len", values::count)?,
            max_batch_tokens: layers.optional("max-batch-tokens", values::count)?,
            kv_cache_size: layers.optional("kv-cache-size", values::size)?,
            prefix_cache_size: layers.optional("prefix-cache-size", size_or_off)?,
            speculates: layers.required("speculation", values::boolean)?,
        })
    }

    pub fn generation_format(&self) -> InvocationsFormat {
        self.format_for(Task::TextGeneration)
    }

    pub fn format_for(&self, task: Task) -> InvocationsFormat {
        self.format.or(self.usual_format).unwrap_or(match task {
            Task::TextGeneration | Task::SentenceEmbedding => InvocationsFormat::Lmi,
            _ => InvocationsFormat::HuggingFace,
        })
    }

    /// The task that is set, which must be one that `is_possible`.
    pub fn task_among(&self, is_possible: impl Fn(Task) -> bool) -> Result<Option<Task>> {
        let Some(name) = &self.task else { return Ok(None) };
        Task::named(name).filter(|&task| is_possible(task)).map(Some).ok_or_else(|| {
            let tasks = TASKS.into_iter().map(|(task, _)| task);
            let possible = listed(tasks.filter(|&task| is_possible(task)));
            let message = format!("the task is set to {name}, but this model does {possible}");
            Error::new(Kind::Unimplemented, message)
        })
    }
}

fn invocations_format(text: &str) -> Parsed<Option<InvocationsFormat>> {
    use InvocationsFormat::{HuggingFace, Lmi, Pytorch, Tgi};
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let mut formats = [Pytorch, HuggingFace, Lmi, Tgi].into_iter();
    let format = formats.find(|known| text.eq_ignore_ascii_case(known.name()));
    format.map(Some).ok_or("give auto, pytorch, huggingface, lmi or tgi".into())
}

fn object(text: &str) -> Parsed<Map<String, Value>> {
    serde_json::from_str(text).map_err(|_| r#"give a JSON object, such as {"top_k": 3}"#.into())
}

fn pooling(text: &str) -> Parsed<&'static str> {
    let name = text.to_lowercase().replace(['-', '_'], "");
    let known =
        ["cls", "mean", "max", "lasttoken", "splade"].into_iter().find(|known| *known == name);
    known.ok_or("give cls, mean, max, last-token or splade".into())
}

fn template(text: &str) -> Parsed<String> {
    if text.contains("{{") || text.contains("{%") {
        return Ok(text.to_owned());
    }
    read_text(Path::new(text)).map_err(|error| error.to_string())
}

fn kserve_scores(text: &str) -> Parsed<KServeScores> {
    Ok(if text == "logits" { KServeScores::Logits } else { KServeScores::Probabilities })
}

fn stream_format(text: &str) -> Parsed<StreamFormat> {
    match text.to_lowercase().as_str() {
        "jsonlines" => Ok(StreamFormat::JsonLines),
        "sse" => Ok(StreamFormat::Events),
        _ => Err("give jsonlines or sse".into()),
    }
}

fn dtype(text: &str) -> Parsed<Option<Datatype>> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(None),
        "fp32" | "float32" | "float" => Ok(Some(Datatype::Fp32)),
        "fp16" | "float16" | "half" => Ok(Some(Datatype::Fp16)),
        "bf16" | "bfloat16" => Ok(Some(Datatype::Bf16)),
        _ => Err("give auto, fp32, fp16 or bf16".into()),
    }
}

fn gpu_kernels(text: &str) -> Parsed<GpuKernels> {
    match (text.to_lowercase().as_str(), values::boolean(text)) {
        ("auto", _) => Ok(GpuKernels::Auto),
        ("emulated", _) => Ok(GpuKernels::Emulated),
        (_, Ok(true)) => Ok(GpuKernels::On),
        (_, Ok(false)) => Ok(GpuKernels::Off),
        _ => Err("give auto, on, off or emulated".into()),
    }
}

fn size_or_off(text: &str) -> Parsed<Size> {
    match values::boolean(text) {
        Ok(false) => Ok(Size(0)),
        _ => values::size(text).map_err(|why| format!("{why}, or off")),
    }
}

fn quantisation(text: &str) -> Parsed<Option<Quantization>> {
    let name = text.to_lowercase();
    match Quantization::ALL.into_iter().find(|kind| kind.name() == name) {
        None if name != "none" => Err(
            "other kinds of quantisation are not implemented; give int8, w8a8, int4, nf4 or none"
                .into(),
        ),
        kind => Ok(kind),
    }
}
