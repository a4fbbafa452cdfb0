//! transformers' parameters for beam search, and for the rules on which token may follow which.

use berth_core::{
    bail,
    error::Result,
    generation::{EarlyStopping, MAX_BEAMS, Options, RuleChanges},
    generation_keys::is_empty,
};
use serde_json::Value;

use crate::Fields;

const MAX_BAD_TOKENS: usize = 4096;
const MAX_NGRAM: usize = 64;

pub fn read(fields: &mut Fields, options: &mut Options) -> Result<()> {
    let asked = &mut options.asked;
    asked.beams = fields.count(&["num_beams"], 1, MAX_BEAMS)?;
    let penalty = fields.number("length_penalty", -10.0..=10.0);
    let stopping = fields.take("early_stopping")?.map(EarlyStopping::read).transpose();
    // Clients send any value for these two when they ask for no search.
    if asked.beams > Some(1) {
        penalty.clone().and(stopping.clone())?;
    }
    asked.length_penalty = penalty.unwrap_or_default().map(|power| power as f32);
    asked.early_stopping = stopping.unwrap_or_default();

    options.rules = RuleChanges {
        ngram_size: unless_off(fields, "no_repeat_ngram_size", |fields, name| {
            fields.count(&[name], 1, MAX_NGRAM)
        })?,
        min_total: unless_off(fields, "min_length", |fields, name| {
            fields.count(&[name], 1, u32::MAX as usize)
        })?,
        bad_words: unless_off(fields, "bad_words_ids", Fields::take)?,
        forced_second: fields.take("forced_bos_token_id")?,
    };
    if options.rules.bad_words.iter().flatten().map(|run| run.len().max(1)).sum::<usize>()
        > MAX_BAD_TOKENS
    {
        bail!("bad_words_ids has at most {MAX_BAD_TOKENS} tokens");
    }
    Ok(())
}

/// Zero, false and anything empty switch a rule off.
pub fn unless_off<T: Default>(
    fields: &mut Fields,
    name: &str,
    read: impl Fn(&mut Fields, &str) -> Result<Option<T>>,
) -> Result<Option<T>> {
    if fields.peek(name).is_some_and(is_empty) {
        return fields.take::<Value>(name).map(|_| Some(T::default()));
    }
    read(fields, name)
}
