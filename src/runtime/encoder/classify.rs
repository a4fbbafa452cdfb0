//! The tasks that read one set of labels off a text: classification, ranking and zero-shot.

use berth_checkpoint::{Activation, spec::Head};
use berth_core::{
    bail,
    error::Result,
    task::{Content, Item, Scoring, Top, Truncation},
};
use berth_engine::Matrix;
use serde_json::json;

use super::{
    prepared::{Prepared, numbers},
    reader::{Reader, TruncationPolicy},
};
use crate::scores;

pub fn labels(
    reader: &Reader<'_>,
    item: Item,
    top: Top,
    scoring: Option<Scoring>,
) -> Result<Prepared> {
    let labels = reader.config.labels.clone();
    let scoring = scoring.unwrap_or(labels.scoring);
    let sequence = reader.sequence(item, Head::Sequence, TruncationPolicy::STRICT)?;
    Ok(Prepared::of_one(sequence, move |logits| {
        Ok(Content::Json(scores::classify(&logits.values, &labels.names, scoring, top)))
    }))
}

/// With a row for each token, the special ones included.
pub fn token_logits(reader: &Reader<'_>, item: Item) -> Result<Prepared> {
    Ok(Prepared::of_one(reader.sequence(item, Head::Token, TruncationPolicy::STRICT)?, |logits| {
        let shape = vec![1, logits.rows().len(), logits.width];
        numbers(shape, &logits.values)
    }))
}

/// As sentence-transformers' CrossEncoder scores a pair.
pub fn relevance(reader: &Reader<'_>, pair: Item, is_raw: Option<bool>) -> Result<Prepared> {
    let sentence = &reader.config.sentence;
    let count = reader.config.labels.names.len();
    if count != 1 {
        bail!("ranking needs a model with one output, and this one has {count} labels");
    }
    let is_raw = is_raw.unwrap_or(sentence.ranks_with == Activation::Identity);
    let policy = TruncationPolicy { truncates: sentence.truncates, ..TruncationPolicy::STRICT };
    let prompt = sentence.default_prompt.as_deref().unwrap_or_default();
    let pair = match pair {
        Item::Pair(query, document) => match reader.chat_ids(prompt, &[&query, &document])? {
            Some(ids) => Item::Tokens(ids),
            None if prompt.is_empty() => Item::Pair(query, document),
            None => Item::Pair([prompt, &query].concat().into(), document),
        },
        other => other,
    };
    let sequence = reader.sequence(pair, Head::Sequence, policy)?;
    Ok(Prepared::of_one(sequence, move |logits| {
        let score = if is_raw { logits.values[0] } else { scores::sigmoid(logits.values[0]) };
        numbers(vec![1], &[score])
    }))
}

/// Asks an entailment model whether the text implies each label's hypothesis.
pub fn zero_shot(
    reader: &Reader<'_>,
    text: String,
    labels: Vec<String>,
    template: &str,
    is_multi_label: bool,
) -> Result<Prepared> {
    let last = reader.config.labels.names.len().saturating_sub(1);
    let entails = reader.config.labels.entailment().unwrap_or(last);
    let contradicts = if entails == 0 { last } else { 0 };

    let premise = reader.encode(&text, false)?;
    let sequence = |label: &String| {
        let hypothesis = reader.encode(&template.replacen("{}", label, 1), false)?;
        let policy = TruncationPolicy { shortens: Truncation::First, ..TruncationPolicy::STRICT };
        reader.fitted(&[premise.get_ids(), hypothesis.get_ids()], Head::Sequence, policy)
    };
    let sequences = labels.iter().map(sequence).collect::<Result<_>>()?;
    let finish = move |outputs: Vec<Matrix>| {
        let logits = outputs.iter().map(|output| &output.values);
        let scores: Vec<f32> = if is_multi_label || labels.len() == 1 {
            logits.map(|row| scores::softmax(&[row[contradicts], row[entails]])[1]).collect()
        } else {
            scores::softmax(&logits.map(|row| row[entails]).collect::<Vec<_>>())
        };
        let ranked = scores::best(&scores, usize::MAX).into_iter();
        let (labels, scores): (Vec<_>, Vec<_>) =
            ranked.map(|index| (&labels[index], scores[index])).unzip();
        Ok(Content::Json(json!({"sequence": text, "labels": labels, "scores": scores})))
    };
    Ok(Prepared { sequences, finish: Box::new(finish) })
}
