//! The ways in which OpenAI, vLLM, TGI and LMI ask for structured output.

use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result, quoted, shortened},
    generation_keys::is_empty,
    guidance::Constraint,
};
use serde_json::{Value, json};

use crate::{Fields, json_text::parse_if_text};

/// They choose among vLLM's libraries, or ask for what berth always does.
const HARMLESS: [&str; 3] = ["backend", "disable_any_whitespace", "disable_fallback"];

pub fn read(fields: &mut Fields) -> Result<Option<Constraint>> {
    let mut found = Vec::new();
    let mut add = |name: &str, constraint: Result<Option<Constraint>>| {
        let constraint = constraint.map_err(|error| error.at(Place::Named(name.into())))?;
        found.extend(constraint.map(|constraint| (name.to_owned(), constraint)));
        Ok::<_, Error>(())
    };
    for name in ["response_format", "grammar"] {
        if let Some(format) = fields.take_nonempty(name)? {
            // llama.cpp's `grammar` is the grammar itself.
            let is_gbnf = name == "grammar"
                && format.as_str().is_some_and(|text| !text.trim_start().starts_with('{'));
            add(
                name,
                if is_gbnf { of_kind(name, format) } else { as_object(format).and_then(of_format) },
            )?;
        }
    }
    for kind in ["json", "regex", "choice", "grammar", "json_object"] {
        let name = format!("guided_{kind}");
        if let Some(value) = fields.take::<Value>(&name)? {
            add(&name, of_kind(kind, value))?;
        }
    }
    if let Some(options) = fields.take_nonempty("structured_outputs")? {
        for (kind, value) in Fields::of(as_object(options)?)?.into_map() {
            add(&format!("structured_outputs.{}", shortened(&kind, 40)), of_kind(&kind, value))?;
        }
    }
    fields.take::<Value>("guided_decoding_backend")?;
    if let [(first, _), (second, _), ..] = &found[..] {
        bail!("{first} and {second} cannot both be set");
    }
    Ok(found.pop().map(|(_, constraint)| constraint))
}

fn as_object(value: Value) -> Result<Value> {
    match parse_if_text(value)? {
        object @ Value::Object(_) => Ok(object),
        _ => Err(bad_input!("a JSON object is expected")),
    }
}

fn schema(value: Value) -> Result<Constraint> {
    as_object(value).map(Constraint::JsonSchema)
}

fn any_object() -> Constraint {
    Constraint::JsonSchema(json!({"type": "object"}))
}

fn text(value: Value) -> Result<String> {
    if let Value::String(text) = value { Ok(text) } else { Err(bad_input!("a string is expected")) }
}

/// OpenAI's has `json_schema`, TGI's has `value`, and the Responses API's has `schema`.
fn of_format(mut format: Value) -> Result<Option<Constraint>> {
    let own = ["json_schema", "value", "schema"].into_iter().find(|key| !format[key].is_null());
    let mut value = own.map(|key| format[key].take());
    let is_named = own != Some("schema") && format["type"] == "json_schema";
    if let Some(named) = value.as_mut().filter(|_| is_named) {
        value = named.get_mut("schema").map(Value::take).filter(|schema| !schema.is_null());
    }
    Ok(Some(match (format["type"].as_str(), value) {
        (Some("text"), _) => return Ok(None),
        (Some("json_object"), None) => any_object(),
        (Some("json" | "json_object" | "json_schema"), Some(value)) => schema(value)?,
        (Some("regex"), Some(value)) => Constraint::Regex(text(value)?),
        (Some("json_schema"), None) => bail!("its schema is missing"),
        (Some("json" | "regex"), None) => bail!("its value is missing"),
        (Some(other), _) => bail!(
            "the type {} is not supported; use json_schema, json_object or regex",
            quoted(other)
        ),
        (None, _) => bail!("its type is missing"),
    }))
}

/// By vLLM's names.
fn of_kind(kind: &str, value: Value) -> Result<Option<Constraint>> {
    Ok(Some(match kind {
        "json" if value == json!({}) => schema(value)?,
        _ if is_empty(&value) || HARMLESS.contains(&kind) => return Ok(None),
        "json" => schema(value)?,
        "json_object" => any_object(),
        "regex" => Constraint::Regex(text(value)?),
        "grammar" => Constraint::Grammar(text(value)?),
        "choice" => {
            let list = parse_if_text(value)?;
            let texts =
                serde_json::from_value::<Vec<String>>(list).ok().filter(|all| !all.is_empty());
            Constraint::Choice(texts.ok_or_else(|| bad_input!("a list of strings is expected"))?)
        }
        _ => bail!("it is not supported"),
    }))
}
