//! The likeliest tokens in place of each mask.

use berth_checkpoint::spec::Head;
use berth_core::{bad_input, bail, error::Result, task::Item};
use serde_json::{Value, json};

use super::{
    prepared::{Prepared, one_or_list},
    reader::{Reader, TruncationPolicy},
};
use crate::scores;

/// Each takes a score for the whole vocabulary.
const MAX_MASKS: usize = 32;
/// Each proposal spells out the whole text.
const MAX_PROPOSED_TOKENS: usize = 1 << 19;

pub fn prepare(
    reader: &Reader<'_>,
    text: String,
    top_k: usize,
    targets: &[String],
) -> Result<Prepared> {
    let tokenizer = reader.config.tokenizer.clone();
    let (mask, mask_id) = tokenizer
        .special("mask_token")
        .ok_or_else(|| bad_input!("the model's tokenizer has no mask token"))?;
    let mut sequence = reader.sequence(Item::Text(text), Head::Mask, TruncationPolicy::STRICT)?;
    sequence.read.retain(|&token| sequence.ids[token] == mask_id);
    let ids = sequence.ids.clone();
    let masks = sequence.read.clone();
    if !(1..=MAX_MASKS).contains(&masks.len()) {
        bail!("the text has {mask} {} times, and needs it 1 to {MAX_MASKS} times", masks.len());
    }
    if masks.len() * top_k * ids.len() > MAX_PROPOSED_TOKENS {
        bail!(
            "the masks, times top_k, times the text's tokens come to more than {MAX_PROPOSED_TOKENS}"
        );
    }
    // A word that the vocabulary lacks stands for its first token.
    let mut wanted = Vec::new();
    for target in targets {
        let first = reader.encode(target, false)?.get_ids().first().copied();
        let id = tokenizer.id_of(target).or(first);
        wanted.push(id.ok_or_else(|| bad_input!("a target has no tokens"))? as usize);
    }
    wanted.sort();
    wanted.dedup();

    Ok(Prepared::of_one(sequence, move |logits| {
        let padding = tokenizer.special("pad_token").map(|(_, id)| id);
        let proposals = |(&place, logits): (&usize, &[f32])| {
            let scores = scores::softmax(logits);
            let of_wanted: Vec<f32> =
                wanted.iter().map(|&id| scores.get(id).copied().unwrap_or(0.0)).collect();
            let candidates = if wanted.is_empty() { &scores } else { &of_wanted };
            let proposal = |index: usize| {
                let token = wanted.get(index).copied().unwrap_or(index) as u32;
                let mut filled = ids.clone();
                filled[place] = token;
                filled.retain(|&id| Some(id) != padding);
                json!({
                    "score": candidates[index],
                    "token": token,
                    "token_str": tokenizer.decode(&[token], true),
                    "sequence": tokenizer.decode(&filled, masks.len() > 1),
                })
            };
            scores::best(candidates, top_k).into_iter().map(proposal).collect::<Value>()
        };
        Ok(one_or_list(masks.iter().zip(logits.rows()).map(proposals).collect()))
    }))
}
