//! DeBERTa-v2 and v3: BERT whose tokens also attend to the distances between them.

use berth_core::error::Result;
use serde_json::json;

use super::{
    bert::{self, Bert, Names},
    family::Family,
    sizes::{SizeKeys, Sizes},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    spec::{Branch, Buckets, Convolution, LocalMixing, ModelSpec, RelativePositions, TableUsage},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "deberta-v2",
    class: "DebertaV2",
    tokenizer: Style::Usually(Class::Deberta),
    describe,
};

/// With no table of positions, only memory limits a text: each head scores every pair of tokens.
const LONGEST: usize = 2048;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({"type_vocab_size": 0, "layer_norm_eps": 1e-7}));
    let model = Bert {
        has_positions: config.or("position_biased_input", true)?,
        ..Bert::read(config, &SizeKeys::BERT)?
    };
    let Sizes { hidden, head_size, .. } = model.sizes;
    config.refuse_other("embedding_size", hidden)?;
    config.refuse_other("pooler_hidden_size", hidden)?;
    config.refuse_other("attention_head_size", head_size)?;
    if config.class()?.is_some_and(|class| class.ends_with("ForMaskedLM")) {
        config.refuse_other("legacy", true)?;
    }
    let pooler = Activation::read(config, "pooler_hidden_act", Activation::Gelu)?;
    let mut spec = model.spec(&Names {
        qkv: ["attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"],
        sequence_head: ("pooler.dense", pooler, "classifier"),
        ..bert::NAMES
    });
    // These served to pretrain.
    spec.modules.unread.extend(["lm_predictions.", "mask_predictions."].map(String::from));
    if !model.has_positions {
        spec.modules.unread.push("embeddings.position_embeddings.".into());
        spec.max_length = spec.max_length.max(LONGEST);
    }
    let terms = words(config, "pos_att_type")?;
    let terms = ["c2p", "p2c"].map(|name| terms.iter().any(|term| term == name));
    let count = 1 + terms.iter().filter(|&&is_used| is_used).count();
    for attention in spec.attentions_mut() {
        attention.scale /= (count as f64).sqrt();
    }
    if config.or("conv_kernel_size", 0_usize)? > 0 {
        add_convolution(&mut spec, config, &model)?;
    }
    if config.or("relative_attention", false)? {
        add_distances(&mut spec, config, &model, terms)?;
    } else {
        spec.modules.unread.push("encoder.LayerNorm.".into());
    }
    Ok(spec)
}

fn add_convolution(spec: &mut ModelSpec, config: &JsonFile, model: &Bert) -> Result<()> {
    config.refuse_other("conv_groups", 1_usize)?;
    let taps = config.size("conv_kernel_size")?;
    if taps.is_multiple_of(2) {
        return Err(config.refuse(format_args!("conv_kernel_size cannot be {taps}")));
    }
    let hidden = model.sizes.hidden;
    let mut scope = spec.modules.under("encoder.conv.");
    let convolution = Convolution {
        module: scope.windowed("conv", taps * hidden, hidden, true),
        taps,
        stride: 1,
        activation: Activation::read(config, "conv_act", Activation::Tanh)?,
    };
    let norm = scope.norm("LayerNorm", hidden, model.norm, true);
    spec.stack.local_mixing = Some(LocalMixing { convolution, norm });
    Ok(())
}

/// A list, or one text with `|` between its words.
fn words(config: &JsonFile, key: &str) -> Result<Vec<String>> {
    config.or(key, Vec::new()).or_else(|_| {
        let text = config.required::<String>(key)?.to_lowercase();
        Ok(text.split('|').map(|word| word.trim().to_owned()).collect())
    })
}

fn add_distances(
    spec: &mut ModelSpec,
    config: &JsonFile,
    model: &Bert,
    [has_keys, has_queries]: [bool; 2],
) -> Result<()> {
    let Sizes { hidden, positions, .. } = model.sizes;
    // Minus one stands for none.
    let size = |key| (config.or(key, -1_i64)? > 0).then(|| config.size(key)).transpose();
    let reach = size("max_relative_positions")?.unwrap_or(positions);
    let bucket_count = size("position_buckets")?;
    let span = bucket_count.unwrap_or(reach) as i64;
    let buckets = Buckets::new(spec.max_length, |ahead| {
        let behind = bucket_count.map_or(-ahead, |count| log_bucket(-ahead, count, reach));
        behind.saturating_add(span).clamp(0, 2 * span - 1) as u32
    });
    let mut encoder = spec.modules.under("encoder.");
    let table = encoder.embedding("rel_embeddings", 2 * span as usize, hidden);
    let is_normed = words(config, "norm_rel_ebd")?.iter().any(|word| word == "layer_norm");
    let norm = is_normed.then(|| encoder.norm("LayerNorm", hidden, model.norm, true));
    let start = if config.or("share_att_key", false)? { "" } else { "pos_" };
    let attentions = spec.stack.branches.iter_mut().filter_map(Branch::attention_mut);
    for (index, attention) in attentions.enumerate() {
        let mut layer = spec.modules.under(format!("encoder.layer.{index}.attention.self.{start}"));
        let usage = TableUsage::Disentangled {
            norm,
            keys: has_keys.then(|| layer.linear("key_proj", hidden, hidden, true)),
            queries: has_queries.then(|| layer.linear("query_proj", hidden, hidden, true)),
        };
        attention.relative =
            Some(RelativePositions { table, buckets: buckets.clone(), usage }.into());
    }
    Ok(())
}

/// Half of a side's buckets hold one distance each, and the others grow until `reach`. It is in
/// FP32, as in transformers, since the rounding decides where a bucket ends.
fn log_bucket(distance: i64, count: usize, reach: usize) -> i64 {
    let exact = count as i64 / 2;
    if distance.abs() <= exact {
        return distance;
    }
    let farthest = ((reach - 1) as f64 / exact as f64) as f32;
    let share = (distance.abs() as f32 / exact as f32).ln() / farthest.ln();
    let bucket = (share * (exact - 1) as f32).ceil() + exact as f32;
    (bucket * distance.signum() as f32) as i64
}
