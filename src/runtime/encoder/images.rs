//! The tasks of an encoder of images, beside those that it shares with texts.

use berth_checkpoint::{encoder::Similarity, spec::Head};
use berth_core::{
    bail,
    error::Result,
    task::{Content, Item},
};
use berth_engine::Matrix;
use serde_json::json;

use super::{
    prepared::{Prepared, numbers},
    reader::{Reader, TruncationPolicy},
};
use crate::scores;

/// A PNG file of one grey pixel.
pub const EXAMPLE: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg==";

/// As the pipeline has it with `pool`. CLIP has no other features.
pub fn pooled(reader: &Reader<'_>, item: Item) -> Result<Prepared> {
    let head = if reader.config.spec.contrast.is_some() { Head::Image } else { Head::Pooled };
    if let Some(part) = reader.config.missing_weights(head) {
        bail!("pool needs {part}, which this checkpoint lacks");
    }
    Ok(Prepared::of_one(reader.sequence(item, head, TruncationPolicy::STRICT)?, |vector| {
        let shape = vec![1, 1, vector.width];
        numbers(shape, &vector.values)
    }))
}

/// Scores each label's sentence by how close its vector is to the image's.
pub fn zero_shot(
    reader: &Reader<'_>,
    image: Item,
    labels: Vec<String>,
    template: &str,
    Similarity { scale, bias }: Similarity,
) -> Result<Prepared> {
    let policy = TruncationPolicy { truncates: bias.is_some(), ..TruncationPolicy::STRICT };
    let mut sequences = vec![reader.sequence(image, Head::Image, policy)?];
    for label in &labels {
        sequences.push(reader.sequence(
            Item::Text(template.replacen("{}", label, 1)),
            Head::Pooled,
            policy,
        )?);
    }
    let finish = move |outputs: Vec<Matrix>| {
        let dot = |a: &Matrix, b: &Matrix| {
            a.values.iter().zip(&b.values).map(|(a, b)| a * b).sum::<f32>()
        };
        let image = &outputs[0];
        let cosine = |text| dot(image, text) / (dot(image, image) * dot(text, text)).sqrt();
        let logits = outputs[1..].iter().map(|text| scale * cosine(text));
        let scores = match bias {
            Some(bias) => logits.map(|logit| scores::sigmoid(logit + bias)).collect(),
            None => scores::softmax(&Vec::from_iter(logits)),
        };
        let ranked = scores::best(&scores, usize::MAX).into_iter();
        Ok(Content::Json(
            ranked.map(|index| json!({"score": scores[index], "label": labels[index]})).collect(),
        ))
    };
    Ok(Prepared { sequences, finish: Box::new(finish) })
}
