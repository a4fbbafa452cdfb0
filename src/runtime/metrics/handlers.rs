//! What a model's own code has measured, through TorchServe's `context.metrics`.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};
use serde::Deserialize;

use super::series::label_value;

/// For one model. A handler may make labels of its callers' text.
const MAX_SERIES: usize = 256;
const MAX_LABELS: usize = 16;
const MAX_TEXT: usize = 128;

type Labels = Vec<(String, String)>;

/// A name, whether it is a counter, the labels, and the value or what is added to it.
#[derive(Deserialize)]
pub struct Reading(String, bool, Labels, f64);

#[derive(Default)]
pub struct HandlerMetrics(Mutex<BTreeMap<(String, bool, Labels), f64>>);

fn name_of(text: &str) -> String {
    let letter = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let name = String::from_iter(text.chars().take(MAX_TEXT).map(letter));
    // berth's own series must stay as they are.
    let is_free = name.starts_with(char::is_alphabetic) && !name.starts_with("berth_");
    if is_free { name } else { format!("handler_{name}") }
}

impl HandlerMetrics {
    pub fn record(&self, readings: Vec<Reading>) {
        let mut series = self.0.lock();
        for Reading(name, is_counter, labels, value) in readings {
            let label = |(name, value): &(String, String)| {
                (name_of(name), label_value(&value[..value.floor_char_boundary(MAX_TEXT)]))
            };
            let labels = BTreeMap::from_iter(labels.iter().take(MAX_LABELS).map(label));
            let key = (name_of(&name), is_counter, Vec::from_iter(labels));
            if series.len() < MAX_SERIES || series.contains_key(&key) {
                let known = series.entry(key).or_default();
                *known = if is_counter { *known + value } else { value };
            }
        }
    }
}

/// Those of every model, by name. A name keeps the type under which it is first met.
#[derive(Debug, Default)]
pub struct Gathered(BTreeMap<String, (bool, BTreeMap<Labels, f64>)>);

impl Gathered {
    pub fn add(&mut self, metrics: &HandlerMetrics) {
        for ((name, is_counter, labels), value) in metrics.0.lock().iter() {
            let name = name.strip_suffix("_total").filter(|_| *is_counter).unwrap_or(name);
            let (kind, series) =
                self.0.entry(name.into()).or_insert((*is_counter, BTreeMap::new()));
            if kind == is_counter {
                // Two versions of a model have the same labels.
                let known = series.entry(labels.clone()).or_default();
                *known = if *is_counter { *known + value } else { *value };
            }
        }
    }
}

impl Collector for Gathered {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        for (name, (is_counter, series)) in &self.0 {
            let kind = if *is_counter { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(name, "From a handler.", None, kind)?;
            for (labels, &value) in series {
                let encoder = family.encode_family(labels)?;
                match is_counter {
                    true => ConstCounter::new(value).encode(encoder)?,
                    false => ConstGauge::new(value).encode(encoder)?,
                }
            }
        }
        Ok(())
    }
}
