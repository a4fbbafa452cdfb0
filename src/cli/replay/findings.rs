//! What a comparison has found, for people and for programs.

use std::collections::BTreeSet;

use berth_codec::replay::{Comparison, Difference, Mismatch};
use berth_core::error::{listed, shortened};
use berth_serve::registry::Model;
use serde_json::{Value, json};

use super::{
    latency::{Latencies, rounded},
    trial::{Case, Verdict},
};
use crate::cli::terminal::on_one_line;

const MAX_WORST: usize = 100;
/// How much of a text is shown before and after its first difference.
const BEFORE: usize = 20;
const AFTER: usize = 60;

pub struct Finding {
    pub id: String,
    pub kind: String,
    pub place: String,
    /// For texts, counted from 0.
    pub token: Option<usize>,
    pub ours: String,
    pub theirs: String,
}

#[derive(Default)]
pub struct Findings {
    pub requests: usize,
    pub compared: usize,
    pub differing: usize,
    pub shape_only: usize,
    pub both_refused: Vec<String>,
    /// Of each request that has numbers, or embeddings.
    pub errors: Vec<f64>,
    pub cosines: Vec<f64>,
    pub left_out: BTreeSet<String>,
    pub worst: Vec<Finding>,
    pub latencies: [Latencies; 2],
}

impl Findings {
    pub fn new(cases: &[Case], model: &Model) -> Self {
        let latencies =
            [0, 1].map(|side| cases.iter().filter_map(|case| case.times[side]).collect());
        let mut found = Self { requests: cases.len(), latencies, ..Self::default() };
        let mut differences = Vec::new();
        for case in cases {
            match &case.verdict {
                Verdict::NothingToCompare => {}
                Verdict::BothRefused(said) => {
                    found.both_refused.push(format!("{}: {said}", case.id))
                }
                Verdict::Compared {
                    comparison: Comparison { worst, largest_error, least_cosine, left_out },
                    is_shape_only,
                } => {
                    found.compared += 1;
                    found.shape_only += usize::from(*is_shape_only);
                    found.errors.extend(largest_error);
                    found.cosines.extend(least_cosine);
                    found.left_out.extend(left_out.iter().cloned());
                    differences.extend(worst.as_ref().map(|worst| (&case.id, worst)));
                }
            }
        }
        found.errors.sort_by(f64::total_cmp);
        found.cosines.sort_by(f64::total_cmp);
        found.differing = differences.len();
        differences.sort_by(|(_, a), (_, b)| b.kind.cmp(&a.kind).then(b.size.total_cmp(&a.size)));
        let worst = differences.into_iter().take(MAX_WORST);
        found.worst = worst.map(|(id, difference)| Finding::new(id, difference, model)).collect();
        found
    }

    pub fn headline(&self) -> String {
        let Self { compared, differing, .. } = self;
        format!("{compared} compared: {} agree, and {differing} differ", compared - differing)
    }

    /// What else the reader must know to judge it.
    pub fn notes(&self) -> Vec<String> {
        let lacking = self.requests - self.compared - self.both_refused.len();
        let refused = |first| {
            format!("{} were refused by both sides, such as {first}", self.both_refused.len())
        };
        let notes = [
            (self.shape_only > 0).then(|| {
                format!("{} were sampled, and so checked only for their shape", self.shape_only)
            }),
            (lacking > 0).then(|| format!("{lacking} have no recorded reply")),
            self.both_refused.first().map(refused),
            (!self.left_out.is_empty()).then(|| {
                format!("these keys differ, and were left out: {}", listed(&self.left_out))
            }),
            self.errors.last().map(|&error| {
                format!(
                    "the largest difference of two numbers is {} (relative, above 1)",
                    rounded(error)
                )
            }),
            self.cosines
                .first()
                .map(|cosine| format!("the least cosine of two embeddings is {cosine:.6}")),
        ];
        notes.into_iter().flatten().collect()
    }

    pub fn to_json(&self) -> Value {
        let case = |Finding { id, kind, place, token, ours, theirs }: &Finding| json!({"id": id, "kind": kind, "place": place, "token": token, "ours": ours, "theirs": theirs});
        json!({
            "requests": self.requests,
            "compared": self.compared,
            "agree": self.compared - self.differing,
            "differ": self.differing,
            "shape_only": self.shape_only,
            "both_refused": self.both_refused.len(),
            "left_out": self.left_out,
            "largest_difference": self.errors.last(),
            "least_cosine": self.cosines.first(),
            "latency_ms": {"ours": self.latencies[0].to_json(), "theirs": self.latencies[1].to_json()},
            "worst": Value::from_iter(self.worst.iter().map(case)),
        })
    }
}

impl Finding {
    fn new(id: &str, difference: &Difference, model: &Model) -> Self {
        let Difference { kind, place, ours, theirs, .. } = difference;
        let mut sides = [ours.clone(), theirs.clone()];
        let mut token = None;
        if *kind == Mismatch::Text {
            let text = model.services.info.text.as_ref();
            let ids = |side: &str| text?.tokenization.encode(side, false).ok();
            token = ids(ours).zip(ids(theirs)).map(|(a, b)| shared(a, b));
            let start = shared(ours.chars(), theirs.chars()).saturating_sub(BEFORE);
            sides = sides.map(|side| {
                let rest = String::from_iter(side.chars().skip(start));
                format!(
                    "{}{:?}",
                    if start > 0 { "…" } else { "" },
                    shortened(&rest, BEFORE + AFTER)
                )
            });
        }
        let [ours, theirs] = sides;
        let kind = format!("{kind:?}").to_lowercase();
        Self { id: id.into(), kind, place: place.clone(), token, ours, theirs }
    }

    /// Such as `text at choices[0].text, from token 3`.
    pub fn what(&self) -> String {
        let place =
            if self.place.is_empty() { String::new() } else { format!(" at {}", self.place) };
        let token = self.token.map(|token| format!(", from token {token}")).unwrap_or_default();
        format!("{}{place}{token}", self.kind)
    }

    /// On one line, whatever the texts hold.
    pub fn line(&self) -> String {
        let line = format!("{}: {}: {}, and not {}", self.id, self.what(), self.ours, self.theirs);
        on_one_line(&line)
    }
}

/// How many items two lists start with.
fn shared<T: PartialEq>(
    first: impl IntoIterator<Item = T>,
    second: impl IntoIterator<Item = T>,
) -> usize {
    first.into_iter().zip(second).take_while(|(a, b)| a == b).count()
}
