//! GTE, from version 1.5, and its multilingual embedder and reranker.

use berth_core::error::Result;
use serde_json::json;

use super::{
    bert::{self, Bert, Names},
    family::Family,
    roberta, rotary_bert,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gte",
    class: "Gte",
    tokenizer: Style::Usually(Class::XlmRoberta),
    describe,
};

const NAMES: Names = Names { mask_head: roberta::NAMES.mask_head, ..bert::NAMES };

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_set(&["logn_attention_scale"])?;
    let mut config = config.with_defaults(
        json!({"type_vocab_size": 1, "max_position_embeddings": 8192, "rope_theta": 1.6e5}),
    );
    // Published configs say so, though it has no other kind.
    config.fields.retain(|key, value| key != "position_embedding_type" || value != "rope");
    let model = Bert { mask_activation: Activation::Gelu, ..rotary_bert::read(&config)? };
    let mut spec = rotary_bert::spec(&config, &model, &NAMES, true)?;
    spec.modules.aliases = &[
        ("encoder.layer.", "layers."),
        (".attention.o_proj.", ".self_attn.o_proj."),
        (".attn_ln.", ".post_attention_layernorm."),
        (".mlp_ln.", ".post_mlp_layernorm."),
        ("lm_head.norm.", "lm_head.layer_norm."),
    ];
    spec.modules.saved_as_one = &[
        (
            ".attention.qkv_proj.",
            &[".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj."],
        ),
        (".up_gate_proj.", &[".up_proj.", ".gate_proj."]),
    ];
    Ok(spec)
}
