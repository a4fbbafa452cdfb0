//! Chat templates, rendered as transformers renders them.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::Path,
};

use berth_core::{
    bad_input, bail,
    error::{Error, Result, quoted, shortened},
    generation::Chat,
    units::Size,
};
use minijinja::{
    Environment, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde_json::Value as Json;

use crate::json_file::{JsonFile, read_text};

const NAME: &str = "chat";
/// Enough for tens of thousands of messages.
const MAX_INSTRUCTIONS: u64 = 20_000_000;
const MAX_TEXT: usize = 64 << 20;

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn read(folder: &Path, config: &JsonFile) -> Result<Option<Self>> {
        let file = folder.join("chat_template.jinja");
        let (source, path) = if file.exists() {
            (read_text(&file)?, &file)
        } else {
            let Some(source) = template_in(config) else { return Ok(None) };
            (source.to_owned(), &config.path)
        };
        Self::compile(&source).map(Some).map_err(|error| {
            Error::bad_file(path, format_args!("the chat template cannot be read: {error}"))
        })
    }

    fn compile(source: &str) -> Result<Self, minijinja::Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(MAX_INSTRUCTIONS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_function("raise_exception", |message: String| Err::<String, _>(failed(message)));
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(failed)
        });
        // The generation tag marks the assistant's words for training, and adds nothing.
        let mut source = source.replace("\r\n", "\n");
        for opening in ["{% ", "{%- "] {
            for (tag, plain) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
                source = source.replace(&format!("{opening}{tag}"), &format!("{opening}{plain}"));
            }
        }
        jinja.add_template_owned(NAME, source)?;
        Ok(Self(jinja))
    }

    pub fn render(&self, chat: Chat, special_tokens: &BTreeMap<String, String>) -> Result<String> {
        let mut variables: BTreeMap<String, Json> =
            special_tokens.iter().map(|(name, token)| (name.clone(), token[..].into())).collect();
        variables.extend(["tools", "documents"].map(|name| (name.to_owned(), Json::Null)));
        variables.insert("add_generation_prompt".into(), true.into());
        let is_reserved = |name: &&String| name.ends_with("_token") || *name == "tools";
        if let Some(name) = chat.variables.keys().find(is_reserved) {
            let name = quoted(name);
            bail!("chat_template_kwargs cannot set {name}");
        }
        variables.extend(chat.variables);
        variables.insert("messages".into(), chat.messages.into());
        let mut text = Bounded(Vec::new());
        let template = self.0.get_template(NAME);
        let rendered = template
            .and_then(|chat| chat.render_captured_to(Serde(&variables), &mut text).map(drop));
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

/// A config has one template, or a list of named ones.
fn template_in(config: &JsonFile) -> Option<&str> {
    match config.fields.get("chat_template")? {
        Json::Array(named) => {
            named.iter().find(|one| one["name"] == "default")?["template"].as_str()
        }
        only => only.as_str(),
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

fn failed(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// As Python's `json.dumps` lays it out, with no escaping for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    fn write(value: &Json, indent: Option<usize>, depth: usize) -> String {
        let below = |item| write(item, indent, depth + 1);
        let (items, [open, close]): (Vec<String>, _) = match value {
            Json::Array(items) => (items.iter().map(below).collect(), ['[', ']']),
            Json::Object(fields) => {
                let field = |(key, item): (&String, _)| {
                    format!("{}: {}", Json::from(&key[..]), below(item))
                };
                (fields.iter().map(field).collect(), ['{', '}'])
            }
            plain => return plain.to_string(),
        };
        match indent.filter(|_| !items.is_empty()) {
            Some(width) => {
                let [inner, outer] = [depth + 1, depth].map(|depth| " ".repeat(width * depth));
                format!("{open}\n{inner}{}\n{outer}{close}", items.join(&format!(",\n{inner}")))
            }
            None => format!("{open}{}{close}", items.join(", ")),
        }
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(16));
    _ = options.get::<Option<bool>>("ensure_ascii")?;
    Ok(write(&serde_json::to_value(value).map_err(failed)?, indent, 0))
}
