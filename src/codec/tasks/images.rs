//! Where a body holds its images or recordings.

use std::collections::BTreeMap;

use berth_core::{bad_input, error::Result, media::Media, task::Item, text::BYTE_ORDER_MARK};
use bytes::Bytes;
use percent_encoding::percent_decode;
use serde_json::{Value, value::RawValue};

use crate::image;

/// What TorchServe's and KServe's clients wrap an image or a recording in.
pub const KEYS: [&str; 7] = ["audio", "b64", "image", "images", "image_bytes", "data", "body"];

pub fn from_json(input: Value) -> Result<Item> {
    match input {
        Value::String(text) => image::from_text(text.as_bytes()).map(Item::Media),
        Value::Object(object) if object.len() == 1 => {
            from_json(object.into_values().next().unwrap_or_default())
        }
        _ => Err(bad_input!("a file is a string of base64, or an object that holds only that")),
    }
}

/// The file itself, or its base64, either of which may be the one field of a form.
pub fn from_bytes(mut bytes: Bytes) -> Result<Item> {
    if let Some(field) = bytes.strip_prefix(b"data=").or(bytes.strip_prefix(b"body=")) {
        let spaced =
            Vec::from_iter(field.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }));
        bytes = percent_decode(&spaced).collect();
    }
    // A silent WAV file may have no other bytes.
    if bytes.is_ascii() && !bytes.starts_with(b"RIFF") {
        image::from_text(&bytes)
    } else {
        Ok(Media::File(bytes))
    }
    .map(Item::Media)
}

/// Whether JSON, or its first line, has strings where a tensor would have numbers.
pub fn are_in_json(body: &[u8]) -> bool {
    const DEEPEST: usize = 4;
    let mut rest = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    for _ in 0..DEEPEST {
        let opens = |byte: &&u8| **byte == b'[' || byte.is_ascii_whitespace();
        rest = &rest[rest.iter().take_while(opens).count()..];
        if rest.first() != Some(&b'{') {
            break;
        }
        let next = serde_json::Deserializer::from_slice(rest).into_iter().next();
        let object: BTreeMap<String, &RawValue> = next.and_then(Result::ok).unwrap_or_default();
        let inner = ["inputs", "instances"].iter().chain(&KEYS).find_map(|key| object.get(*key));
        let inner = inner.or(object.values().next().filter(|_| object.len() == 1));
        rest = inner.map_or(&[], |inner| inner.get().as_bytes());
    }
    rest.first() == Some(&b'"')
}

/// Whether a line of CSV is one long cell that is no number.
pub fn is_in_cell(line: &str) -> bool {
    line.len() >= 32 && !line.contains([',', ';', '\t']) && line.trim().parse::<f64>().is_err()
}
