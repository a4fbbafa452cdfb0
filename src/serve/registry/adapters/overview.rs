//! What operators are told of a model's adapters.

use serde_json::{Value, json};

use super::{Adapters, Registration};

impl Registration {
    pub fn entry(&self, name: &str) -> Value {
        json!({"name": name, "src": self.source, "preload": self.preload, "pin": self.pin})
    }
}

impl Adapters {
    /// With the version that is in memory, if one is.
    pub fn details(&self, name: &str, registration: &Registration) -> Value {
        let mut entry = registration.entry(name);
        if let Some(resident) = self.state.lock().resident.peek(name) {
            entry["version"] = resident.version.as_str().into();
            entry["loaded_at"] = resident.loaded_at.into();
            entry["bytes"] = resident.bytes.into();
        }
        entry
    }

    /// Up to so many, with those in memory first.
    pub fn overview(&self, limit: usize) -> Value {
        let mut names = self.resident();
        let others = self.list("", limit).into_iter().map(|(name, _)| name);
        names.extend(Vec::from_iter(others.filter(|name| names.binary_search(name).is_err())));
        let details = |name: &String| {
            let registration = self.registration(&self.state.lock(), name)?;
            Some(self.details(name, &registration))
        };
        names.iter().take(limit).filter_map(details).collect()
    }
}
