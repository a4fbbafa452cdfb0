//! From a parsed value to calls of tools.

use berth_core::guidance::{Call, Tool};
use serde_json::{Map, Value};

/// Fills in each string that is a `{path}` into `scope`.
pub fn transform(template: &Value, scope: &Map<String, Value>) -> Option<Value> {
    match template {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, inner)| Some((key.clone(), transform(inner, scope)?)))
            .collect(),
        Value::Array(items) => items.iter().map(|inner| transform(inner, scope)).collect(),
        Value::String(text)
            if let Some(path) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) =>
        {
            let mut steps = path.split('.');
            let root = scope.get(steps.next()?)?;
            steps.try_fold(root, |value, step| value.get(step)).cloned()
        }
        other => Some(other.clone()),
    }
}

/// `None` unless it is a call, or a list of them. `is_typed` says that a quoted number is a string.
pub fn read(value: Value, tools: &[Tool], is_typed: bool) -> Option<Vec<Call>> {
    let values = if let Value::Array(values) = value { values } else { vec![value] };
    let calls = values.iter().map(|value| read_one(value, tools, is_typed));
    calls.collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

fn read_one(value: &Value, tools: &[Tool], is_typed: bool) -> Option<Call> {
    let function = value.get("function").filter(|inner| inner.is_object()).unwrap_or(value);
    let name = function.get("name")?.as_str()?;
    let mut arguments = match function.get("arguments").or(function.get("parameters")) {
        None | Some(Value::Null) => Map::new(),
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(other) => other.as_object()?.clone(),
    };
    if let Some(tool) = tools.iter().find(|tool| tool.name == name) {
        for (key, argument) in &mut arguments {
            let types = types_of(&tool.parameters["properties"][key], &tool.parameters, 8);
            if !(is_typed && types.contains(&"string")) {
                coerce(argument, &types);
            }
        }
    }
    Some(Call { name: name.into(), arguments: Value::Object(arguments).to_string() })
}

fn types_of<'a>(schema: &'a Value, root: &'a Value, depth: usize) -> Vec<&'a str> {
    let listed = |key| schema[key].as_array().into_iter().flatten();
    let mut types =
        Vec::from_iter(listed("type").chain([&schema["type"]]).filter_map(Value::as_str));
    if let Some(depth) = depth.checked_sub(1) {
        let path = schema["$ref"].as_str().and_then(|path| path.strip_prefix('#'));
        // Only its own type, since following it further could take time without end.
        types.extend(path.and_then(|path| root.pointer(path)?["type"].as_str()));
        types.extend(
            listed("anyOf").chain(listed("oneOf")).flat_map(|inner| types_of(inner, root, depth)),
        );
    }
    types.extend((schema["nullable"] == true).then_some("null"));
    types
}

/// Text becomes the first of these types that it spells, as in transformers.
fn coerce(argument: &mut Value, types: &[&str]) {
    if let (Value::Array(items), false) = (&mut *argument, types.contains(&"array")) {
        items.iter_mut().filter(|item| item.is_string()).for_each(|item| coerce(item, types));
    }
    let Some(text) = argument.as_str().map(str::trim) else { return };
    let parsed = serde_json::from_str::<Value>(text).ok();
    let as_type = |kind: &&str| match (*kind, &text.to_lowercase()[..]) {
        ("boolean", "true" | "1") => Some(true.into()),
        ("boolean", "false" | "0") => Some(false.into()),
        ("null", _) => ["null", "None"].contains(&text).then_some(Value::Null),
        ("integer", _) => {
            parsed.clone().filter(|number| number.is_i64() || number.is_u64()).or_else(|| {
                let whole = parsed
                    .as_ref()?
                    .as_f64()
                    .filter(|number| number.fract() == 0.0 && number.abs() < 9e15)?;
                Some((whole as i64).into())
            })
        }
        ("number", _) => parsed.clone().filter(Value::is_number),
        ("object", _) => parsed.clone().filter(Value::is_object),
        ("array", _) => parsed.clone().filter(Value::is_array),
        _ => None,
    };
    if let Some(typed) = types.iter().find_map(as_type) {
        *argument = typed;
    }
}
