//! One column of a file of answers: values, or lists of them to one depth.

use std::sync::Arc;

use berth_core::tensor::{Datatype, Element, HostTensor};
use parquet::{
    basic::{LogicalType, Repetition, Type as Physical},
    errors::Result,
    schema::types::{Type, TypePtr},
};
use serde_json::Value;

use super::{
    column::{Column, Values, repetitions_of},
    kind::Kind,
};
use crate::json_text::as_text;

pub struct Output {
    pub name: String,
    physical: Physical,
    logical: Option<LogicalType>,
    depth: usize,
    column: Column,
}

impl Output {
    fn new(name: &str, physical: Physical, logical: Option<LogicalType>, depth: usize) -> Self {
        Self { name: name.to_owned(), physical, logical, depth, column: Column::new(physical) }
    }

    /// What fits no other type is kept as JSON. `is_narrow` says that floats have 32 bits.
    pub fn for_json(name: &str, kind: &Kind, is_narrow: bool) -> Self {
        match kind.innermost() {
            (Kind::Bool, depth) => Self::new(name, Physical::BOOLEAN, None, depth),
            (Kind::Integer, depth) => Self::new(name, Physical::INT64, None, depth),
            (Kind::Float, depth @ 1..) if is_narrow => {
                Self::new(name, Physical::FLOAT, None, depth)
            }
            (Kind::Float, depth) => Self::new(name, Physical::DOUBLE, None, depth),
            (kind, depth) => {
                let depth = if *kind == Kind::Text { depth } else { 0 };
                Self::new(name, Physical::BYTE_ARRAY, Some(LogicalType::String), depth)
            }
        }
    }

    pub fn for_tensor(name: &str, datatype: Datatype, depth: usize) -> Self {
        let (physical, logical) = match datatype {
            Datatype::Bool => (Physical::BOOLEAN, None),
            Datatype::Fp64 => (Physical::DOUBLE, None),
            Datatype::Uint64 => (Physical::INT64, Some(LogicalType::integer(64, false))),
            _ if datatype.is_float() => (Physical::FLOAT, None),
            _ => (Physical::INT64, None),
        };
        Self::new(name, physical, logical, depth)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (self.physical, &self.logical, self.depth) == (other.physical, &other.logical, other.depth)
    }

    /// Only the column itself can be null.
    pub fn field(&self) -> Result<TypePtr> {
        let place = |depth: usize| match depth {
            0 => (self.name.as_str(), Repetition::OPTIONAL),
            _ => ("element", Repetition::REQUIRED),
        };
        let (name, repetition) = place(self.depth);
        let leaf = Type::primitive_type_builder(name, self.physical).with_repetition(repetition);
        let mut field = Arc::new(leaf.with_logical_type(self.logical.clone()).build()?);
        for (name, repetition) in (0..self.depth).rev().map(place) {
            let items = Type::group_type_builder("list").with_repetition(Repetition::REPEATED);
            let items = Arc::new(items.with_fields(vec![field]).build()?);
            let list = Type::group_type_builder(name).with_logical_type(Some(LogicalType::List));
            field = Arc::new(list.with_repetition(repetition).with_fields(vec![items]).build()?);
        }
        Ok(field)
    }

    /// The rows so far.
    pub fn take(&mut self) -> Column {
        std::mem::replace(&mut self.column, Column::new(self.physical))
    }

    fn place(&mut self, definition: usize, repetition: usize) {
        self.column.definitions.push(definition as i16);
        self.column.repetitions.extend((self.depth > 0).then_some(repetition as i16));
    }

    pub fn push_json(&mut self, value: &Value) {
        if value.is_null() { self.place(0, 0) } else { self.push_within(value, 0, 0) }
    }

    fn push_within(&mut self, value: &Value, depth: usize, repetition: usize) {
        if depth < self.depth {
            let items = value.as_array().map_or(&[][..], Vec::as_slice);
            if items.is_empty() {
                self.place(1 + depth, repetition);
            }
            for (index, item) in items.iter().enumerate() {
                self.push_within(item, depth + 1, if index == 0 { repetition } else { depth + 1 });
            }
            return;
        }
        self.place(1 + depth, repetition);
        let number = value.as_f64().unwrap_or(f64::NAN);
        match &mut self.column.values {
            Values::Bool(all) => all.push(value == true),
            Values::Int64(all) => all.push(value.as_i64().unwrap_or_default()),
            Values::Float(all) => all.push(number as f32),
            Values::Double(all) => all.push(number),
            Values::Bytes(all) => all.push(as_text(value).into_bytes().into()),
            Values::Int32(_) | Values::Int96(_) | Values::Fixed(_) => {}
        }
    }

    pub fn push_tensor(&mut self, tensor: &HostTensor) {
        let shape = tensor.row_shape();
        let filled = shape.iter().take_while(|&&length| length > 0).count();
        let levels = repetitions_of(&shape[..filled]);
        let rows = tensor.rows().unwrap_or(1);
        let Column { values, definitions, repetitions } = &mut self.column;
        definitions.extend(std::iter::repeat_n(1 + filled as i16, rows * levels.len()));
        if self.depth > 0 {
            repetitions.extend(levels.repeat(rows));
        }
        let numbers = tensor.elements().map(Element::as_f64);
        match values {
            Values::Float(all) if tensor.datatype() == Datatype::Fp32 => {
                all.extend(tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes))
            }
            Values::Float(all) => all.extend(numbers.map(|number| number as f32)),
            Values::Double(all) => all.extend(numbers),
            Values::Bool(all) => all.extend(numbers.map(|number| number != 0.0)),
            Values::Int64(all) => all.extend(tensor.elements().map(|element| match element {
                Element::Integer(whole) => whole as i64,
                other => other.as_f64() as i64,
            })),
            Values::Int32(_) | Values::Int96(_) | Values::Bytes(_) | Values::Fixed(_) => {}
        }
    }
}
