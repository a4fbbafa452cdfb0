//! How a step's input, or the answer, is put together: any value, in which `"$step.key"` stands
//! for what is there, and `${step.key}` for its text within other text.

use std::fmt;

use berth_core::{
    error::{Error, Kind, Place, Result},
    memory::Permit,
};
use serde_json::Value;

use super::Datum;

/// What references call the request.
pub const INPUT: &str = "input";
/// Far above any prompt, and far below what repeating a large input could come to.
const MAX_TEXT: usize = 64 << 20;

#[derive(Clone)]
pub struct Reference {
    pub source: String,
    pub path: Vec<String>,
}

#[derive(Clone)]
pub enum Template {
    Fixed(Value),
    Reference(Reference),
    /// Its pieces, one after another.
    Text(Vec<Template>),
    List(Vec<Template>),
    Map(Vec<(String, Template)>),
}

pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|letter| letter.is_alphanumeric() || "-_".contains(letter))
}

impl Reference {
    fn read(text: &str) -> Option<Self> {
        let mut parts = text.split('.').map(str::to_owned);
        let source = parts.next().filter(|source| is_name(source))?;
        let path = Vec::from_iter(parts);
        path.iter().all(|key| !key.is_empty()).then_some(Self { source, path })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "${}", self.source)?;
        self.path.iter().try_for_each(|key| write!(formatter, ".{key}"))
    }
}

impl Template {
    pub fn whole(source: &str) -> Self {
        Self::Reference(Reference { source: source.to_owned(), path: Vec::new() })
    }

    pub fn read(value: Value) -> Result<Self, String> {
        Ok(match value {
            Value::String(text) => Self::of_text(&text)?,
            Value::Array(items) => {
                Self::List(items.into_iter().map(Self::read).collect::<Result<_, _>>()?)
            }
            Value::Object(entries) => {
                let entries = entries.into_iter().map(|(key, value)| Ok((key, Self::read(value)?)));
                Self::Map(entries.collect::<Result<_, String>>()?)
            }
            other => Self::Fixed(other),
        })
    }

    fn of_text(text: &str) -> Result<Self, String> {
        let whole = text.strip_prefix('$').filter(|rest| !rest.contains(char::is_whitespace));
        if let Some(reference) = whole.and_then(Reference::read) {
            return Ok(Self::Reference(reference));
        }
        let mut pieces = Vec::new();
        let mut plain = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('$') {
            plain.push_str(before);
            if let Some(after) = after.strip_prefix('$') {
                plain.push('$');
                rest = after;
                continue;
            }
            let braced = after.strip_prefix('{').and_then(|inside| inside.split_once('}'));
            let found = braced.and_then(|(inside, after)| Some((Reference::read(inside)?, after)));
            let (reference, after) = found.ok_or_else(|| {
                format!("in {text:?}, write ${{step.key}} for a value, and $$ for a dollar sign")
            })?;
            pieces.push(Self::Fixed(std::mem::take(&mut plain).into()));
            pieces.push(Self::Reference(reference));
            rest = after;
        }
        let last = Self::Fixed((plain + rest).into());
        Ok(if pieces.is_empty() { last } else { Self::Text([pieces, vec![last]].concat()) })
    }

    pub fn references(&self) -> Vec<&Reference> {
        match self {
            Self::Fixed(_) => Vec::new(),
            Self::Reference(reference) => vec![reference],
            Self::Text(items) | Self::List(items) => {
                items.iter().flat_map(Self::references).collect()
            }
            Self::Map(entries) => entries.iter().flat_map(|(_, item)| item.references()).collect(),
        }
    }

    /// Whether some of it is text, so that it cannot be tensors.
    pub fn has_text(&self) -> bool {
        match self {
            Self::Fixed(value) => value.is_string(),
            Self::Reference(_) => false,
            Self::Text(_) => true,
            Self::List(items) => items.iter().any(Self::has_text),
            Self::Map(entries) => entries.iter().any(|(_, item)| item.has_text()),
        }
    }

    /// `known` has every source that it names.
    pub fn fill(&self, known: &[(String, Datum)], memory: &Permit) -> Result<Datum> {
        Ok(match self {
            Self::Fixed(value) => Datum::json(value.clone()),
            Self::Reference(reference) => {
                let source = known.iter().find(|(name, _)| *name == reference.source);
                let found = source.ok_or_else(Error::dropped)?.1.select(&reference.path);
                // Only the input is the caller's doing.
                let kind = if reference.source == INPUT { Kind::BadInput } else { Kind::Internal };
                found.map_err(|error| {
                    error.at(Place::Named(reference.to_string())).with_kind(kind)
                })?
            }
            Self::Text(pieces) => {
                let mut text = String::new();
                for piece in pieces {
                    text += &piece.fill(known, memory)?.to_text(memory)?;
                    if text.len() > MAX_TEXT {
                        return Err(Error::new(Kind::TooLarge, "its text would pass 64MB"));
                    }
                }
                Datum::json(text)
            }
            Self::List(items) => Datum::List(
                items.iter().map(|item| item.fill(known, memory)).collect::<Result<_>>()?,
            ),
            Self::Map(entries) => {
                let entries =
                    entries.iter().map(|(key, item)| Ok((key.clone(), item.fill(known, memory)?)));
                Datum::Map(entries.collect::<Result<_>>()?)
            }
        })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(Value::String(text)) => formatter.write_str(text),
            Self::Fixed(value) => value.fmt(formatter),
            Self::Reference(reference) => reference.fmt(formatter),
            Self::Text(pieces) => pieces.iter().try_for_each(|piece| piece.fmt(formatter)),
            Self::List(_) | Self::Map(_) => formatter.write_str("…"),
        }
    }
}
