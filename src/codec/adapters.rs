//! A body's choice of adapters.

use berth_core::{bail, error::Result};

use crate::Fields;

pub const ADAPTER_HEADER: &str = "x-amzn-sagemaker-adapter-identifier";
/// Each names one adapter for a whole request: KServe's key, then TGI's, Triton's and PEFT's.
pub(crate) const KEYS_OF_ONE: [&str; 4] = ["adapter", "adapter_id", "lora_name", "adapter_name"];

/// Inputs that go to one adapter.
pub struct Group<T> {
    /// An empty name asks for the base.
    pub adapter: Option<String>,
    pub items: Vec<T>,
}

/// The body has one name, or one for each item.
pub fn group<T>(items: Vec<T>, fields: &mut Fields) -> Result<Vec<Group<T>>> {
    let names = fields.list::<Option<String>>("adapters")?;
    let mut names: Vec<String> = names.into_iter().map(Option::unwrap_or_default).collect();
    for key in KEYS_OF_ONE {
        let Some(other) = fields.take::<String>(key)?.filter(|name| !name.is_empty()) else {
            continue;
        };
        if names.iter().any(|name| *name != other) {
            bail!("the body names two adapters");
        }
        names = vec![other];
    }
    if names.len() > 1 && names.len() != items.len() {
        bail!("adapters has {} names for {} inputs", names.len(), items.len());
    }
    if names.windows(2).all(|pair| pair[0] == pair[1]) {
        return Ok(vec![Group { adapter: names.pop(), items }]);
    }
    let alone = |(name, item)| Group { adapter: Some(name), items: vec![item] };
    Ok(names.into_iter().zip(items).map(alone).collect())
}

/// What a body has in `model`, and the one adapter that it names, whatever else it holds.
pub fn named_in(body: &[u8]) -> (Option<String>, Option<String>) {
    let Ok(mut fields) = Fields::parse(body) else { return (None, None) };
    _ = fields.open("parameters");
    let groups = group(vec![()], &mut fields).unwrap_or_default();
    let adapter = groups.into_iter().next().and_then(|group| group.adapter);
    (fields.take("model").unwrap_or_default(), adapter)
}
