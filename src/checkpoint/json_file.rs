//! A JSON object on disk, whose errors name the file and the key.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    config::Size,
    error::{Failure, Kind},
    text,
};

pub struct JsonFile {
    pub path: PathBuf,
    pub fields: Map<String, Value>,
}

/// Several times the largest published tokenizer.
const MAX_TEXT: Size = Size(128 << 20);

pub fn read_up_to(path: &Path, limit: Size) -> Result<Vec<u8>, Failure> {
    match Size(path.metadata().map_err(|error| Failure::io(path, error))?.len()) {
        size if size > limit => {
            Err(Failure::io(path, format_args!("it has {size}, and at most {limit} is read")))
        }
        _ => std::fs::read(path).map_err(|error| Failure::io(path, error)),
    }
}

pub fn read_text(path: &Path) -> Result<String, Failure> {
    let bytes = read_up_to(path, MAX_TEXT)?;
    Ok(text::decode(&bytes).map_err(|error| Failure::io(path, error))?.into_owned())
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let fields = serde_json::from_str(&read_text(path)?)
            .map_err(|error| Failure::io(path, format_args!("invalid JSON: {error}")))?;
        Ok(Self { path: path.to_owned(), fields })
    }

    /// A missing file has no keys.
    pub fn read_if_present(path: &Path) -> Result<Self, Failure> {
        match path.exists() {
            true => Self::read(path),
            false => Ok(Self { path: path.to_owned(), fields: Map::new() }),
        }
    }

    /// The object under the first of `keys` that has one.
    pub fn section(&self, keys: &[&str]) -> Result<Self, Failure> {
        let key = keys.iter().find(|key| self.is_set(key));
        let fields = key.map(|key| self.required(key)).transpose()?.unwrap_or_default();
        Ok(Self { path: self.path.clone(), fields })
    }

    /// A null counts as missing.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Failure> {
        let value = self.fields.get(key).map(Option::<T>::deserialize).transpose();
        value.map(Option::flatten).map_err(|error| self.refuse(format_args!("{key}: {error}")))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T, Failure> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, Failure> {
        self.get(key)?.ok_or_else(|| self.refuse(format_args!("{key} is missing")))
    }

    /// Whether it holds something other than null, false or an empty list or object.
    pub fn is_set(&self, key: &str) -> bool {
        match self.fields.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(fields)) => !fields.is_empty(),
            Some(_) => true,
        }
    }

    /// For what berth has no code for, and transformers may.
    pub fn lack(&self, cause: impl Display) -> Failure {
        self.refuse(cause).of_kind(Kind::Unimplemented)
    }

    pub fn refuse(&self, cause: impl Display) -> Failure {
        Failure::io(&self.path, cause)
    }
}
