//! Anthropic's Messages API, as a chat.

mod reply;

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
};
use serde_json::{Map, Value, json};

use crate::{
    Fields,
    generation::{
        Decoded, chat,
        conversation::{Conversation, as_function},
    },
};

pub fn decode(mut fields: Fields) -> Result<Decoded> {
    for name in ["mcp_servers", "container"] {
        if fields.take_nonempty(name)?.is_some() {
            bail!("{name} is not supported: berth hosts no tools, and keeps no state");
        }
    }
    fields.take::<Value>("cache_control")?;
    let mut conversation = Conversation::default();
    if let Some(system) = fields.take_nonempty("system")? {
        conversation.say("system", system);
    }
    for (index, message) in fields.required::<Vec<Value>>("messages")?.iter().enumerate() {
        add_message(&mut conversation, message)
            .map_err(|error| error.at(Place::Named(format!("messages[{index}]"))))?;
    }
    let is_begun = conversation.messages.last().is_some_and(|last| last["role"] == "assistant");

    let thinking: Value = fields.take("thinking")?.unwrap_or_default();
    let thinks = !thinking.is_null() && thinking["type"] != "disabled";
    let config: Value = fields.take("output_config")?.unwrap_or_default();
    let mut variables: Map<String, Value> =
        fields.take("chat_template_kwargs")?.unwrap_or_default();
    variables.entry("enable_thinking").or_insert(thinks.into());
    let shows_thinking = variables["enable_thinking"] == true;
    let tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let choice: Value = fields.take("tool_choice")?.unwrap_or_default();
    let translated = json!({
        "messages": conversation.messages,
        "continue_final_message": is_begun,
        "chat_template_kwargs": variables,
        "include_reasoning": shows_thinking,
        "reasoning_effort": config["effort"].as_str().filter(|_| thinks),
        "thinking_token_budget": thinking["budget_tokens"],
        "response_format": fields.take("output_format")?.unwrap_or_else(|| config["format"].clone()),
        "tools": Vec::from_iter(tools.into_iter().map(as_chat_tool)),
        "tool_choice": if choice["type"] == "tool" { &choice } else { choice.get("type").unwrap_or(&choice) },
        "parallel_tool_calls": choice["disable_parallel_tool_use"] != true,
    });
    fields.add(translated)?;
    let prompts = chat::read_single(fields)?;
    let message = reply::Message::new(prompts.options.clone());
    Ok((prompts, Box::new(message)))
}

fn as_chat_tool(mut tool: Value) -> Value {
    if tool["type"] == "custom" {
        tool["type"] = "function".into();
    }
    as_function(&tool, "input_schema")
}

fn add_message(conversation: &mut Conversation, message: &Value) -> Result<()> {
    let role = message["role"].as_str().ok_or_else(|| bad_input!("role is missing"))?;
    let Some(blocks) = message["content"].as_array() else {
        conversation.say(role, message["content"].clone());
        return Ok(());
    };
    let mut texts = Vec::new();
    for block in blocks {
        match block["type"].as_str().unwrap_or_default() {
            "text" | "image" => texts.push(block.clone()),
            "thinking" => conversation.reason(block["thinking"].as_str().unwrap_or_default()),
            "redacted_thinking" => {}
            "tool_use" => conversation.call(&block["id"], &block["name"], &block["input"]),
            "tool_result" => {
                conversation.answer_call(&block["tool_use_id"], block["content"].clone())
            }
            other => bail!("a block of the type {} is not supported", quoted(other)),
        }
    }
    if !texts.is_empty() {
        conversation.say(role, texts.into());
    }
    Ok(())
}
