//! From logits to labelled scores.

pub use berth_core::scores::{sigmoid, softmax};
use berth_core::{
    sampling::likeliest,
    task::{Scoring, Top},
};
use serde_json::{Value, json};

/// The indices of up to `count` scores, best first.
pub fn best(scores: &[f32], count: usize) -> Vec<usize> {
    likeliest(scores, count).into_iter().map(|(index, _)| index as usize).collect()
}

/// With no `names`, a label is its index.
pub fn classify(logits: &[f32], names: &[String], scoring: Scoring, top: Top) -> Value {
    let scores = match scoring {
        Scoring::Softmax => softmax(logits),
        Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        Scoring::Raw => logits.to_vec(),
    };
    let entry = |index: usize| {
        let label = names.get(index).cloned().unwrap_or_else(|| index.to_string());
        json!({"label": label, "score": scores[index]})
    };
    match top {
        Top::One => best(&scores, 1).pop().map_or(Value::Null, entry),
        Top::Best(count) => best(&scores, count).into_iter().map(entry).collect(),
        Top::All => (0..scores.len()).map(entry).collect(),
    }
}
