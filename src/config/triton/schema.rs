//! A model's configuration in its three forms: text, JSON and protobuf.

use std::sync::LazyLock;

use berth_core::text::line_at;
use miette::Diagnostic;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::Value;

static SCHEMA: LazyLock<MessageDescriptor> = LazyLock::new(|| {
    let compiled = include_bytes!(concat!(env!("OUT_DIR"), "/model_config.bin"));
    let pool = DescriptorPool::decode(&compiled[..]).ok();
    pool.and_then(|pool| pool.get_message_by_name("inference.ModelConfig"))
        .expect("the build has compiled it")
});

/// As Triton's REST API gives it, with every default.
pub fn text_to_json(text: &str) -> Result<Value, String> {
    let text = with_colons(&text.replace("\r\n", "\n").replace('\r', "\n"));
    let message = DynamicMessage::parse_text_format(SCHEMA.clone(), &text).map_err(|error| {
        let place =
            error.labels().and_then(Iterator::last).map_or(text.len(), |label| label.offset());
        format!("line {}: {error}", line_at(text.as_bytes(), place))
    })?;
    to_json(&message)
}

/// The format allows `input [`, as every config has it, and the parser only `input: [`.
fn with_colons(text: &str) -> String {
    let mut mended = String::new();
    // What ends the string or the comment that it is in.
    let mut end = None;
    let mut follows_name = false;
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match (end, letter) {
            (None, '[') if follows_name => mended.push(':'),
            (None, '"' | '\'') => end = Some(letter),
            (None, '#') => end = Some('\n'),
            (Some('"' | '\''), '\\') => {
                mended.extend([letter].into_iter().chain(letters.next()));
                continue;
            }
            (Some(last), _) if last == letter => end = None,
            _ => {}
        }
        if end.is_none() && !letter.is_whitespace() {
            follows_name = letter.is_alphanumeric();
        }
        mended.push(letter);
    }
    mended
}

fn to_json(message: &DynamicMessage) -> Result<Value, String> {
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
    let json = message.serialize_with_options(serde_json::value::Serializer, &options);
    json.map_err(|error| error.to_string())
}

fn from_json(config: &Value) -> Result<DynamicMessage, String> {
    DynamicMessage::deserialize(SCHEMA.clone(), config).map_err(|error| error.to_string())
}

pub fn with_defaults(config: &Value) -> Result<Value, String> {
    to_json(&from_json(config)?)
}

pub fn to_protobuf(config: &Value) -> Result<Vec<u8>, String> {
    Ok(from_json(config)?.encode_to_vec())
}
