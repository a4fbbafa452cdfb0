//! JSON whose lists are made as they are written, so that a large reply is never a tree.

use std::borrow::Cow;

use berth_core::{error::Result, memory::Permit};
use serde_json::Value;

use crate::{Encoded, writer::Writer};

pub enum Json<'a> {
    Value(Value),
    Object(Vec<(Cow<'static, str>, Self)>),
    List(Box<dyn Iterator<Item = Self> + 'a>),
}

impl From<Value> for Json<'_> {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl<'a> Json<'a> {
    pub fn list(items: impl Iterator<Item: Into<Self> + 'a> + 'a) -> Self {
        Self::List(Box::new(items.map(Into::into)))
    }

    pub fn object(key: &'static str, item: impl Into<Self>) -> Self {
        Self::Object(vec![(key.into(), item.into())])
    }

    /// Adds a field at the end of an object.
    pub fn with(self, key: &'static str, item: impl Into<Self>) -> Self {
        let mut entries = match self {
            Self::Object(entries) => entries,
            Self::Value(Value::Object(fields)) => {
                fields.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
            }
            _ => Vec::new(),
        };
        entries.push((key.into(), item.into()));
        Self::Object(entries)
    }

    pub fn encode(self, memory: &Permit) -> Result<Encoded> {
        let mut writer = Writer::new(memory);
        self.write(&mut writer);
        writer.finish()
    }

    fn write(self, writer: &mut Writer<'_>) {
        match self {
            Self::Value(value) => writer.json(value),
            Self::List(items) => writer.array(items, |writer, item| item.write(writer)),
            Self::Object(entries) => writer.object(entries, |writer, item| item.write(writer)),
        }
    }

    pub fn into_value(self) -> Value {
        match self {
            Self::Value(value) => value,
            Self::List(items) => items.map(Self::into_value).collect(),
            Self::Object(entries) => {
                entries.into_iter().map(|(key, item)| (key, item.into_value())).collect()
            }
        }
    }
}
