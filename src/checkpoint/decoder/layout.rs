//! A decoder's modules, and where each stands.

use super::{Architecture, architecture::Family};
use crate::checkpoint::{ModuleId, Modules, Shape};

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

pub struct Layout {
    pub positions: Option<ModuleId>,
    pub blocks: Vec<Block>,
    pub final_norm: ModuleId,
    pub head: ModuleId,
}

impl Layout {
    pub(super) fn of(model: &Architecture) -> (Self, Modules) {
        let (is_gpt2, hidden) = (model.family == Family::Gpt2, model.hidden);
        let table = |rows| Shape::Embedding { rows, width: hidden };
        let (embedding, norm) = if is_gpt2 { ("wte", "ln_f") } else { ("embed_tokens", "norm") };
        let mut modules =
            Modules::new(&["model.", "transformer."], embedding, table(model.vocabulary));
        let add_block = if is_gpt2 { add_gpt2_block } else { add_llama_block };
        let layout = Self {
            positions: is_gpt2.then(|| modules.add("wpe".into(), table(model.max_length), false)),
            blocks: (0..model.layers.len())
                .map(|index| add_block(&mut modules, model, index))
                .collect(),
            final_norm: modules.add(norm.into(), Shape::Norm { width: hidden }, is_gpt2),
            head: modules.add("lm_head".into(), Shape::linear(hidden, model.vocabulary), false),
        };
        (modules.scorer, modules.is_tied) = (layout.head, model.is_tied);
        (layout, modules)
    }
}

fn add_llama_block(modules: &mut Modules, model: &Architecture, index: usize) -> Block {
    let mut add = |name, shape, bias| modules.add(format!("layers.{index}.{name}"), shape, bias);
    let linear = Shape::linear;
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

fn add_gpt2_block(modules: &mut Modules, model: &Architecture, index: usize) -> Block {
    let mut add = |name, shape| modules.add(format!("h.{index}.{name}"), shape, true);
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
