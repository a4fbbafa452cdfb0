//! A model's `berth.toml`.

use std::path::Path;

use toml::Value;

use super::{
    Layers, Models,
    table::{self, SETTINGS, Setting},
};
use crate::{
    error::Failure,
    text,
    workflow::{self, Graph},
};

pub const MODEL_FILE: &str = "berth.toml";
const WEIGHTS: &str = "weights";

/// A mistyped key is an error here, or its folder might not be taken for a model at all.
fn read_keys(path: &Path) -> Result<toml::Table, Failure> {
    let bytes = std::fs::read(path).map_err(|error| Failure::io(path, error))?;
    let text = text::decode(&bytes).map_err(|error| Failure::io(path, error))?;
    let keys: toml::Table = toml::from_str(&text).map_err(|error| {
        let line = text::line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        Failure::io(path, format_args!("line {line}: {}", error.message()))
    })?;
    let is_known =
        |key: &str| key == WEIGHTS || workflow::KEYS.contains(&key) || setting_of(key).is_some();
    match keys.keys().find(|key| !is_known(key)) {
        Some(key) => Err(Failure::io(path, format_args!("{key} is not a key of {MODEL_FILE}"))
            .line(advice(&key.replace('_', "-")))),
        None => Ok(keys),
    }
}

fn setting_of(key: &str) -> Option<&'static Setting> {
    table::find(&key.replace('_', "-")).filter(|setting| setting.in_model_file)
}

fn keys_in(folder: &Path) -> Result<toml::Table, Failure> {
    let path = folder.join(MODEL_FILE);
    if path.exists() { read_keys(&path) } else { Ok(toml::Table::new()) }
}

/// Where the folder's file says that its weights are.
pub fn read_weights(folder: &Path) -> Result<Option<String>, Failure> {
    match keys_in(folder)?.remove(WEIGHTS) {
        Some(Value::String(source)) => Ok(Some(source).filter(|source| !source.is_empty())),
        Some(_) => {
            Err(Failure::io(&folder.join(MODEL_FILE), "weights is a path, a URL or a Hub id"))
        }
        None => Ok(None),
    }
}

/// `None` unless the folder's file describes an ensemble or a workflow.
pub fn read_graph(folder: &Path) -> Result<Option<Graph>, Failure> {
    let (path, keys) = (folder.join(MODEL_FILE), keys_in(folder)?);
    let values = workflow::KEYS.map(|key| serde_json::to_value(keys.get(key)?).ok());
    Graph::read(values).map_err(|why| Failure::io(&path, why))
}

pub fn read(path: &Path, kind: Models, layers: &mut Layers) -> Result<(), Failure> {
    for (key, value) in read_keys(path)? {
        if kind != Models::Workflow && workflow::KEYS.contains(&key.as_str()) {
            return Err(Failure::io(
                path,
                format_args!("{key} cannot go with a model's own files"),
            )
            .line("give the ensemble or the workflow a folder of its own, beside its models"));
        }
        let Some(setting) = setting_of(&key) else { continue };
        let mut text = as_flag_text(&value);
        if key == "adapters" && !text.is_empty() && !text.contains("://") {
            text = path.with_file_name("").join(text).display().to_string();
        }
        layers.add(setting.name, &text, format!("{key} in {}", path.display()));
    }
    Ok(())
}

fn advice(name: &str) -> String {
    if table::find(name).is_some() {
        return format!("it applies to the whole server: set it with --{name}");
    }
    let keys = || SETTINGS.iter().filter(|setting| setting.in_model_file);
    let of_graph =
        workflow::KEYS.into_iter().chain([WEIGHTS]).find(|key| strsim::jaro(name, key) > 0.85);
    match of_graph.or(table::nearest(name, keys())) {
        Some(nearest) => format!("did you mean {}?", nearest.replace('-', "_")),
        None => format!(
            "the keys are {}",
            crate::error::listed(keys().map(|setting| setting.name.replace('-', "_")))
        ),
    }
}

/// A list of strings is joined with commas, and any other structure becomes JSON.
fn as_flag_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if items.iter().all(Value::is_str) => {
            items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(",")
        }
        other => serde_json::to_string(other).unwrap_or_default(),
    }
}
