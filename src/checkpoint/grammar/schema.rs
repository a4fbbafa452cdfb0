//! Rewrites a JSON Schema as one that llguidance enforces exactly. It may allow less than the
//! caller's, and never more.

use berth_core::{bail, error::Result};
use serde_json::{Map, Value, json};

/// llguidance keeps numbers as floats.
const LARGEST_EXACT: i64 = (1 << 53) - 1;
/// They say what a value is for, and not what it may be.
const HINTS: [&str; 9] = [
    "binary",
    "directory-path",
    "double",
    "file-path",
    "float",
    "int32",
    "int64",
    "password",
    "path",
];
/// llguidance's own dates have the year 0, and a 29 February in every year.
const DAY: &str = "([1-9][0-9]{3}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|\
    ([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)";
/// Few libraries read a leap second.
const TIME: &str = "..:..:[0-5]";
const BASE64: &str =
    "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?$";

pub fn prepare(root: &Value) -> Result<Value> {
    let mut schema = root.clone();
    rewrite(&mut schema, root)?;
    // Free spaces would let a model write them for ever, and would leave fewer tokens forced.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ",
        "key_separator": ": ",
        "json_allow_general_unicode_escapes": true,
    });
    Ok(schema)
}

fn rewrite(schema: &mut Value, root: &Value) -> Result<()> {
    let Value::Object(keywords) = schema else { return Ok(()) };
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(all)) => {
                all.values_mut().try_for_each(|inner| rewrite(inner, root))?
            }
            ("allOf" | "anyOf" | "oneOf" | "items" | "prefixItems", Value::Array(all)) => {
                all.iter_mut().try_for_each(|inner| rewrite(inner, root))?
            }
            ("items" | "additionalItems" | "additionalProperties", inner) => rewrite(inner, root)?,
            ("const" | "enum", value) if is_inexact(value) => {
                bail!(
                    "{keyword} with a number beyond {LARGEST_EXACT} cannot be enforced; use a string"
                )
            }
            _ => {}
        }
    }
    keywords.retain(|keyword, value| keyword != "uniqueItems" || *value != false);
    narrow_numbers(keywords)?;
    narrow_format(keywords);
    require_tag(keywords);
    name_properties(keywords, root);
    let required = keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    if keywords.get("minProperties").and_then(Value::as_u64) > Some(required as u64 + 1) {
        bail!("minProperties cannot be enforced, since a model may repeat a name; use required");
    }
    Ok(())
}

fn is_inexact(value: &Value) -> bool {
    match value {
        Value::Number(number) => {
            number.as_f64().is_none_or(|number| number.abs() > LARGEST_EXACT as f64)
        }
        Value::Array(items) => items.iter().any(is_inexact),
        Value::Object(fields) => fields.values().any(is_inexact),
        _ => false,
    }
}

fn narrow_numbers(keywords: &mut Map<String, Value>) -> Result<()> {
    for (keyword, sign) in
        [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)]
    {
        let Some(bound) = keywords.get_mut(keyword).filter(|bound| is_inexact(bound)) else {
            continue;
        };
        if bound.as_f64().is_none_or(|bound| bound.signum() != sign as f64) {
            bail!("{keyword} beyond {LARGEST_EXACT} cannot be enforced");
        }
        *bound = (sign * LARGEST_EXACT).into();
    }
    Ok(())
}

fn also(keywords: &mut Map<String, Value>, schema: Value) {
    if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
        all.push(schema);
    }
}

fn narrow_format(keywords: &mut Map<String, Value>) {
    let (format, pattern) = match keywords.get("format").and_then(Value::as_str) {
        Some("date") => (Some("date"), format!("^{DAY}")),
        Some("date-time") => (Some("date-time"), format!("^{DAY}T{TIME}")),
        Some("time") => (Some("time"), format!("^{TIME}")),
        Some("uuid4") => (Some("uuid"), "^.{14}4.{4}[89ab]".into()),
        Some("byte" | "base64") => (None, BASE64.into()),
        Some(hint) if HINTS.contains(&hint) => {
            keywords.shift_remove("format");
            return;
        }
        _ => return,
    };
    keywords.shift_remove("format");
    keywords.extend(format.map(|format| ("format".into(), format.into())));
    also(keywords, json!({"pattern": pattern}));
}

/// Cases that a tag tells apart cannot overlap, once the tag must be there.
fn require_tag(keywords: &mut Map<String, Value>) {
    if let Some(tag) = keywords.get("discriminator").map(|own| own["propertyName"].clone())
        && tag.is_string()
        && let Some(cases) = keywords.shift_remove("oneOf")
    {
        also(keywords, json!({"anyOf": cases}));
        also(keywords, json!({"required": [tag]}));
    }
}

/// For a map whose keys are any string, one of a list, or of a pattern.
fn name_properties(keywords: &mut Map<String, Value>, root: &Value) {
    let Some(names) = keywords.get("propertyNames") else { return };
    let defined = names["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
    let names =
        defined.filter(|_| names.as_object().is_some_and(|own| own.len() == 1)).unwrap_or(names);
    let Some(mut names) = names.as_object().cloned() else { return };
    names.retain(|keyword, value| {
        !["title", "description"].contains(&&keyword[..])
            && (keyword != "type" || value != "string")
    });
    let values = keywords.get("additionalProperties").cloned().unwrap_or(true.into());
    let is_map =
        !keywords.contains_key("properties") && !keywords.contains_key("patternProperties");
    let narrowed = match Vec::from_iter(names.iter().map(|(keyword, value)| (&keyword[..], value)))
        [..]
    {
        [] => json!({}),
        [("pattern", Value::String(pattern))] if is_map => {
            json!({"patternProperties": {pattern: values}, "additionalProperties": false})
        }
        // Each copy of the values' schema would be copied again by a map around this one.
        [("enum", Value::Array(all))]
            if is_map && all.len() * values.to_string().len() < 1 << 16 =>
        {
            let each: Value =
                all.iter().filter_map(Value::as_str).map(|name| (name, values.clone())).collect();
            json!({"properties": each, "additionalProperties": false})
        }
        _ => return,
    };
    keywords.shift_remove("propertyNames");
    keywords.extend(narrowed.as_object().cloned().unwrap_or_default());
}
