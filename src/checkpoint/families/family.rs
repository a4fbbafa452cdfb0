//! What a family provides.

use berth_core::error::Result;

use crate::{formats, json_file::JsonFile, spec::ModelSpec, tokenizer::Style};

pub struct Family {
    /// As `config.json` has it.
    pub model_type: &'static str,
    /// A decoder's class in transformers, or the start of the names of an encoder's classes.
    pub class: &'static str,
    pub tokenizer: Style,
    pub describe: fn(&JsonFile) -> Result<ModelSpec>,
}

impl Family {
    pub fn spec(&self, config: &JsonFile) -> Result<ModelSpec> {
        // Before the weights are looked at, since the tensors of an unknown format may be unreadable.
        formats::Reader::new(config)?;
        config.refuse_set(&["add_cross_attention", "pruned_heads"])?;
        (self.describe)(config)
    }
}
