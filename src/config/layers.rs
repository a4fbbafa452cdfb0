//! The text of each setting from every source, and which one wins.

use super::{Limit, table::SETTINGS, values::Parsed};
use crate::error::Failure;

const DEFAULT: &str = "default";

#[derive(Clone)]
struct Entry {
    name: &'static str,
    value: String,
    origin: String,
}

/// Sources are added strongest first. Defaults yield to all of them.
#[derive(Clone)]
pub struct Layers {
    given: Vec<Entry>,
    defaults: Vec<Entry>,
    pub warnings: Vec<String>,
}

impl Layers {
    pub(super) fn new() -> Self {
        let mut layers = Self { given: Vec::new(), defaults: Vec::new(), warnings: Vec::new() };
        for setting in SETTINGS {
            setting.default.into_iter().for_each(|value| layers.set_default(setting.name, value));
        }
        layers
    }

    /// An empty value counts as not given.
    pub(super) fn add(&mut self, name: &'static str, value: &str, origin: impl Into<String>) {
        if !value.trim().is_empty() {
            self.given.push(Entry { name, value: value.trim().to_owned(), origin: origin.into() });
        }
    }

    pub(super) fn set_default(&mut self, name: &'static str, value: &str) {
        self.defaults.insert(0, Entry { name, value: value.to_owned(), origin: DEFAULT.into() });
    }

    fn winner(&self, name: &str) -> Option<&Entry> {
        self.given.iter().chain(&self.defaults).find(|entry| entry.name == name)
    }

    pub(super) fn optional<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<Option<T>, Failure> {
        let parse = |Entry { value, origin, .. }: &Entry| {
            parse(value)
                .map_err(|why| Failure::new(format!("{origin} cannot be {value:?}")).line(why))
        };
        self.winner(name).map(parse).transpose()
    }

    pub(super) fn required<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<T, Failure> {
        self.optional(name, parse)?.ok_or_else(|| Failure::new(format!("--{name} needs a value")))
    }

    pub(super) fn limit<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<Limit<T>, Failure> {
        let wording = match self.winner(name) {
            Some(Entry { value, origin, .. }) if origin != DEFAULT && !origin.starts_with("--") => {
                // The origin of a key starts with its name and goes on with a path.
                let origin = origin.split(' ').next().unwrap_or(origin);
                format!("{value} (set by {origin}; --{name} raises it)")
            }
            entry => format!("{} (--{name} raises it)", entry.map_or("", |entry| &entry.value)),
        };
        Ok(Limit { value: self.required(name, parse)?, wording })
    }

    /// The name, value and origin of each setting that has a value.
    pub fn effective(&self) -> impl Iterator<Item = (&'static str, &str, &str)> {
        SETTINGS.iter().filter_map(|setting| self.winner(setting.name)).map(|entry| {
            let value = if entry.name == "api-key" { "(hidden)" } else { &entry.value };
            (entry.name, value, entry.origin.as_str())
        })
    }
}
