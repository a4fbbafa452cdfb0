//! OpenAI's tools, which every chat dialect comes to.

use std::{collections::HashSet, sync::Arc};

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
    generation::Chat,
    guidance::{Tool, Tools},
};
use serde_json::{Value, json};

use crate::Fields;

const MAX_TOOLS: usize = 512;
const MAX_NAME: usize = 128;

/// Gives them to the chat's template, and returns those that the answer may call.
pub fn read(fields: &mut Fields, chat: &mut Chat) -> Result<Option<Tools>> {
    let described: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let choice = fields.take("tool_choice")?.unwrap_or(json!("auto"));
    let is_parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
    if described.len() > MAX_TOOLS {
        bail!("a request has at most {MAX_TOOLS} tools");
    }
    let read = |(index, tool)| {
        read_tool(tool).map_err(|error| error.at(Place::Named(format!("tools[{index}]"))))
    };
    let mut callable = described.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
    let mut names = HashSet::new();
    if let Some(twice) = callable.iter().find(|tool| !names.insert(&tool.name)) {
        bail!("two tools have the name {}", quoted(&twice.name));
    }
    let Choice { is_required, names, is_single } = read_choice(&choice)?;
    if let Some(names) = names {
        if let Some(name) =
            names.iter().find(|&&name| !callable.iter().any(|tool| tool.name == name))
        {
            bail!("tool_choice names {}, which is not among the tools", quoted(name));
        }
        callable.retain(|tool| names.contains(&tool.name.as_str()));
    }
    if is_required && callable.is_empty() {
        bail!("tool_choice asks for a call, but there are no tools");
    }
    if !is_required && !callable.is_empty() {
        chat.needs.push(("tools with tool_choice auto", &["tools"]));
    }
    let is_narrowed = callable.len() < described.len();
    chat.tools = (!described.is_empty()).then(|| Arc::new(described.into()));
    let is_parallel = is_parallel && !is_single;
    Ok((!callable.is_empty()).then_some(Tools { callable, is_required, is_parallel, is_narrowed }))
}

fn read_tool(tool: &Value) -> Result<Tool> {
    if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "function") {
        bail!(
            "a tool of the type {} is not supported: berth hosts no tools, and calls only functions",
            quoted(kind)
        );
    }
    let function = &tool["function"];
    let name = function["name"].as_str().ok_or_else(|| bad_input!("function.name is missing"))?;
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.:/".contains(letter);
    if name.is_empty() || name.len() > MAX_NAME || !name.chars().all(is_plain) {
        bail!("a name has 1 to {MAX_NAME} letters, digits and signs of _-.:/");
    }
    let mut parameters = match &function["parameters"] {
        Value::Null => json!({}),
        schema @ Value::Object(_) => schema.clone(),
        _ => bail!("function.parameters is a JSON Schema"),
    };
    if parameters == json!({}) {
        parameters["additionalProperties"] = false.into();
    }
    match &mut parameters["type"] {
        kind @ Value::Null => *kind = "object".into(),
        kind if kind == "object" => {}
        _ => bail!("function.parameters must have the type object"),
    }
    Ok(Tool { name: name.into(), parameters, is_strict: function["strict"] == true })
}

struct Choice<'a> {
    is_required: bool,
    /// `None` allows all.
    names: Option<Vec<&'a str>>,
    is_single: bool,
}

fn name_in(choice: &Value) -> Option<&str> {
    choice["function"]["name"].as_str().or(choice["name"].as_str())
}

fn read_choice(choice: &Value) -> Result<Choice<'_>> {
    let any = Choice { is_required: false, names: None, is_single: false };
    let wrong = || bad_input!("tool_choice is none, auto, required, or a function by its name");
    Ok(match choice.as_str() {
        Some("auto") => any,
        Some("none") => Choice { names: Some(Vec::new()), ..any },
        Some("required" | "any") => Choice { is_required: true, ..any },
        None if choice["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").unwrap_or(choice);
            let tools = allowed["tools"]
                .as_array()
                .filter(|all| all.len() <= MAX_TOOLS)
                .ok_or_else(wrong)?;
            let names = tools.iter().map(name_in).collect::<Option<_>>().ok_or_else(wrong)?;
            Choice { is_required: allowed["mode"] == "required", names: Some(names), ..any }
        }
        // TGI also takes the bare name.
        name => {
            let name = name.or(name_in(choice)).ok_or_else(wrong)?;
            Choice { is_required: true, names: Some(vec![name]), is_single: true }
        }
    })
}

/// Clients send a call's arguments as text, and templates want the object.
pub fn open_arguments(message: &mut Value) {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    for arguments in
        calls.into_iter().flatten().filter_map(|call| call.pointer_mut("/function/arguments"))
    {
        let text = arguments.as_str().map(|text| if text.trim().is_empty() { "{}" } else { text });
        if let Some(Ok(object @ Value::Object(_))) = text.map(serde_json::from_str) {
            *arguments = object;
        }
    }
}

/// Gives each call of a reply its id. They are nine letters and digits, as Mistral's templates demand.
#[derive(Clone, Copy)]
pub struct CallIds(u64);

impl CallIds {
    pub fn random() -> Self {
        Self(fastrand::u64(..))
    }

    pub fn of(self, answer: usize, call: usize) -> String {
        let mut random = fastrand::Rng::with_seed(self.0 ^ ((answer as u64) << 32 | call as u64));
        (0..9).map(|_| random.alphanumeric()).collect()
    }
}
