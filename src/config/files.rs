//! Reads settings files, whichever server they were written for.

use std::{collections::BTreeMap, fmt::Display, path::Path};

use berth_core::{
    error::{Error, Result, listed},
    text,
};
use java_properties::PropertiesIter;

/// A Java properties file: keys in lower case, each with its own spelling and its value.
pub struct Properties(pub(super) BTreeMap<String, (String, String)>);

impl Properties {
    /// A missing file has no keys.
    pub fn read(path: &Path) -> Result<Self> {
        let mut keys = BTreeMap::new();
        if path.exists() {
            let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
            // Java's own encoding for these files is Latin-1.
            let text =
                text::decode(&bytes).unwrap_or_else(|_| encoding_rs::mem::decode_latin1(&bytes));
            let read = PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8)
                .read_into(|key, value| {
                    keys.insert(key.to_lowercase(), (key, value.trim().to_owned()));
                });
            read.map_err(|error| Error::bad_file(path, error))?;
        }
        keys.retain(|_, (_, value)| !value.is_empty());
        Ok(Self(keys))
    }

    /// Each key as it is spelt, with its value.
    pub fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.values().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|(_, value)| value.as_str())
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
    text::decode(&bytes).map(String::from).map_err(|error| Error::bad_file(path, error))
}

pub fn warn_of_unused(path: &Path, keys: &[impl Display]) {
    if !keys.is_empty() {
        tracing::warn!("these keys of {} have no effect here: {}", path.display(), listed(keys));
    }
}
