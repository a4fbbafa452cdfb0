//! OpenAI's Responses API, as a chat. No state is kept.

mod reply;

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
    generation_keys::is_empty,
};
use serde_json::{Value, json};

use crate::{
    Fields,
    generation::{
        Decoded, chat,
        conversation::{Conversation, as_function},
        options::MAX_TOP_LOGPROBS,
    },
};

const NEEDS_STATE: [&str; 4] = ["previous_response_id", "conversation", "prompt", "background"];
const NO_STATE: &str = "berth keeps no state, so send the whole conversation as input";

pub fn decode(mut fields: Fields) -> Result<Decoded> {
    for name in NEEDS_STATE {
        if fields.take_nonempty(name)?.is_some() {
            bail!("{name} is not supported: {NO_STATE}");
        }
    }
    let echoed = reply::echoed(&fields);
    let mut conversation = Conversation::default();
    if let Some(instructions) = fields.take::<String>("instructions")? {
        conversation.instruct(instructions.into());
    }
    match fields.required("input")? {
        Value::Array(items) => {
            for (index, item) in items.into_iter().enumerate() {
                add_item(&mut conversation, item)
                    .map_err(|error| error.at(Place::Named(format!("input[{index}]"))))?;
            }
        }
        text => conversation.say("user", text),
    }
    let includes: Vec<String> = fields.list("include")?;
    if includes.iter().any(|name| name.ends_with("logprobs"))
        || fields.count(&["top_logprobs"], 0, MAX_TOP_LOGPROBS)? > Some(0)
    {
        bail!("log-probabilities are not supported here; use /v1/chat/completions");
    }
    // It counts only hosted tools.
    fields.take::<Value>("max_tool_calls")?;
    let tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let translated = json!({
        "messages": conversation.messages,
        "tools": Vec::from_iter(tools.iter().map(|tool| as_function(tool, "parameters"))),
        "max_tokens": fields.count(&["max_output_tokens"], 1, u32::MAX as usize)?,
        "response_format": fields.take::<Value>("text")?.unwrap_or_default()["format"],
        "reasoning_effort": fields.take::<Value>("reasoning")?.unwrap_or_default()["effort"],
        "truncate_prompt_tokens": (fields.take::<String>("truncation")?.as_deref() == Some("auto")).then_some(-1),
    });
    fields.add(translated)?;
    Ok((chat::read_single(fields)?, Box::new(reply::Response::new(echoed))))
}

fn add_item(conversation: &mut Conversation, item: Value) -> Result<()> {
    match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "system" || item["role"] == "developer" => {
            conversation.instruct(item["content"].clone())
        }
        "message" => {
            let role = item["role"].as_str().ok_or_else(|| bad_input!("role is missing"))?;
            conversation.say(role, item["content"].clone());
        }
        "function_call" => conversation.call(&item["call_id"], &item["name"], &item["arguments"]),
        "function_call_output" => {
            conversation.answer_call(&item["call_id"], item["output"].clone())
        }
        "reasoning" => {
            let parts =
                [&item["content"], &item["summary"]].into_iter().find(|parts| !is_empty(parts));
            let parts = parts.and_then(Value::as_array).into_iter().flatten();
            conversation
                .reason(&Vec::from_iter(parts.filter_map(|part| part["text"].as_str())).join("\n"));
        }
        "item_reference" => bail!("item_reference is not supported: {NO_STATE}"),
        other => bail!("an item of the type {} is not supported", quoted(other)),
    }
    Ok(())
}
