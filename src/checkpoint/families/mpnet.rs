//! MPNet: RoBERTa with no token types, whose scores have a bias for each distance.

use std::sync::Arc;

use berth_core::error::Result;

use super::{
    bert::{Bert, Names},
    family::Family,
    roberta,
    sizes::SizeKeys,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    spec::{Buckets, ModelSpec, RelativePositions, TableUsage},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "mpnet",
    class: "MPNet",
    tokenizer: Style::Usually(Class::MpNet),
    describe,
};

const NAMES: Names = Names {
    qkv: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    attention_output: ["attention.attn.o", "attention.LayerNorm"],
    ..roberta::NAMES
};

/// transformers has these three in its code, whatever the config says.
const PADDING_ID: usize = 1;
const BUCKETS: usize = 32;
const REACH: usize = 128;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Bert {
        mask_activation: Activation::Gelu,
        token_types: None,
        ..Bert::read(config, &SizeKeys::BERT)?
    };
    const KEY: &str = "relative_attention_num_buckets";
    if config.size_or(KEY, BUCKETS)? != BUCKETS {
        return Err(config.unimplemented(KEY));
    }
    let mut spec = roberta::spec(&model, &NAMES, PADDING_ID);
    let mut encoder = spec.modules.under("encoder.");
    let relative = Arc::new(RelativePositions {
        table: encoder.table("relative_attention_bias", BUCKETS, model.sizes.heads),
        buckets: Buckets::new(REACH, bucket),
        usage: TableUsage::Bias,
    });
    for attention in spec.attentions_mut() {
        attention.relative = Some(relative.clone());
    }
    Ok(spec)
}

/// Each side has 8 buckets of one distance, and then 8 that grow by a factor of √2.
fn bucket(ahead: i64) -> u32 {
    let side = if ahead > 0 { 16 } else { 0 };
    side + match ahead.unsigned_abs() as u32 {
        near @ 0..8 => near,
        far => (far.pow(2).ilog2() + 2).min(15),
    }
}
