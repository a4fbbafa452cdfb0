//! Whisper: BART with its norms first, whose encoder reads a spectrum through two convolutions.

use berth_core::error::Result;
use serde_json::json;

use super::{bart::Half, family::Family, seq2seq, sizes::Sizes};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::Modules,
    spec::{Convolution, Front, ModelSpec, Stack},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "whisper",
    class: "WhisperForConditionalGeneration",
    tokenizer: Style::Usually(Class::Gpt2),
    describe,
};

const TAPS: usize = 3;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(
        json!({"max_source_positions": 1500, "max_target_positions": 448, "decoder_start_token_id": 50257}),
    );
    let mut halves = Half::both(config, ["max_source_positions", "max_target_positions"])?;
    let Sizes { vocabulary, hidden, .. } = halves[0].model.sizes;
    let mut modules = Modules::new(&["model."], "decoder.embed_tokens", vocabulary, hidden);
    let stacks = halves.each_mut().map(|half| {
        half.model.biases = [true, false, true];
        let path = format!("{}.layer_norm", half.name);
        let final_norm = Some(half.model.norm(&mut modules.under(""), &path));
        Stack { final_norm, ..half.stack(&mut modules, 0) }
    });
    let bands = config.size_or("num_mel_bins", 80)?;
    let convolutions = [("conv1", bands, 1), ("conv2", hidden, 2)].map(|(name, inputs, stride)| {
        let module = modules.under("encoder.").windowed(name, TAPS * inputs, hidden, true);
        Convolution { module, taps: TAPS, stride, activation: Activation::Gelu }
    });
    modules.add_lm_head("proj_out", config.or("tie_word_embeddings", true)?);
    let lengths = halves.map(|half| half.model.sizes.positions);
    seq2seq::spec(config, modules, Front::Convolutions(convolutions.into()), stacks, lengths)
}
