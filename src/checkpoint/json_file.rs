//! A JSON object on disk, whose errors name the file and the key.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use berth_core::{
    error::{Error, Kind, Result, listed},
    text,
    units::Size,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct JsonFile {
    pub path: PathBuf,
    pub fields: Map<String, Value>,
}

/// Several times the largest published tokenizer.
const MAX_TEXT: Size = Size(128 << 20);

/// Far above any published model, and small enough that products of sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 24;

pub fn read_up_to(path: &Path, limit: Size) -> Result<Vec<u8>> {
    let size = Size(path.metadata().map_err(|error| Error::io(path, error))?.len());
    if size > limit {
        return Err(Error::bad_file(path, format!("it has {size}, and at most {limit} is read")));
    }
    std::fs::read(path).map_err(|error| Error::io(path, error))
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_up_to(path, MAX_TEXT)?;
    Ok(text::decode(&bytes).map_err(|error| Error::bad_file(path, error))?.into_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|error| Error::bad_file(path, format_args!("invalid JSON: {error}")))
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), fields: read_json(path)? })
    }

    /// A missing file has no keys.
    pub fn read_if_present(path: &Path) -> Result<Self> {
        let fields = if path.exists() { read_json(path)? } else { Map::new() };
        Ok(Self { path: path.to_owned(), fields })
    }

    /// The object under the first of `keys` that has one.
    pub fn section(&self, keys: &[&str]) -> Result<Self> {
        let key = keys.iter().find(|key| self.is_set(key));
        let fields = key.map(|key| self.required(key)).transpose()?.unwrap_or_default();
        Ok(Self { path: self.path.clone(), fields })
    }

    /// A null counts as missing.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).map(Option::<T>::deserialize).transpose();
        value.map(Option::flatten).map_err(|error| self.refuse(format_args!("{key}: {error}")))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refuse(format_args!("{key} is missing")))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, self.required(key)?)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        match self.or(key, default)? {
            size @ 1..=MAX_SIZE => Ok(size),
            size => Err(self.refuse(format_args!("{key} cannot be {size}"))),
        }
    }

    pub fn positive_or(&self, key: &str, default: f64) -> Result<f64> {
        match self.or(key, default)? {
            number if number > 0.0 => Ok(number),
            number => Err(self.refuse(format_args!("{key} cannot be {number}"))),
        }
    }

    /// An absent key has the default, and a null one nothing.
    pub fn nullable<T: DeserializeOwned>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<Option<T>> {
        if self.fields.contains_key(key) { self.get(key) } else { Ok(default) }
    }

    /// A norm's, which may be zero.
    pub fn epsilon_or(&self, key: &str, default: f64) -> Result<f64> {
        if self.or(key, default)? == 0.0 { Ok(0.0) } else { self.positive_or(key, default) }
    }

    /// With the fields of an object in place of those that are missing or null.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut file = self.clone();
        for (key, default) in defaults.as_object().into_iter().flatten() {
            let value = file.fields.entry(key).or_insert(Value::Null);
            if value.is_null() {
                *value = default.clone();
            }
        }
        file
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.insert(key.into(), value.into());
    }

    /// Takes the fields of an object.
    pub fn set_all(&mut self, values: Value) {
        self.fields.extend(values.as_object().cloned().unwrap_or_default());
    }

    /// The first of `architectures`.
    pub fn class(&self) -> Result<Option<String>> {
        Ok(self.or("architectures", Vec::new())?.into_iter().next())
    }

    /// Fails if any of these keys asks for something.
    pub fn refuse_set(&self, keys: &[&str]) -> Result<()> {
        keys.iter().find(|key| self.is_set(key)).map_or(Ok(()), |key| Err(self.unimplemented(key)))
    }

    /// Fails if the key holds anything but `usual`.
    pub fn refuse_other<T>(&self, key: &str, usual: T) -> Result<()>
    where
        T: DeserializeOwned + PartialEq,
    {
        match self.get::<T>(key)? {
            Some(given) if given != usual => Err(self.unimplemented(key)),
            _ => Ok(()),
        }
    }

    pub fn warn_of_others(&self, is_known: impl Fn(&str) -> bool) {
        let others = Vec::from_iter(self.fields.keys().filter(|key| !is_known(key)));
        if !others.is_empty() {
            let path = self.path.display();
            tracing::warn!(
                "berth does not know these keys of {path}, so they have no effect: {}",
                listed(others)
            );
        }
    }

    /// For a key that it has.
    pub fn unimplemented(&self, key: &str) -> Error {
        self.lack(format_args!("{key} = {} is not implemented", self.fields[key]))
            .advise("serve a checkpoint without it, or a TorchScript trace")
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
    pub fn lack(&self, cause: impl Display) -> Error {
        self.refuse(cause).with_kind(Kind::Unimplemented)
    }

    pub fn refuse(&self, cause: impl Display) -> Error {
        Error::bad_file(&self.path, cause)
    }
}
