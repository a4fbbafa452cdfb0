//! For dialects that make their own answer of every label's score.

use berth_core::{
    error::Result,
    task::{Answer, Content},
};
use serde_json::json;

use crate::Fields;

/// They then come in the model's order.
pub fn ask_for_all(parameters: &mut Fields, as_logits: bool) -> Result<()> {
    parameters.add(json!({"top_k": super::options::IN_ORDER}))?;
    if as_logits { parameters.add(json!({"function_to_apply": "none"})) } else { Ok(()) }
}

pub fn scores_in(answer: &Answer) -> (Vec<&str>, Vec<f32>) {
    let Content::Json(entries) = &answer.content else { return Default::default() };
    let entries = entries.as_array().into_iter().flatten();
    let scored = entries.map(|entry| {
        let score = entry["score"].as_f64().unwrap_or(f64::NAN);
        (entry["label"].as_str().unwrap_or_default(), score as f32)
    });
    scored.unzip()
}

/// The index of the first of the highest.
pub fn best(scores: &[f32]) -> usize {
    (0..scores.len()).min_by(|&a, &b| scores[b].total_cmp(&scores[a])).unwrap_or(0)
}
