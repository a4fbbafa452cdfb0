//! How a reply differs from the one that is expected. Each part is compared by its kind.

use std::collections::BTreeSet;

use base64::prelude::*;
use berth_core::{error::shortened, words::is_among};
use serde_json::{Map, Value};

use super::labels::Labels;

/// They differ between two runs. Deeper in a reply, such a key may hold the prediction.
const OF_A_RUN: &str = "id request_id time timestamp latency duration_ms";
/// A reply with one of these is in a server's own schema.
const ENVELOPES: &str = "choices outputs text_output generated_text object stop_reason results";
/// What such a schema says of the server.
const OF_A_SERVER: &str = "id call_id created created_at completed_at model model_name \
    model_version system_fingerprint usage timings seed";
const VECTORS: &str = "embedding embeddings vector vectors";
/// A shorter list is no embedding.
const LEAST_VECTOR: usize = 8;
const SHOWN: usize = 200;

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// Absolute up to 1, and relative above it.
    pub tolerance: f64,
    pub min_cosine: f64,
    /// Every list of numbers is an embedding.
    pub has_vectors: bool,
    pub is_shape_only: bool,
    /// More keys to leave out.
    pub ignored: &'a [String],
}

/// The later kinds are the worse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    Number,
    Embedding,
    Text,
    Label,
    Shape,
    Status,
}

#[derive(Clone)]
pub struct Difference {
    pub kind: Mismatch,
    /// Within its kind, more is worse.
    pub size: f64,
    /// Such as `choices[0].text`.
    pub place: String,
    /// Whole for a text, and otherwise as it is shown.
    pub ours: String,
    pub theirs: String,
}

#[derive(Default)]
pub struct Comparison {
    pub worst: Option<Difference>,
    pub largest_error: Option<f64>,
    pub least_cosine: Option<f64>,
    /// The keys that were left out, and whose values differ.
    pub left_out: BTreeSet<String>,
}

impl Difference {
    fn badness(&self) -> (Mismatch, f64) {
        (self.kind, self.size)
    }
}

/// Ours may have keys that theirs lacks, since no caller of theirs reads those.
pub fn compare(ours: &Value, theirs: &Value, rules: Rules<'_>) -> Comparison {
    let mut walk = Walk { rules, steps: Vec::new(), found: Comparison::default() };
    walk.value(ours, theirs);
    walk.found
}

enum Step {
    Key(String),
    Index(usize),
}

struct Walk<'a> {
    rules: Rules<'a>,
    steps: Vec<Step>,
    found: Comparison,
}

fn shown(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("a list of {}", items.len()),
        Value::Null => "nothing".into(),
        other => shortened(&other.to_string(), SHOWN),
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

impl Walk<'_> {
    fn note(&mut self, kind: Mismatch, size: f64, sides: impl FnOnce() -> [String; 2]) {
        if self.found.worst.as_ref().is_some_and(|worst| worst.badness() >= (kind, size)) {
            return;
        }
        let place = String::from_iter(self.steps.iter().map(|step| match step {
            Step::Key(key) => format!(".{key}"),
            Step::Index(index) => format!("[{index}]"),
        }));
        let place = shortened(place.trim_start_matches('.'), SHOWN);
        let [ours, theirs] = sides();
        self.found.worst = Some(Difference { kind, size, place, ours, theirs });
    }

    fn within(&mut self, step: Step, work: impl FnOnce(&mut Self)) {
        self.steps.push(step);
        work(self);
        self.steps.pop();
    }

    fn key(&self) -> &str {
        let mut steps = self.steps.iter().rev();
        steps
            .find_map(|step| if let Step::Key(key) = step { Some(&**key) } else { None })
            .unwrap_or("")
    }

    fn value(&mut self, ours: &Value, theirs: &Value) {
        if !self.rules.is_shape_only {
            if let Some((ours, theirs)) =
                self.vector(theirs).and_then(|theirs| Some((self.vector(ours)?, theirs)))
            {
                return self.vectors(&ours, &theirs);
            }
            if let Some((ours, theirs)) = Labels::of(ours).zip(Labels::of(theirs)) {
                return self.labels(&ours, &theirs);
            }
        }
        match (ours, theirs) {
            (Value::Object(own), Value::Object(others)) => self.objects(own, others),
            (Value::Array(own), Value::Array(others)) => {
                // A sampled answer has as many choices, and any number of tokens.
                if own.len() != others.len() && !(self.rules.is_shape_only && self.steps.len() > 1)
                {
                    self.note(Mismatch::Shape, 0.0, || [ours, theirs].map(shown));
                }
                for (index, (ours, theirs)) in own.iter().zip(others).enumerate() {
                    self.within(Step::Index(index), |walk| walk.value(ours, theirs));
                }
            }
            _ if self.rules.is_shape_only
                && (ours.is_null() || theirs.is_null())
                && self.steps.len() > 3 => {}
            _ if std::mem::discriminant(ours) != std::mem::discriminant(theirs) => {
                self.note(Mismatch::Shape, 0.0, || [ours, theirs].map(shown));
            }
            _ if self.rules.is_shape_only => {}
            (Value::String(ours), Value::String(theirs)) => self.texts(ours, theirs),
            (Value::Number(own), Value::Number(other)) if own.is_f64() || other.is_f64() => {
                self.numbers(own.as_f64().unwrap_or_default(), other.as_f64().unwrap_or_default());
            }
            // Whole numbers are classes, tokens and places.
            _ if ours != theirs => {
                self.note(Mismatch::Number, f64::INFINITY, || [ours, theirs].map(shown))
            }
            _ => {}
        }
    }

    fn objects(&mut self, ours: &Map<String, Value>, theirs: &Map<String, Value>) {
        let is_top = self.steps.is_empty();
        let is_envelope = theirs.keys().any(|key| is_among(key, &[ENVELOPES]));
        // Its details, and the calls of tools, have ids and seeds too.
        let is_within = is_among(self.key(), &["details tool_calls output content"]);
        for (key, theirs) in theirs {
            let ours = ours.get(key).unwrap_or(&Value::Null);
            let is_left_out = self.rules.ignored.contains(key)
                || is_top && is_among(key, &[OF_A_RUN]) && !theirs.is_array()
                || is_top && is_envelope && is_among(key, &[OF_A_SERVER])
                || is_within
                    && (key == "seed" || is_among(key, &["id call_id"]) && theirs.is_string());
            if is_left_out {
                self.found.left_out.extend((ours != theirs).then(|| key.clone()));
            } else if !(is_empty(ours) && is_empty(theirs)) {
                self.within(Step::Key(key.clone()), |walk| walk.value(ours, theirs));
            }
        }
    }

    fn numbers(&mut self, ours: f64, theirs: f64) {
        let error = (ours - theirs).abs() / theirs.abs().max(1.0);
        self.found.largest_error = Some(error.max(self.found.largest_error.unwrap_or(0.0)));
        if error > self.rules.tolerance {
            self.note(Mismatch::Number, error, || {
                [ours, theirs].map(|number| (number as f32).to_string())
            });
        }
    }

    fn texts(&mut self, ours: &str, theirs: &str) {
        if ours == theirs {
            return;
        }
        // v2's BYTES, a CSV cell and a tool's arguments may hold JSON.
        let inner = |text: &str| {
            serde_json::from_str::<Value>(text)
                .ok()
                .filter(|value| value.is_object() || value.is_array())
        };
        if let Some((ours, theirs)) = inner(ours).zip(inner(theirs)) {
            return self.value(&ours, &theirs);
        }
        let shared = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
        self.note(Mismatch::Text, 1.0 / (1 + shared) as f64, || [ours, theirs].map(String::from));
    }

    fn vector(&self, value: &Value) -> Option<Vec<f64>> {
        let is_named = is_among(self.key(), &[VECTORS]);
        let numbers: Vec<f64> = match value {
            Value::Array(items) if is_named || self.rules.has_vectors => {
                items.iter().any(Value::is_f64).then_some(())?;
                items.iter().map(Value::as_f64).collect::<Option<_>>()?
            }
            Value::String(encoded) if is_named => {
                let bytes = BASE64_STANDARD.decode(encoded).ok()?;
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&number| f32::from_le_bytes(number).into())
                    .collect()
            }
            _ => return None,
        };
        (numbers.len() >= LEAST_VECTOR).then_some(numbers)
    }

    fn vectors(&mut self, ours: &[f64], theirs: &[f64]) {
        if ours.len() != theirs.len() {
            return self.note(Mismatch::Shape, 0.0, || {
                [ours, theirs].map(|all| format!("a list of {}", all.len()))
            });
        }
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let lengths = [ours, theirs].map(|vector| dot(vector, vector).sqrt());
        let cosine =
            if ours == theirs { 1.0 } else { dot(ours, theirs) / (lengths[0] * lengths[1]) };
        let cosine = if cosine.is_finite() { cosine.min(1.0) } else { 0.0 };
        self.found.least_cosine = Some(cosine.min(self.found.least_cosine.unwrap_or(1.0)));
        // A change of length may move it as far as a turn may.
        let stretch = (lengths[0] - lengths[1]).abs() / lengths[0].max(lengths[1]);
        if cosine < self.rules.min_cosine {
            let least = self.rules.min_cosine;
            self.note(Mismatch::Embedding, 1.0 - cosine, || {
                [format!("a cosine of {cosine:.6}"), format!("at least {least}")]
            });
        } else if stretch > (2.0 * (1.0 - self.rules.min_cosine)).sqrt() {
            self.note(Mismatch::Embedding, stretch, || {
                lengths.map(|length| format!("a length of {length:.4}"))
            });
        }
    }

    fn labels(&mut self, ours: &Labels<'_>, theirs: &Labels<'_>) {
        if ours.count() != theirs.count() {
            return self.note(Mismatch::Shape, 0.0, || {
                [ours, theirs].map(|all| format!("{} labels", all.count()))
            });
        }
        let tolerance = self.rules.tolerance;
        for (rank, (label, own, other)) in ours.beside(theirs).enumerate() {
            // Labels whose scores tie may come in either order, and either may be cut off.
            let lost = match own {
                Some(own) if rank == 0 => ours.best().1 - own,
                None if rank == 0 => f64::INFINITY,
                None => other - ours.least(),
                Some(_) => 0.0,
            };
            if lost > tolerance {
                let scored =
                    |(label, score)| format!("{:?} at {score:.4}", shortened(label, SHOWN));
                let own = || if rank == 0 { scored(ours.best()) } else { "no such label".into() };
                self.note(Mismatch::Label, other, || [own(), scored((label, other))]);
            }
            self.within(Step::Key(label.into()), |walk| {
                walk.numbers(own.unwrap_or(ours.least()), other)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn worst(ours: Value, theirs: Value, is_shape_only: bool) -> Option<(Mismatch, String)> {
        let rules = Rules {
            tolerance: 1e-3,
            min_cosine: 0.999,
            has_vectors: false,
            is_shape_only,
            ignored: &[],
        };
        compare(&ours, &theirs, rules).worst.map(|worst| (worst.kind, worst.place))
    }

    #[test]
    fn each_kind_has_its_own_rule() {
        let labels = |all: &[(&str, f64)]| {
            Value::from_iter(
                all.iter().map(|(label, score)| json!({"label": label, "score": score})),
            )
        };
        let vector = |first: f64, rest: f64| json!({"embedding": [first, rest, rest, rest, rest, rest, rest, rest]});
        for (ours, theirs, wanted) in [
            (json!([0.5005, 2000.9]), json!([0.5, 2000]), None),
            (json!([[0.0], [0.502]]), json!([[0.0], [0.5]]), Some((Mismatch::Number, "[1][0]"))),
            (json!([2001]), json!([2000]), Some((Mismatch::Number, "[0]"))),
            (json!([{"id": "a"}]), json!([{"id": "b"}]), Some((Mismatch::Text, "[0].id"))),
            (json!({"model": "a"}), json!({"model": "b"}), Some((Mismatch::Text, "model"))),
            (json!({"model": "a", "choices": []}), json!({"model": "b", "choices": []}), None),
            (json!({"id": 1, "a": 1, "more": 2}), json!({"id": 2, "a": 1, "b": null}), None),
            (json!({"a": 1}), json!({"a": 1, "b": 2}), Some((Mismatch::Shape, "b"))),
            (
                json!({"timestamp": [0.0, 2.0]}),
                json!({"timestamp": [0.0, 1.0]}),
                Some((Mismatch::Number, "timestamp[1]")),
            ),
            (json!([1.0]), json!([1.0, 2.0]), Some((Mismatch::Shape, ""))),
            (json!([null]), json!([1.0]), Some((Mismatch::Shape, "[0]"))),
            (json!(["{\"a\": 0.50001}"]), json!(["{\"a\":0.5}"]), None),
            (
                json!({"text": "a b", "n": 0.1}),
                json!({"text": "a c", "n": 0.9}),
                Some((Mismatch::Text, "text")),
            ),
            (labels(&[("a", 0.5), ("b", 0.4999)]), labels(&[("b", 0.5), ("a", 0.4999)]), None),
            (labels(&[("a", 0.7), ("b", 0.1)]), labels(&[("a", 0.7), ("c", 0.1)]), None),
            (
                labels(&[("a", 0.7), ("b", 0.3)]),
                labels(&[("b", 0.7), ("a", 0.3)]),
                Some((Mismatch::Label, "")),
            ),
            (labels(&[("a", 0.7)]), labels(&[("b", 0.7)]), Some((Mismatch::Label, ""))),
            (labels(&[("a", 0.8)]), labels(&[("a", 0.7)]), Some((Mismatch::Number, "a"))),
            (
                json!({"labels": ["a"], "scores": [0.9], "boxes": [1]}),
                json!({"labels": ["a"], "scores": [0.9], "boxes": [2]}),
                Some((Mismatch::Number, "boxes[0]")),
            ),
            (vector(1.02, 1.0), vector(1.0, 1.0), None),
            (vector(-1.0, 1.0), vector(1.0, 1.0), Some((Mismatch::Embedding, "embedding"))),
            (vector(2.0, 2.0), vector(1.0, 1.0), Some((Mismatch::Embedding, "embedding"))),
            (vector(0.0, 0.0), vector(1.0, 1.0), Some((Mismatch::Embedding, "embedding"))),
        ] {
            let found = worst(ours.clone(), theirs, false);
            assert_eq!(
                found.as_ref().map(|(kind, place)| (*kind, place.as_str())),
                wanted,
                "{ours}"
            );
        }
    }

    #[test]
    fn a_sampled_answer_needs_only_its_shape() {
        let choice = |text, tokens: &[u32]| json!({"text": text, "tokens": tokens});
        let one = json!({"choices": [choice("a", &[1])]});
        assert_eq!(worst(json!({"choices": [choice("b c", &[2, 3])]}), one.clone(), true), None);
        assert!(worst(json!({"choices": []}), one.clone(), true).is_some());
        assert!(worst(json!({"choices": [{"tokens": [1]}]}), one, true).is_some());
    }
}
