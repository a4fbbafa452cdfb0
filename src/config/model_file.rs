//! A model's `berth.toml`.

use std::path::Path;

use toml::Value;

use super::{
    Layers,
    table::{self, SETTINGS},
};
use crate::{error::Failure, text};

pub const MODEL_FILE: &str = "berth.toml";

pub fn read(path: &Path, layers: &mut Layers) -> Result<(), Failure> {
    let bytes = std::fs::read(path).map_err(|error| Failure::io(path, error))?;
    let text = text::decode(&bytes).map_err(|error| Failure::io(path, error))?;
    let keys: toml::Table = toml::from_str(&text).map_err(|error| {
        let line = text::line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        Failure::io(path, format_args!("line {line}: {}", error.message()))
    })?;
    for (key, value) in keys {
        let name = key.replace('_', "-");
        let Some(setting) = table::find(&name).filter(|setting| setting.in_model_file) else {
            return Err(Failure::io(path, format_args!("{key} is not a key of {MODEL_FILE}"))
                .line(advice(&name)));
        };
        let mut text = as_flag_text(&value);
        if name == "adapters" && !text.is_empty() && !text.contains("://") {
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
    match table::nearest(name, keys()) {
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
