//! The narrowest type that holds every one of some JSON values.

use serde_json::Value;

#[derive(Clone, Default, PartialEq)]
pub enum Kind {
    /// Only nulls have been seen.
    #[default]
    Unknown,
    Bool,
    Integer,
    Float,
    Text,
    /// The flag says that each has had exactly one item.
    List(Box<Kind>, bool),
    Object(Vec<(String, Kind)>),
    /// They have nothing in common.
    Mixed,
}

impl Kind {
    pub fn widen(&mut self, value: &Value) {
        if *self == Self::Unknown {
            *self = match value {
                Value::Null => return,
                Value::Bool(_) => Self::Bool,
                Value::Number(_) => Self::Integer,
                Value::String(_) => Self::Text,
                Value::Array(_) => Self::List(Box::default(), true),
                Value::Object(fields) => {
                    Self::Object(fields.keys().map(|key| (key.clone(), Self::Unknown)).collect())
                }
            };
        }
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Bool, Value::Bool(_)) | (Self::Text, Value::String(_)) => {}
            (Self::Integer, _) if value.is_i64() => {}
            (Self::Integer | Self::Float, _) if value.is_f64() || value.is_i64() => {
                *self = Self::Float
            }
            (Self::List(item, is_single), Value::Array(items)) => {
                *is_single &= items.len() == 1;
                // A null in a list stands for NaN.
                let nan = Value::from(0.5);
                items.iter().for_each(|each| item.widen(if each.is_null() { &nan } else { each }));
            }
            (Self::Object(known), Value::Object(fields))
                if known.len() == fields.len()
                    && known.iter().all(|(key, _)| fields.contains_key(key)) =>
            {
                known.iter_mut().for_each(|(key, kind)| kind.widen(&fields[&*key]))
            }
            _ => *self = Self::Mixed,
        }
    }

    /// What it holds within its lists, and how deep they are.
    pub fn innermost(&self) -> (&Self, usize) {
        match self {
            Self::List(item, _) => {
                let (kind, depth) = item.innermost();
                (kind, depth + 1)
            }
            other => (other, 0),
        }
    }
}
