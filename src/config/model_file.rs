//! A model's `berth.toml`.

use std::path::Path;

use berth_core::{
    error::{Error, Place, Result, listed},
    kind::ModelKind,
    text,
};
use toml::Value;

use crate::{
    Layers, Origin,
    files::read_text,
    table::{self, SETTINGS, Setting},
};

pub const MODEL_FILE: &str = "berth.toml";
const WEIGHTS: &str = "weights";
/// The keys that describe an ensemble or a workflow.
const GRAPH_KEYS: [&str; 4] = ["ensemble", "combine", "steps", "output"];

/// A mistyped key is an error here, or its folder might not be taken for a model at all.
fn read_keys(path: &Path) -> Result<toml::Table> {
    let text = read_text(path)?;
    let keys: toml::Table = toml::from_str(&text).map_err(|error| {
        let line = text::line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        Error::bad_input(error.message()).at(Place::Line(line)).at(Place::File(path.to_owned()))
    })?;
    let is_known =
        |key: &str| key == WEIGHTS || GRAPH_KEYS.contains(&key) || setting_of(key).is_some();
    match keys.keys().find(|key| !is_known(key)) {
        Some(key) => Err(Error::bad_file(path, format_args!("{key} is not a key of {MODEL_FILE}"))
            .advise(advice(&key.replace('_', "-")))),
        None => Ok(keys),
    }
}

fn setting_of(key: &str) -> Option<&'static Setting> {
    table::find(&key.replace('_', "-")).filter(|setting| setting.in_model_file)
}

fn keys_in(folder: &Path) -> Result<toml::Table> {
    let path = folder.join(MODEL_FILE);
    if path.exists() { read_keys(&path) } else { Ok(toml::Table::new()) }
}

/// Where the folder's file says that its weights are.
pub fn read_weights(folder: &Path) -> Result<Option<String>> {
    match keys_in(folder)?.remove(WEIGHTS) {
        Some(Value::String(source)) => Ok(Some(source).filter(|source| !source.is_empty())),
        Some(_) => {
            Err(Error::bad_file(&folder.join(MODEL_FILE), "weights is a path, a URL or a Hub id"))
        }
        None => Ok(None),
    }
}

/// The values of `ensemble`, `combine`, `steps` and `output` in the folder's file.
pub fn read_graph(folder: &Path) -> Result<[Option<serde_json::Value>; 4]> {
    let keys = keys_in(folder)?;
    Ok(GRAPH_KEYS.map(|key| serde_json::to_value(keys.get(key)?).ok()))
}

pub fn read(path: &Path, kind: ModelKind, layers: &mut Layers) -> Result<()> {
    for (key, value) in read_keys(path)? {
        if kind != ModelKind::Workflow && GRAPH_KEYS.contains(&key.as_str()) {
            let error = Error::bad_file(path, format!("{key} cannot go with a model's own files"));
            let advice = "give the ensemble or the workflow a folder of its own, beside its models";
            return Err(error.advise(advice));
        }
        let Some(setting) = setting_of(&key) else { continue };
        let mut text = as_flag_text(&value);
        if key == "adapters" && !text.is_empty() && !text.contains("://") {
            text = path.with_file_name("").join(text).display().to_string();
        }
        if setting.name == "chat-template" && path.with_file_name(&text).is_file() {
            text = path.with_file_name(text).display().to_string();
        }
        layers.add(setting.name, &text, &Origin::Key(key, path.to_owned()));
    }
    Ok(())
}

fn advice(name: &str) -> String {
    if table::find(name).is_some() {
        return format!("it applies to the whole server: set it with --{name}");
    }
    let keys = || SETTINGS.iter().filter(|setting| setting.in_model_file);
    let of_graph =
        GRAPH_KEYS.into_iter().chain([WEIGHTS]).find(|key| strsim::jaro(name, key) > 0.85);
    match of_graph.or(table::nearest(name, keys())) {
        Some(nearest) => format!("did you mean {}?", nearest.replace('-', "_")),
        None => {
            format!("the keys are {}", listed(keys().map(|setting| setting.name.replace('-', "_"))))
        }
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
