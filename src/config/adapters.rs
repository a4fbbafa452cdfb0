//! The settings of a model's adapters.

use std::time::Duration;

use berth_core::{
    error::Result,
    units::{Limit, Size},
};

use crate::{
    Layers,
    values::{self, Parsed},
};

#[derive(Clone)]
pub struct AdapterSettings {
    /// A folder or prefix whose adapters are fetched on first use.
    pub source: Option<String>,
    /// Names and sources.
    pub named: Vec<(String, String)>,
    pub pinned: Vec<String>,
    pub refresh: Duration,
    pub max_count: Limit<usize>,
    pub memory: Option<Size>,
    /// The platform's own switch for the routes that load adapters.
    pub platform_manages: bool,
    /// Those routes are on, by that switch or by berth's own.
    pub may_be_added: bool,
}

impl AdapterSettings {
    /// Whether `--adapter` or `--adapters` is set.
    pub fn are_given(&self) -> bool {
        self.source.is_some() || !self.named.is_empty()
    }

    pub(super) fn read(layers: &Layers) -> Result<Self> {
        let platform_manages = layers.is_on("platform-manages-adapters")?;
        Ok(Self {
            source: layers.optional("adapters", values::text)?,
            named: layers.every("adapter", named_source)?,
            pinned: layers.optional("pin-adapters", values::names)?.unwrap_or_default(),
            refresh: layers.required("adapter-refresh", values::timeout)?,
            max_count: layers.limit("max-adapters", values::count)?,
            memory: layers.optional("adapter-memory", values::size)?,
            platform_manages,
            may_be_added: platform_manages
                || layers.required("enable-management", values::boolean)?,
        })
    }
}

fn named_source(text: &str) -> Parsed<(String, String)> {
    let parts = text.split_once('=').map(|(name, source)| (name.trim(), source.trim()));
    match parts.filter(|(name, source)| !name.is_empty() && !source.is_empty()) {
        Some((name, source)) => Ok((name.to_owned(), source.to_owned())),
        None => Err("give NAME=SOURCE, such as support=./finetuned".into()),
    }
}
