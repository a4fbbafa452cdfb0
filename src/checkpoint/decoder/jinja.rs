//! Where transformers' Jinja, with Python's methods and formats, differs from minijinja.

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, ValueKind, from_args},
};
use serde_json::Value as Json;

/// Enough for tens of thousands of messages.
const MAX_INSTRUCTIONS: u64 = 20_000_000;
const MAX_WIDTH: usize = 1 << 16;
const MAX_INDENT: usize = 32;

type Result<T> = std::result::Result<T, Error>;

pub fn environment() -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(MAX_INSTRUCTIONS));
    jinja.set_unknown_method_callback(call_method);
    jinja.set_formatter(|output, _, value| Ok(output.write_str(&as_text(value))?));
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("string", |value: &Value| as_text(value));
    jinja.add_filter("trim", |value: &Value, letters: Option<&str>| {
        as_text(value).trim_matches(|letter| is_stripped(letter, letters)).to_owned()
    });
    jinja.add_filter("indent", indent);
    jinja.add_filter("wordcount", |text: &str| {
        let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        words.filter(|word| !word.is_empty()).count()
    });
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined)
    });
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failed(message)));
    jinja.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(failed)
    });
    Ok(jinja)
}

fn failed(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's white space has four separators more than Unicode's.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

fn is_stripped(letter: char, letters: Option<&str>) -> bool {
    letters.map_or(is_space(letter), |letters| letters.contains(letter))
}

fn as_text(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.kind() == ValueKind::Number && !value.is_integer() => {
            float_text(number)
        }
        _ => value.to_string(),
    }
}

/// Python gives an exponent its sign and two digits.
fn float_text(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.to_lowercase(),
    }
}

fn call_method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    let own = match value.as_str() {
        Some(text) => string_method(text, name, arguments)?,
        None if value.kind() == ValueKind::Seq && name == "index" => {
            let (wanted,): (Value,) = from_args(arguments)?;
            let index = value.try_iter()?.position(|item| item == wanted);
            Some(index.ok_or_else(|| failed("the item is not in the list"))?.into())
        }
        None => (name == "copy").then(|| value.clone()),
    };
    own.map_or_else(
        || minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
        Ok,
    )
}

fn string_method(text: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
    let part = || from_args::<(&str,)>(arguments).map(|(part,)| part);
    let position = |at: Option<usize>| at.map(|at| text[..at].chars().count() as i64);
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" => {
            let (letters,): (Option<&str>,) = from_args(arguments)?;
            let strips = |letter| is_stripped(letter, letters);
            let text = if name == "rstrip" { text } else { text.trim_start_matches(strips) };
            if name == "lstrip" { text } else { text.trim_end_matches(strips) }.into()
        }
        "split" if arguments.is_empty() => {
            Value::from_iter(text.split(is_space).filter(|word| !word.is_empty()))
        }
        "splitlines" if arguments.is_empty() => Value::from_iter(lines(text)),
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let mark = part()?;
            let halves =
                if name == "partition" { text.split_once(mark) } else { text.rsplit_once(mark) };
            let missing = if name == "partition" { [text, "", ""] } else { ["", "", text] };
            Value::from_iter(halves.map_or(missing, |(before, after)| [before, mark, after]))
        }
        "rsplit" => {
            let (mark, most): (Option<&str>, Option<i64>) = from_args(arguments)?;
            let count = most
                .and_then(|most| usize::try_from(most).ok())
                .map_or(usize::MAX, |most| most + 1);
            let parts = match mark {
                Some(mark) => Vec::from_iter(text.rsplitn(count, mark)),
                None => last_words(text, count),
            };
            Value::from_iter(parts.into_iter().rev())
        }
        "find" | "index" if arguments.len() == 1 => match position(text.find(part()?)) {
            None if name == "index" => return Err(failed("the substring is not found")),
            found => found.unwrap_or(-1).into(),
        },
        "rfind" if arguments.len() == 1 => position(text.rfind(part()?)).unwrap_or(-1).into(),
        "ljust" | "rjust" | "zfill" => {
            let (width, fill): (usize, Option<&str>) = from_args(arguments)?;
            let fill = fill.unwrap_or(if name == "zfill" { "0" } else { " " });
            let padding = fill.repeat(width.min(MAX_WIDTH).saturating_sub(text.chars().count()));
            let signs = usize::from(name == "zfill" && text.starts_with(['+', '-']));
            let (before, after) = text.split_at(if name == "ljust" { text.len() } else { signs });
            [before, &padding, after].concat().into()
        }
        _ => return Ok(None),
    }))
}

/// Python ends a line at more letters than Rust does.
fn lines(text: &str) -> Vec<String> {
    let ends =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    text.replace("\r\n", "\n").split_terminator(ends).map(str::to_owned).collect()
}

fn indent(text: &str, width: Option<Value>, first: Option<bool>, named: Kwargs) -> Result<String> {
    let width = named.get::<Option<Value>>("width")?.or(width).unwrap_or(4.into());
    let spaces = width.as_usize().map(|count| " ".repeat(count.min(MAX_INDENT)));
    let start = spaces.unwrap_or_else(|| width.to_string());
    let indents_first = named.get::<Option<bool>>("first")?.or(first).unwrap_or(false);
    let indents_blank = named.get::<Option<bool>>("blank")?.unwrap_or(false);
    let indented = |(index, line): (usize, String)| {
        let is_indented =
            if index == 0 { indents_first } else { indents_blank || !line.is_empty() };
        if is_indented { start.clone() + &line } else { line }
    };
    Ok(Vec::from_iter(lines(&format!("{text}\n")).into_iter().enumerate().map(indented)).join("\n"))
}

/// From the end, and the last of `count` has all that is left.
fn last_words(mut text: &str, count: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = text.trim_end_matches(is_space);
        let split = text.rsplit_once(is_space).filter(|_| words.len() + 1 < count);
        let Some((rest, word)) = split else {
            words.extend((!text.is_empty()).then_some(text));
            return words;
        };
        words.push(word);
        text = rest;
    }
}

/// The arguments of Python's `json.dumps`.
struct Layout {
    is_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sorts_keys: bool,
}

fn to_json(
    value: &Value,
    first: Option<Value>,
    second: Option<Value>,
    named: Kwargs,
) -> Result<String> {
    let positional = [first, second];
    let argument = |index: usize, name| -> Result<Value> {
        Ok(named
            .get::<Option<Value>>(name)?
            .or(positional.get(index).cloned().flatten())
            .unwrap_or_default())
    };
    let indent = argument(1, "indent")?;
    let indent = indent
        .as_usize()
        .map(|width| " ".repeat(width.min(MAX_INDENT)))
        .or(indent.as_str().map(str::to_owned));
    let separators = argument(2, "separators")?;
    let separator = |index, usual: &str| {
        let given = separators.get_item_by_index(index).unwrap_or_default();
        given.as_str().unwrap_or(usual).to_owned()
    };
    let layout = Layout {
        is_ascii: argument(0, "ensure_ascii")?.is_true(),
        comma: separator(0, if indent.is_some() { "," } else { ", " }),
        colon: separator(1, ": "),
        sorts_keys: argument(3, "sort_keys")?.is_true(),
        indent,
    };
    named.assert_all_used()?;
    Ok(layout.write(&serde_json::to_value(value).map_err(failed)?, 0))
}

impl Layout {
    fn write(&self, value: &Json, depth: usize) -> String {
        let below = |item| self.write(item, depth + 1);
        let (items, [open, close]): (Vec<String>, _) = match value {
            Json::Array(items) => (items.iter().map(below).collect(), ['[', ']']),
            Json::Object(fields) => {
                let mut fields = Vec::from_iter(fields);
                if self.sorts_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                let field =
                    |(key, item): (&String, _)| self.string(key) + &self.colon + &below(item);
                (fields.into_iter().map(field).collect(), ['{', '}'])
            }
            Json::String(text) => return self.string(text),
            Json::Number(number) if number.is_f64() => {
                return float_text(number.as_f64().unwrap_or(0.0));
            }
            plain => return plain.to_string(),
        };
        let line = |depth| {
            self.indent
                .as_ref()
                .filter(|_| !items.is_empty())
                .map(|indent| format!("\n{}", indent.repeat(depth)))
        };
        let [inner, outer] = [depth + 1, depth].map(|depth| line(depth).unwrap_or_default());
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.is_ascii {
            return quoted;
        }
        let escaped = |unit: u16| {
            if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
        };
        quoted.encode_utf16().map(escaped).collect()
    }
}
