//! Labels with their scores, in the shapes that servers give them.

use serde_json::Value;

/// Best first.
pub struct Labels<'a>(Vec<(&'a str, f64)>);

impl<'a> Labels<'a> {
    pub fn of(value: &'a Value) -> Option<Self> {
        let pair = |label: &'a Value, score: &Value| Some((label.as_str()?, score.as_f64()?));
        // With more than these two, the rest would go unread.
        let plain = |item: &'a Value| {
            item.as_object().filter(|fields| fields.len() == 2)?;
            pair(&item["label"], &item["score"])
        };
        let mut all: Vec<_> = match (value, value["labels"].as_array(), value["scores"].as_array())
        {
            (Value::Object(fields), Some(labels), Some(scores)) => {
                // A zero-shot answer also repeats its text.
                let is_all = fields.len() == 2 + usize::from(fields.contains_key("sequence"));
                (is_all && labels.len() == scores.len()).then_some(())?;
                labels.iter().zip(scores).map(|(label, score)| pair(label, score)).collect()
            }
            (Value::Array(items), ..) => items.iter().map(plain).collect(),
            _ => plain(value).map(|only| vec![only]),
        }?;
        // One label each for several inputs looks the same, but is seldom in order.
        let is_ranking = all.is_sorted_by(|a, b| a.1 >= b.1);
        let count = all.len();
        let mut seen = std::collections::HashSet::new();
        all.retain(|(label, _)| seen.insert(*label));
        (is_ranking && count > 0 && all.len() == count).then_some(Self(all))
    }

    pub fn best(&self) -> (&'a str, f64) {
        self.0[0]
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Each of the other's labels, with its score here and there. One that is not listed here scores
    /// at most as the last that is.
    pub fn beside(&self, other: &Self) -> impl Iterator<Item = (&'a str, Option<f64>, f64)> {
        let scores = std::collections::HashMap::<_, _>::from_iter(self.0.iter().copied());
        other.0.iter().map(move |&(label, theirs)| (label, scores.get(label).copied(), theirs))
    }

    pub fn least(&self) -> f64 {
        self.0[self.0.len() - 1].1
    }
}
