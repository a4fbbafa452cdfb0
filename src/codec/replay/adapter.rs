//! Turns a recorded request to another adapter, wherever it has named its own.

use serde_json::Value;

use super::recorded::Recorded;
use crate::{
    adapters::{ADAPTER_HEADER, KEYS_OF_ONE},
    generation::defaults::OPTION_KEYS,
    json_text::parse_if_text,
};

impl Recorded {
    /// With an empty name, it goes to the base model.
    pub fn for_adapter(&self, name: &str) -> Self {
        let mut turned = self.clone();
        turned.headers.retain(|(header, _)| header != ADAPTER_HEADER);
        if !name.is_empty() {
            turned.headers.push((ADAPTER_HEADER.into(), name.into()));
        }
        if let Some((route, query)) = self.path.split_once('?') {
            let others = query.split('&').filter(|pair| !pair.starts_with("adapter="));
            turned.path = format!("{route}?{}", Vec::from_iter(others).join("&"));
        }
        if let Some(mut body) = self.request.as_json() {
            // OpenAI's routes take an adapter for a model.
            let has_model = body.as_object_mut().and_then(|all| all.remove("model")).is_some();
            if remove_names(&mut body) || has_model {
                turned.request.bytes = body.to_string().into();
            }
        }
        turned
    }
}

/// Returns whether there were any.
fn remove_names(value: &mut Value) -> bool {
    let Some(fields) = value.as_object_mut() else { return false };
    let count = fields.len();
    fields.retain(|key, _| key != "adapters" && !KEYS_OF_ONE.contains(&key.as_str()));
    let mut has_any = fields.len() < count;
    for (key, inner) in fields {
        if OPTION_KEYS.contains(&key.as_str())
            && let Ok(mut options) = parse_if_text(inner.clone())
            && remove_names(&mut options)
        {
            *inner = if inner.is_string() { options.to_string().into() } else { options };
            has_any = true;
        }
        // Each of v2's inputs has parameters too.
        if let ("inputs", Value::Array(inputs)) = (key.as_str(), inner) {
            for input in inputs.iter_mut().filter(|input| input["datatype"].is_string()) {
                has_any |= remove_names(input);
            }
        }
    }
    has_any
}
