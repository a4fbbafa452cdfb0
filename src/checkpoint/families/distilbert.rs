//! BERT under other names, and with no token types.

use berth_core::error::Result;

use super::{
    bert::{Bert, Names},
    family::Family,
    sizes::SizeKeys,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::Norm,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "distilbert",
    class: "DistilBert",
    tokenizer: Style::Usually(Class::Bert),
    describe,
};

const KEYS: SizeKeys = SizeKeys {
    hidden: "dim",
    intermediate: "hidden_dim",
    layers: "n_layers",
    heads: "n_heads",
    ..SizeKeys::BERT
};

const NAMES: Names = Names {
    layers: "transformer.layer",
    qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: ["attention.out_lin", "sa_layer_norm"],
    mlp_input: "ffn.lin1",
    mlp_output: ["ffn.lin2", "output_layer_norm"],
    sequence_head: ("pre_classifier", Activation::Relu, "classifier"),
    mask_head: ["vocab_transform", "vocab_layer_norm", "vocab_projector"],
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let activation = Activation::read(config, "activation", Activation::Gelu)?;
    let model = Bert {
        norm: Norm::Layer(1e-12),
        activation,
        mask_activation: activation,
        token_types: None,
        ..Bert::read(config, &KEYS)?
    };
    Ok(model.spec(&NAMES))
}
