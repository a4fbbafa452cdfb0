//! Nomic BERT, of `nomic-embed-text`.

use berth_core::error::Result;
use serde_json::json;

use super::{
    bert::{self, Names},
    family::Family,
    rotary_bert,
};
use crate::{
    json_file::JsonFile,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "nomic_bert",
    class: "NomicBert",
    tokenizer: Style::Usually(Class::Bert),
    describe,
};

const NAMES: Names = Names {
    mask_head: [
        "cls.predictions.transform.dense",
        "cls.predictions.transform.layer_norm",
        "cls.predictions.decoder",
    ],
    ..bert::NAMES
};

/// Its authors' own code has these, and transformers does not.
const VARIANTS: &[&str] = &[
    "causal",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "moe_every_n_layers",
    "parallel_block",
    "prenorm",
    "qkv_proj_bias",
    "rotary_emb_interleaved",
    "rotary_scaling_factor",
    "use_rms_norm",
];

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_set(VARIANTS)?;
    config.refuse_other("activation_function", "swiglu".to_owned())?;
    config.refuse_other("rotary_emb_fraction", 1.0)?;
    config.refuse_other("scale_attn_weights", true)?;
    // Its authors have their own names for these.
    let config = &config.with_defaults(json!({
        "vocab_size": 30_528, "max_position_embeddings": 2048, "hidden_act": "silu",
        "hidden_size": config.size_or("n_embd", 768)?,
        "intermediate_size": config.size_or("n_inner", 3072)?,
        "num_hidden_layers": config.size_or("n_layer", 12)?,
        "num_attention_heads": config.size_or("n_head", 12)?,
        "layer_norm_eps": config.epsilon_or("layer_norm_epsilon", 1e-12)?,
        "rope_theta": config.positive_or("rotary_emb_base", 1e3)?,
    }));
    let mut spec = rotary_bert::spec(config, &rotary_bert::read(config)?, &NAMES, false)?;
    spec.modules.aliases = &[
        ("encoder.layers.", "layers."),
        ("emb_ln.", "embeddings.LayerNorm."),
        (".attn.out_proj.", ".self_attn.o_proj."),
        (".fc11.", ".up_proj."),
        (".fc12.", ".gate_proj."),
        (".fc2.", ".down_proj."),
        (".norm1.", ".post_attention_layernorm."),
        (".norm2.", ".post_mlp_layernorm."),
    ];
    spec.modules.saved_as_one =
        &[(".attn.Wqkv.", &[".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj."])];
    Ok(spec)
}
