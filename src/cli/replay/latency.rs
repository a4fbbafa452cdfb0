//! The times that some requests took.

use std::time::Duration;

use serde_json::{Value, json};

/// In milliseconds, in rising order.
#[derive(Clone, Default)]
pub struct Latencies(Vec<f64>);

impl FromIterator<Duration> for Latencies {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut all = Vec::from_iter(times.into_iter().map(|time| 1e3 * time.as_secs_f64()));
        all.sort_by(f64::total_cmp);
        Self(all)
    }
}

impl Latencies {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The least time within which so many of a hundred were answered.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        self.0.get((self.0.len() * percent).div_ceil(100).max(1) - 1).copied()
    }

    pub fn to_json(&self) -> Value {
        match self.count() {
            0 => Value::Null,
            _ => {
                json!({"p50": self.percentile(50), "p90": self.percentile(90), "p99": self.percentile(99)})
            }
        }
    }

    /// The p50, p90 and p99, as text.
    pub fn cells(&self) -> [String; 3] {
        [50, 90, 99].map(|percent| self.percentile(percent).map_or("-".into(), rounded))
    }
}

/// To three digits, or to a whole number.
pub fn rounded(value: f64) -> String {
    let places = match value.abs() {
        99.95.. | 0.0 => 0,
        9.995.. => 1,
        0.9995.. => 2,
        0.001.. => 3,
        _ => return format!("{value:.1e}"),
    };
    format!("{value:.places$}")
}
