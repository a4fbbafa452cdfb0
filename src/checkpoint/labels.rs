//! The names of a classifier's outputs, and how its logits become scores.

use std::collections::BTreeMap;

use berth_core::{error::Result, task::Scoring};

use crate::json_file::JsonFile;

#[derive(Debug, Clone)]
pub struct Labels {
    pub names: Vec<String>,
    pub scoring: Scoring,
}

impl Labels {
    pub fn entailment(&self) -> Option<usize> {
        self.names.iter().position(|name| name.to_lowercase().starts_with("entail"))
    }

    /// As a `config.json` gives them, for a head with `count` outputs.
    pub(super) fn read(config: &JsonFile, count: usize) -> Result<Self> {
        let names = match config.get::<BTreeMap<usize, serde_json::Value>>("id2label")? {
            None => (0..count).map(|index| format!("LABEL_{index}")).collect(),
            Some(names) if names.keys().copied().eq(0..count) => {
                let text = |name: &serde_json::Value| {
                    name.as_str().map_or_else(|| name.to_string(), str::to_owned)
                };
                names.values().map(text).collect()
            }
            Some(names) => {
                return Err(config.refuse(format_args!(
                    "id2label has {} names, and must number the head's {count} outputs from 0",
                    names.len()
                )));
            }
        };
        let scoring = match config.get::<String>("problem_type")?.as_deref() {
            Some("regression") => Scoring::Raw,
            Some("multi_label_classification") => Scoring::Sigmoid,
            _ if count == 1 => Scoring::Sigmoid,
            _ => Scoring::Softmax,
        };
        Ok(Self { names, scoring })
    }
}
