//! Chat templates, rendered as transformers renders them.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use berth_core::{
    bad_input, bail,
    error::{Error, Result, quoted, shortened},
    generation::Chat,
    units::Size,
};
use minijinja::{Environment, ErrorKind, value::Serde};
use onig::Regex;
use serde_json::Value as Json;

use super::jinja;
use crate::json_file::{JsonFile, read_text};

const NAME: &str = "chat";
/// transformers would take these for arguments of its own.
const RESERVED: [&str; 3] = ["chat_template", "sanitize_control_tokens", "tools"];
/// Marks the end of a message that is to be continued.
const CUT_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
const MAX_TEXT: usize = 64 << 20;
const MAX_SOURCE: usize = 256 << 10;
const STACK_PER_BYTE: usize = 2048;

pub struct ChatTemplate {
    jinja: Environment<'static>,
    /// Some checkpoints have another for chats with tools.
    for_tools: Option<Box<Self>>,
}

impl ChatTemplate {
    pub fn read(folder: &Path, config: &JsonFile) -> Result<Option<Self>> {
        // Without it, a caller's text could pass for the template's own tokens.
        config.refuse_set(&["sanitize_control_tokens"])?;
        // A processor's own comes before its tokenizer's.
        let older = JsonFile::read_if_present(&folder.join("chat_template.json"))?;
        let config = if older.is_set("chat_template") { &older } else { config };
        let read = |name: &str, file: &str| {
            let file = folder.join(file);
            if file.exists() {
                return Self::new(read_text(&file)?, &file).map(Some);
            }
            template_in(config, name)
                .map(|source| Self::new(source.into(), &config.path))
                .transpose()
        };
        let Some(usual) = read("default", "chat_template.jinja")? else { return Ok(None) };
        let for_tools = read("tool_use", "additional_chat_templates/tool_use.jinja")?;
        Ok(Some(Self { for_tools: for_tools.map(Box::new), ..usual }))
    }

    pub fn source(&self) -> String {
        self.jinja.get_template(NAME).map(|chat| chat.source().to_owned()).unwrap_or_default()
    }

    /// With that of its template for tools.
    pub fn sources(&self) -> String {
        self.source() + &self.for_tools.as_ref().map(|other| other.source()).unwrap_or_default()
    }

    /// `path` is the file that has it.
    pub fn new(source: String, path: &Path) -> Result<Self> {
        let refuse = |cause: String| {
            Error::bad_file(path, format_args!("the chat template cannot be read: {cause}"))
        };
        if source.len() > MAX_SOURCE {
            return Err(refuse(format!("it has over {}", Size(MAX_SOURCE as u64))));
        }
        // A chain of operators is compiled by recursion, as deep as it is long.
        let thread = std::thread::Builder::new().stack_size(STACK_PER_BYTE * (source.len() + 1024));
        let compiling =
            thread.spawn(move || Self::compile(&source)).map_err(|error| Error::io(path, error))?;
        let compiled =
            compiling.join().map_err(|_| refuse("compiling it ended in a panic".into()))?;
        compiled.map_err(|error| refuse(error.to_string()))
    }

    fn compile(source: &str) -> Result<Self, minijinja::Error> {
        let mut jinja = jinja::environment()?;
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        // The generation tag marks the assistant's words for training, and adds nothing.
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            if let Ok(tag) = Regex::new(&format!(r"(\{{%[-+]?\s*){tag}(?=\s*[-+]?%\}})")) {
                source = tag.replace_all(&source, |found: &onig::Captures<'_>| {
                    [found.at(1).unwrap_or_default(), plain].concat()
                });
            }
        }
        jinja.add_template_owned(NAME, source)?;
        Ok(Self { jinja, for_tools: None })
    }

    pub fn render(&self, chat: Chat, special_tokens: &BTreeMap<String, String>) -> Result<String> {
        if let Some(other) = self.for_tools.as_ref().filter(|_| chat.tools.is_some()) {
            return other.render(chat, special_tokens);
        }
        let Chat { mut messages, variables: given, tools, continues, needs, images: _ } = chat;
        let is_read = |name: &&str| self.source().contains(name);
        if let Some((field, _)) = needs.iter().find(|(_, names)| !names.iter().any(is_read)) {
            bail!("{field} is not supported by this model's chat template");
        }
        let mut variables: BTreeMap<String, Json> =
            special_tokens.iter().map(|(name, token)| (name.clone(), token[..].into())).collect();
        variables.insert("documents".into(), Json::Null);
        variables.insert("tools".into(), tools.map(Arc::unwrap_or_clone).unwrap_or_default());
        variables.insert("add_generation_prompt".into(), (!continues).into());
        let is_reserved =
            |name: &&String| name.ends_with("_token") || RESERVED.contains(&name.as_str());
        if let Some(name) = given.keys().find(is_reserved) {
            bail!("chat_template_kwargs cannot set {}", quoted(name));
        }
        variables.extend(Arc::unwrap_or_clone(given));
        messages.iter_mut().for_each(alias_reasoning);
        let last = messages.last_mut().and_then(|last| last.get_mut("content"));
        if let Some(Json::String(content)) = last.filter(|_| continues) {
            *content += CUT_HERE;
        }
        variables.insert("messages".into(), messages.into());
        let text = self.write(&variables)?;
        if !continues {
            return Ok(text);
        }
        let lost =
            || bad_input!("the chat template leaves out the message that is to be continued");
        let (before, after) = text.split_at(text.rfind(CUT_HERE.trim_end()).ok_or_else(lost)?);
        // A template that has trimmed the mark would have trimmed the message.
        Ok(if after.starts_with(CUT_HERE) {
            before
        } else {
            before.trim_end_matches(jinja::is_space)
        }
        .to_owned())
    }

    fn write(&self, variables: &BTreeMap<String, Json>) -> Result<String> {
        let mut text = Bounded(Vec::new());
        let template = self.jinja.get_template(NAME);
        let rendered = template
            .and_then(|chat| chat.render_captured_to(Serde(variables), &mut text).map(drop));
        rendered.map(|()| String::from_utf8_lossy(&text.0).into_owned()).map_err(|error| {
            if error.kind() == ErrorKind::WriteFailure {
                let limit = Size(MAX_TEXT as u64);
                return bad_input!("the chat comes to more than {limit}");
            }
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            let cause = format!("{:?}", shortened(&cause, 300));
            bad_input!("the chat template refuses these messages: {cause}")
        })
    }
}

/// Templates know a message's reasoning under several names.
fn alias_reasoning(message: &mut Json) {
    let names = ["reasoning_content", "thinking", "reasoning"];
    if let Some(reasoning) = names.iter().find_map(|name| message.get(name).cloned()) {
        if message.get("thinking").is_none() {
            message["thinking"] = reasoning.clone();
        }
        message["reasoning_content"] = reasoning;
    }
}

/// A config has one template, or a list of named ones.
fn template_in<'a>(config: &'a JsonFile, name: &str) -> Option<&'a str> {
    match config.fields.get("chat_template")? {
        Json::Array(named) => named.iter().find(|one| one["name"] == name)?["template"].as_str(),
        only => only.as_str().filter(|_| name == "default"),
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(MAX_TEXT - self.0.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
