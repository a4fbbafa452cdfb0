//! SPLADE: a text's vector has a weight for each token of the vocabulary, and most are zero.

use berth_core::{error::Result, words::is_among};

use crate::{
    json_file::JsonFile,
    spec::{Head, HeadSpec, ModelSpec, Splade, Stage},
};

/// What `--pooling` calls it.
pub const NAME: &str = "splade";

const KEYS: &str = "activation_function chunk_size embedding_dimension pooling_strategy \
    word_embedding_dimension";

/// Of a SpladePooling's `config.json`.
pub fn read(config: &JsonFile) -> Result<Splade> {
    config.warn_of_others(|key| is_among(key, &[KEYS]));
    let is_other = |key, usual: &str, other: &str| match config.get::<String>(key)? {
        Some(name) if name == other => Ok(true),
        Some(name) if name != usual => Err(config.unimplemented(key)),
        _ => Ok(false),
    };
    Ok(Splade {
        is_sum: is_other("pooling_strategy", "max", "sum")?,
        is_damped_twice: is_other("activation_function", "relu", "log1p_relu")?,
    })
}

/// It pools what the model would fill each position with. `config` is the model's.
pub fn head(spec: &ModelSpec, splade: Splade, config: &JsonFile) -> Result<HeadSpec> {
    let mut stages = spec.stages(Head::Mask).to_vec();
    if stages.is_empty() {
        return Err(config.lack("SPLADE needs a model that fills masks"));
    }
    stages.push(Stage::Splade(splade));
    Ok(HeadSpec::new(Head::Pooled, stages))
}
