//! A decoder's modules under the names that transformers gives them. Checkpoints and adapters are
//! both matched against this list.

use std::collections::HashMap;

use super::{Architecture, Tensors, architecture::Family};
use crate::{
    error::{Failure, some_of},
    tensor::HostTensor,
};

/// An index into [`Modules::all`].
pub type ModuleId = usize;

/// What the class that saved a file may have put before each path.
const PREFIXES: [&str; 2] = ["model.", "transformer."];
/// Older checkpoints saved these, though they follow from the config.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// GPT-2 stores its weights as inputs by outputs.
    Linear {
        inputs: usize,
        outputs: usize,
        is_transposed: bool,
    },
    Embedding {
        rows: usize,
        width: usize,
    },
    Norm {
        width: usize,
    },
}

#[derive(Debug, Clone)]
pub struct Module {
    pub path: String,
    pub shape: Shape,
    pub has_bias: bool,
}

pub struct Parameters {
    pub weight: HostTensor,
    pub bias: Option<HostTensor>,
}

#[derive(Debug, Clone)]
pub struct Block {
    pub attention_norm: ModuleId,
    /// One module for all three, or one each.
    pub qkv: Vec<ModuleId>,
    pub qk_norms: Option<[ModuleId; 2]>,
    pub attention_output: ModuleId,
    pub mlp_norm: ModuleId,
    pub gate: Option<ModuleId>,
    pub up: ModuleId,
    pub down: ModuleId,
}

#[derive(Debug, Clone, Default)]
pub struct Modules {
    pub all: Vec<Module>,
    by_path: HashMap<String, ModuleId>,
    pub embedding: ModuleId,
    pub positions: Option<ModuleId>,
    pub blocks: Vec<Block>,
    pub final_norm: ModuleId,
    pub head: ModuleId,
    /// Whether the head is the embedding's own tensor.
    pub is_tied: bool,
}

impl Shape {
    pub fn of_weight(self) -> Vec<usize> {
        match self {
            Self::Linear { inputs, outputs, is_transposed: true } => vec![inputs, outputs],
            Self::Linear { inputs, outputs, .. } => vec![outputs, inputs],
            Self::Embedding { rows, width } => vec![rows, width],
            Self::Norm { width } => vec![width],
        }
    }

    /// Its inputs and outputs, where an embedding's input is a one-hot row.
    pub fn sides(self) -> (usize, usize) {
        match self {
            Self::Linear { inputs, outputs, .. } => (inputs, outputs),
            Self::Embedding { rows, width } => (rows, width),
            Self::Norm { width } => (width, width),
        }
    }
}

impl Modules {
    pub(super) fn of(model: &Architecture) -> Self {
        let mut modules = Self { is_tied: model.is_tied, ..Self::default() };
        let (is_gpt2, hidden) = (model.family == Family::Gpt2, model.hidden);
        let table = |rows| Shape::Embedding { rows, width: hidden };
        let (embedding, norm) = if is_gpt2 { ("wte", "ln_f") } else { ("embed_tokens", "norm") };
        modules.embedding = modules.add(embedding.into(), table(model.vocabulary), false);
        modules.positions =
            is_gpt2.then(|| modules.add("wpe".into(), table(model.max_length), false));
        for index in 0..model.layers.len() {
            let block = match is_gpt2 {
                true => modules.add_gpt2_block(model, index),
                false => modules.add_llama_block(model, index),
            };
            modules.blocks.push(block);
        }
        modules.final_norm = modules.add(norm.into(), Shape::Norm { width: hidden }, is_gpt2);
        let head =
            Shape::Linear { inputs: hidden, outputs: model.vocabulary, is_transposed: false };
        modules.head = modules.add("lm_head".into(), head, false);
        modules
    }

    fn add(&mut self, path: String, shape: Shape, has_bias: bool) -> ModuleId {
        self.by_path.insert(path.clone(), self.all.len());
        self.all.push(Module { path, shape, has_bias });
        self.all.len() - 1
    }

    fn add_llama_block(&mut self, model: &Architecture, index: usize) -> Block {
        let mut add = |name, shape, bias| self.add(format!("layers.{index}.{name}"), shape, bias);
        let linear = |inputs, outputs| Shape::Linear { inputs, outputs, is_transposed: false };
        let (hidden, inner) = (model.hidden, model.intermediate);
        let (queries, keys) = (model.heads * model.head_size, model.kv_heads * model.head_size);
        Block {
            attention_norm: add("input_layernorm", Shape::Norm { width: hidden }, false),
            qkv: vec![
                add("self_attn.q_proj", linear(hidden, queries), model.qkv_bias),
                add("self_attn.k_proj", linear(hidden, keys), model.qkv_bias),
                add("self_attn.v_proj", linear(hidden, keys), model.qkv_bias),
            ],
            qk_norms: (model.family == Family::Qwen3).then(|| {
                ["self_attn.q_norm", "self_attn.k_norm"]
                    .map(|name| add(name, Shape::Norm { width: model.head_size }, false))
            }),
            attention_output: add("self_attn.o_proj", linear(queries, hidden), model.output_bias),
            mlp_norm: add("post_attention_layernorm", Shape::Norm { width: hidden }, false),
            gate: Some(add("mlp.gate_proj", linear(hidden, inner), model.mlp_bias)),
            up: add("mlp.up_proj", linear(hidden, inner), model.mlp_bias),
            down: add("mlp.down_proj", linear(inner, hidden), model.mlp_bias),
        }
    }

    fn add_gpt2_block(&mut self, model: &Architecture, index: usize) -> Block {
        let mut add = |name, shape| self.add(format!("h.{index}.{name}"), shape, true);
        let linear = |inputs, outputs| Shape::Linear { inputs, outputs, is_transposed: true };
        let (hidden, inner) = (model.hidden, model.intermediate);
        Block {
            attention_norm: add("ln_1", Shape::Norm { width: hidden }),
            qkv: vec![add("attn.c_attn", linear(hidden, 3 * hidden))],
            qk_norms: None,
            attention_output: add("attn.c_proj", linear(hidden, hidden)),
            mlp_norm: add("ln_2", Shape::Norm { width: hidden }),
            gate: None,
            up: add("mlp.c_fc", linear(hidden, inner)),
            down: add("mlp.c_proj", linear(inner, hidden)),
        }
    }

    pub(super) fn find(&self, path: &str) -> Option<ModuleId> {
        self.by_path.get(without_prefix(path)).copied()
    }

    pub(super) fn take_parameters(
        &mut self,
        Tensors { path, by_name }: Tensors,
    ) -> Result<Vec<Option<Parameters>>, Failure> {
        let mut left: HashMap<_, _> =
            by_name.iter().map(|(name, tensor)| (without_prefix(name), tensor)).collect();
        // A head that was saved with other values is its own, whatever the config says.
        let embedding = format!("{}.weight", self.all[self.embedding].path);
        let head = left.get("lm_head.weight");
        self.is_tied &= head.is_none() || head == left.get(embedding.as_str());
        if self.is_tied {
            left.remove("lm_head.weight");
        }
        let mut take = |name: String, shape: Vec<usize>| {
            let Some(&tensor) = left.remove(name.as_str()).as_ref() else {
                return Err(Failure::io(&path, format_args!("the tensor {name} is missing")));
            };
            check_tensor(&name, tensor, &shape).map_err(|cause| {
                Failure::io(&path, cause).line("these weights do not go with this config.json")
            })?;
            Ok(tensor.clone())
        };
        let mut all = Vec::new();
        for (id, Module { path, shape, has_bias }) in self.all.iter().enumerate() {
            if id == self.head && self.is_tied {
                all.push(None);
                continue;
            }
            let weight = take(format!("{path}.weight"), shape.of_weight())?;
            let bias = has_bias.then(|| take(format!("{path}.bias"), vec![shape.sides().1]));
            all.push(Some(Parameters { weight, bias: bias.transpose()? }));
        }
        let is_buffer = |name: &str| BUFFERS.iter().any(|ending| name.ends_with(ending));
        let mut unused: Vec<&str> = left.into_keys().filter(|name| !is_buffer(name)).collect();
        unused.sort();
        if !unused.is_empty() {
            let names = some_of(&unused);
            tracing::warn!("{} has tensors that its config does not use: {names}", path.display());
        }
        Ok(all)
    }
}

fn without_prefix(path: &str) -> &str {
    PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix)).unwrap_or(path)
}

pub(super) fn check_tensor(name: &str, tensor: &HostTensor, shape: &[usize]) -> Result<(), String> {
    if !tensor.datatype().is_float() {
        return Err(format!("{name} is {}, so it has been quantised", tensor.datatype()));
    }
    if tensor.shape() != shape {
        return Err(format!("{name} is {:?}, expected {shape:?}", tensor.shape()));
    }
    Ok(())
}
