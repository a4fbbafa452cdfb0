//! The ways in which a part's text becomes a value.

use std::{collections::HashMap, sync::LazyLock};

use regex_automata::meta::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::delimiter::{groups, regex};

/// As a template has it.
#[derive(Deserialize, Default, Clone)]
#[serde(default, deny_unknown_fields)]
pub struct Described {
    pub name: Option<String>,
    pub args: Arguments,
}

#[derive(Deserialize, Default, Clone)]
#[serde(default, deny_unknown_fields)]
pub struct Arguments {
    strip: Option<bool>,
    unquoted_keys: bool,
    string_delims: Vec<[String; 2]>,
    allow_non_json: bool,
    tag_pattern: Option<String>,
    merge_duplicates: bool,
    line_sep: Option<String>,
    kv_sep: Option<String>,
    value_parser: Option<Box<Described>>,
    value_parser_by: Option<ByGroup>,
}

#[derive(Deserialize, Clone)]
struct ByGroup {
    group: String,
    parsers: HashMap<String, Described>,
}

pub struct Content {
    kind: Kind,
    arguments: Arguments,
    /// For the values within it, unless one of `by_group` is.
    inner: Option<Box<Self>>,
    by_group: HashMap<String, Self>,
}

enum Kind {
    Text,
    Number,
    Bool,
    /// With what finds its strings, and its bare keys.
    Json(Regex),
    Tags(Regex),
    Lines,
    PythonCalls,
}

#[derive(PartialEq, Eq)]
pub enum Unreadable {
    /// It stops within a string, so what closed it may be only that string's text.
    Unfinished,
    Wrong,
}

const STRING: &str = r#""(?:\\.|[^"\\])*""#;

impl Content {
    pub fn new(Described { name, args: arguments }: Described) -> Result<Self, String> {
        let kind = match name.as_deref().unwrap_or("text") {
            "text" => Kind::Text,
            "int" | "float" => Kind::Number,
            "bool" => Kind::Bool,
            "json" => {
                let delimited = arguments.string_delims.iter().map(|ends| {
                    let [open, close] = ends.each_ref().map(|end| regex_syntax::escape(end));
                    format!("|{open}(.*?){close}")
                });
                let delimited: String = delimited.collect();
                Kind::Json(regex(&format!(
                    r#"{STRING}|([A-Za-z_$\x80-\xff][\w.$\x80-\xff-]*)\s*:{delimited}"#
                ))?)
            }
            "xml-inline" => {
                Kind::Tags(regex(arguments.tag_pattern.as_ref().ok_or("tag_pattern is missing")?)?)
            }
            "kv-lines" => Kind::Lines,
            "python-call-list" => Kind::PythonCalls,
            other => return Err(format!("the content {other} is not implemented")),
        };
        let inner = arguments.value_parser.clone().map(|inner| Self::new(*inner).map(Box::new));
        let others = arguments.value_parser_by.iter().flat_map(|by| by.parsers.clone());
        let by_group = others.map(|(text, inner)| Ok((text, Self::new(inner)?)));
        Ok(Self {
            kind,
            inner: inner.transpose()?,
            by_group: by_group.collect::<Result<_, String>>()?,
            arguments,
        })
    }

    /// Whether its own syntax tells a string from a number.
    pub fn is_typed(&self) -> bool {
        matches!(self.kind, Kind::Json(_) | Kind::PythonCalls) || !self.by_group.is_empty()
    }

    fn stripped<'a>(&self, text: &'a str) -> &'a str {
        if self.arguments.strip == Some(false) { text } else { text.trim() }
    }

    pub fn parse(&self, text: &str) -> Result<Value, Unreadable> {
        match &self.kind {
            Kind::Text => Ok(self.stripped(text).into()),
            Kind::Number => text.trim().parse().map(Value::Number).or(Err(Unreadable::Wrong)),
            Kind::Bool => Ok(["true", "1"].contains(&&text.trim().to_lowercase()[..]).into()),
            Kind::Json(pieces) => match parse_json(&self.standard_json(pieces, text)) {
                Err(_) if self.arguments.allow_non_json => Ok(self.stripped(text).into()),
                parsed => parsed,
            },
            Kind::Tags(tag) => self.parse_tags(tag, text),
            Kind::Lines => {
                let lines = text.split(self.arguments.line_sep.as_deref().unwrap_or("\n"));
                let separator = self.arguments.kv_sep.as_deref().unwrap_or(":");
                let entry = |(key, value)| {
                    let value = parse_with(self.inner.as_deref(), self.stripped(value))?;
                    Ok((self.stripped(key).to_owned(), value))
                };
                lines.filter_map(|line| line.split_once(separator)).map(entry).collect()
            }
            Kind::PythonCalls => parse_json(&python_as_json(text)),
        }
    }

    fn standard_json(&self, pieces: &Regex, text: &str) -> String {
        rewrite(pieces, text, |group, own| match group {
            1 if self.arguments.unquoted_keys => Some(format!("\"{own}\":")),
            1 => None,
            _ => Some(Value::from(own).to_string()),
        })
    }

    fn parse_tags(&self, tag: &Regex, text: &str) -> Result<Value, Unreadable> {
        let mut all: Map<String, Value> = Map::new();
        for found in groups(tag, text) {
            let group = |name: &str| found.get(name).and_then(Value::as_str);
            let chooser = self.arguments.value_parser_by.as_ref().and_then(|by| group(&by.group));
            let inner = chooser.and_then(|text| self.by_group.get(text)).or(self.inner.as_deref());
            let value = parse_with(inner, group("value").unwrap_or_default())?;
            let values = all
                .entry(group("key").ok_or(Unreadable::Wrong)?)
                .or_insert(Vec::<Value>::new().into());
            if let Value::Array(values) = values {
                if !self.arguments.merge_duplicates {
                    values.clear();
                }
                values.push(value);
            }
        }
        // A call that is cut short would otherwise pass for one with fewer arguments.
        let rest = text.get(tag.find_iter(text).last().map_or(0, |found| found.end())..);
        if rest.is_some_and(|rest| {
            rest.trim_start().starts_with('<') && !rest.trim_start().starts_with("</")
        }) {
            return Err(Unreadable::Unfinished);
        }
        for values in all.values_mut().filter(|values| values.get(1).is_none()) {
            *values = values[0].take();
        }
        Ok(all.into())
    }
}

fn parse_with(content: Option<&Content>, text: &str) -> Result<Value, Unreadable> {
    content.map_or(Ok(text.into()), |content| content.parse(text))
}

fn parse_json(text: &str) -> Result<Value, Unreadable> {
    serde_json::from_str(text).map_err(|_| {
        // Only within a string, or after its backslash, are these letters no error.
        let longer = serde_json::from_str::<serde::de::IgnoredAny>(&format!("{text}nn"));
        if longer.is_err_and(|error| error.is_eof()) {
            Unreadable::Unfinished
        } else {
            Unreadable::Wrong
        }
    })
}

/// `change` is given the number and the text of a match's group. `None` leaves the match.
fn rewrite(pieces: &Regex, text: &str, change: impl Fn(usize, &str) -> Option<String>) -> String {
    let mut changed = String::new();
    let mut done = 0;
    for found in pieces.captures_iter(text) {
        let mut groups =
            found.iter().enumerate().filter_map(|(group, span)| Some((group, span?.range())));
        if let (Some((_, whole)), Some((group, own))) = (groups.next(), groups.next())
            && let Some(before) = text.get(done..whole.start)
            && let Some(new) = text.get(own).and_then(|own| change(group, own))
        {
            changed.extend([before, &new]);
            done = whole.end;
        }
    }
    changed + text.get(done..).unwrap_or_default()
}

/// `[f(a='b')]` becomes `[{"name": "f", "arguments": {"a": "b"}}]`.
fn python_as_json(text: &str) -> String {
    static PIECES: LazyLock<Option<[Regex; 2]>> = LazyLock::new(|| {
        let name = r"[A-Za-z_][\w.-]*";
        let strings = r#""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'"#;
        let all = format!(r"{strings}|({name})\s*\(|({name})\s*=|(\))|(True|False|None)");
        Some([regex(&all).ok()?, regex(r#"\\(')|(")|\\."#).ok()?])
    });
    let Some([pieces, quotes]) = &*PIECES else { return String::new() };
    rewrite(pieces, text, |group, own| {
        Some(match group {
            1 | 2 => {
                let escape = |_, quote: &str| Some(quote.replace('"', "\\\""));
                format!("\"{}\"", rewrite(quotes, own, escape))
            }
            3 => format!(r#"{{"name": "{own}", "arguments": {{"#),
            4 => format!("\"{own}\":"),
            5 => "}}".into(),
            _ if own == "None" => "null".into(),
            _ => own.to_lowercase(),
        })
    })
}
