//! A chat's messages, and what else a request gives its template.

use berth_core::{
    bad_input, bail,
    error::{Place, Result},
    generation::Chat,
    generation_keys::is_empty,
    media::Media,
};
use serde_json::{Map, Value};

use super::{parts, tools};
use crate::Fields;

/// What a request says of all its chats. They have no messages yet.
pub fn read_template_fields(fields: &mut Fields) -> Result<Chat> {
    let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let mut needs: Vec<(_, &[_])> = Vec::new();
    if let Some(adds) = fields.take::<bool>("add_generation_prompt")? {
        variables.insert("add_generation_prompt".into(), adds.into());
    }
    if let Some(thinks) = fields.take::<bool>("enable_thinking")? {
        variables.entry("enable_thinking").or_insert(thinks.into());
    }
    let in_variables = variables.shift_remove("continue_final_message");
    let continues = fields.flag("continue_final_message")? || in_variables == Some(true.into());
    if continues && variables.get("add_generation_prompt") == Some(&true.into()) {
        bail!("continue_final_message and add_generation_prompt cannot both be true");
    }
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        let thinks = effort != "none";
        needs.extend(
            thinks.then_some(("reasoning_effort", &["reasoning_effort", "enable_thinking"][..])),
        );
        variables.entry("enable_thinking").or_insert(thinks.into());
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    if let Some(documents) = fields.take::<Vec<Value>>("documents")?.filter(|all| !all.is_empty()) {
        needs.push(("documents", &["documents"]));
        variables.entry("documents").or_insert(documents.into());
    }
    Ok(Chat { variables: variables.into(), continues, needs, ..Chat::default() })
}

/// With the images that they show.
pub fn read_messages(messages: Vec<Value>) -> Result<(Vec<Value>, Vec<Media>)> {
    if messages.is_empty() {
        bail!("messages is empty");
    }
    let mut images = Vec::new();
    let read = |(index, message)| {
        read_message(message, &mut images)
            .map_err(|error| error.at(Place::Named(format!("messages[{index}]"))))
    };
    Ok((messages.into_iter().enumerate().map(read).collect::<Result<_>>()?, images))
}

/// Gives it the plain role and text that templates are written for.
fn read_message(mut message: Value, images: &mut Vec<Media>) -> Result<Value> {
    let role = message.get("role").and_then(Value::as_str);
    if role.ok_or_else(|| bad_input!("role is missing"))? == "developer" {
        message["role"] = "system".into();
    }
    message["content"] = match message["content"].take() {
        Value::Null if message["role"] == "assistant" => "".into(),
        Value::Null => bail!("content is missing"),
        text @ Value::String(_) => text,
        Value::Array(all) => parts::read(&all, images)?,
        _ => bail!("content is a string, or a list of parts"),
    };
    tools::open_arguments(&mut message);
    if let Some(fields) = message.as_object_mut() {
        // Templates take even an empty list of calls for a message that has some.
        fields.retain(|key, value| !value.is_null() && (key != "tool_calls" || !is_empty(value)));
    }
    Ok(message)
}
