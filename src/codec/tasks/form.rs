//! Files and parameters that come in a form, and parameters in a query.

use std::{collections::BTreeMap, convert::Infallible};

use berth_core::{
    bad_input,
    error::{Result, quoted},
    task::Item,
};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use serde_json::{Map, Value};

use super::images::{KEYS, from_bytes};

/// A `multipart/form-data` body.
pub struct Form {
    pub files: Vec<Item>,
    /// The names and texts of its other fields.
    pub others: Vec<(String, String)>,
}

pub fn read(body: Bytes, content_type: &str) -> Result<Form> {
    let invalid = |error: multer::Error| {
        bad_input!("the multipart body cannot be read: {}", quoted(&error.to_string()))
    };
    let boundary = multer::parse_boundary(content_type).map_err(invalid)?;
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let mut items = Vec::new();
    let mut others = Vec::new();
    let read = async {
        while let Some(field) = form.next_field().await? {
            let name = field.name().unwrap_or_default().to_owned();
            let is_file = field.file_name().is_some();
            let bytes = field.bytes().await?;
            match std::str::from_utf8(&bytes) {
                Ok(text) if !is_file && !KEYS.contains(&name.as_str()) => {
                    others.push((name, text.to_owned()))
                }
                _ => items.push(bytes),
            }
        }
        Ok(())
    };
    // The whole body is at hand, so nothing waits.
    read.now_or_never().unwrap_or(Err(multer::Error::IncompleteStream)).map_err(invalid)?;
    Ok(Form { files: items.into_iter().map(from_bytes).collect::<Result<_>>()?, others })
}

/// A name that comes several times has a list.
pub fn as_parameters(given: impl IntoIterator<Item = (String, String)>) -> Map<String, Value> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for (name, text) in given {
        by_name.entry(name).or_default().push(text);
    }
    let value = |texts: Vec<String>| match &texts[..] {
        [first, rest @ ..] if rest.iter().all(|other| other == first) => as_parameter(first),
        _ => texts.into(),
    };
    by_name.into_iter().map(|(name, texts)| (name, value(texts))).collect()
}

/// A parameter that came as text, in a form or a query.
pub fn as_parameter(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
