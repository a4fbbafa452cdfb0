//! RoBERTa and XLM-R: BERT with other heads, whose positions start after the padding token's id.

use berth_core::error::Result;

use super::{
    bert::{self, Bert, Names},
    family::Family,
    sizes::SizeKeys,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "roberta",
    class: "Roberta",
    tokenizer: Style::Usually(Class::Roberta),
    describe,
};
pub const XLM_FAMILY: Family = Family {
    model_type: "xlm-roberta",
    class: "XLMRoberta",
    tokenizer: Style::Usually(Class::XlmRoberta),
    ..FAMILY
};

pub const NAMES: Names = Names {
    sequence_head: ("classifier.dense", Activation::Tanh, "classifier.out_proj"),
    mask_head: ["lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"],
    ..bert::NAMES
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Bert { mask_activation: Activation::Gelu, ..Bert::read(config, &SizeKeys::BERT)? };
    Ok(spec(&model, &NAMES, config.or("pad_token_id", 1)?))
}

pub fn spec(model: &Bert, names: &Names, padding_id: usize) -> ModelSpec {
    let mut spec = model.spec(names);
    // No head of this family reads it, but most of its checkpoints hold it.
    spec.modules.optional().linear("pooler.dense", model.sizes.hidden, model.sizes.hidden, true);
    spec.stack.input.padding_id = Some(padding_id);
    spec.max_length = spec.max_length.saturating_sub(padding_id.saturating_add(1));
    spec
}
