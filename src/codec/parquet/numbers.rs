//! Parquet's columns of numbers as tensors, with no text between.

use std::ops::Range;

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
    infer::{Form, Input, Values as Tensor},
    tensor::{Datatype, Element, HostTensor},
};
use parquet::{
    basic::{ConvertedType, LogicalType, Type as Physical},
    schema::types::{ColumnDescPtr, ColumnDescriptor},
};

use super::column::{Column, Values, repetitions_of};
use crate::{Decoded, Hints, numbers::Numbers};

/// So many rows are turned from columns at a time, which stay in the CPU's cache.
const BLOCK: usize = 128;

/// Some rows of a file's input columns.
pub struct Batch {
    columns: Vec<Numeric>,
    /// Each column is one of the model's inputs. Otherwise they are joined, in order.
    are_named: bool,
    row_size: usize,
}

struct Numeric {
    description: ColumnDescPtr,
    column: Column,
    /// The levels and the values before each row, and after the last. `None` if each is one value.
    starts: Option<Vec<(usize, usize)>>,
}

/// The values of some rows, which all have one shape.
struct Span<'a> {
    numeric: &'a Numeric,
    start: usize,
    shape: Vec<usize>,
    width: usize,
}

/// Dates and times are stored as numbers, and are none.
pub fn is_numeric(column: &ColumnDescriptor) -> bool {
    use ConvertedType as Converted;
    let is_time = matches!(
        column.logical_type_ref(),
        Some(LogicalType::Date | LogicalType::Time(_) | LogicalType::Timestamp(_))
    ) || [Converted::DATE, Converted::TIMESTAMP_MILLIS, Converted::TIMESTAMP_MICROS]
        .contains(&column.converted_type());
    match column.physical_type() {
        Physical::BOOLEAN | Physical::FLOAT | Physical::DOUBLE => true,
        Physical::INT32 | Physical::INT64 => !is_time,
        _ => {
            column.converted_type() == Converted::DECIMAL
                || column.logical_type_ref() == Some(&LogicalType::Float16)
        }
    }
}

impl Batch {
    pub fn new(columns: Vec<(ColumnDescPtr, Column)>, rows: usize, are_named: bool) -> Self {
        let levels: usize = columns.iter().map(|(_, one)| one.definitions.len().max(rows)).sum();
        let columns = columns.into_iter().map(|(description, one)| Numeric::new(description, one));
        Self { columns: columns.collect(), are_named, row_size: 4 * levels / rows.max(1) }
    }

    /// In bytes, on average.
    pub fn row_size(&self) -> usize {
        self.row_size
    }

    pub fn decode(&self, rows: Range<usize>, hints: Hints<'_>) -> Result<Decoded> {
        let count = rows.len();
        let spans = self.columns.iter().map(|numeric| {
            let place = || Place::Named(format!("column {}", quoted(numeric.name())));
            numeric.span(rows.clone()).map_err(|error| error.at(place()))
        });
        let spans = spans.collect::<Result<Vec<_>>>()?;
        if !self.are_named {
            let shape = match &spans[..] {
                [only] if !only.shape.is_empty() => only.shape.clone(),
                _ => vec![spans.iter().map(|span| span.width).sum()],
            };
            let values = join(&spans, count, &shape, (hints.datatype_of)("", 0))?;
            return Ok(Decoded::unnamed(values, Form::Records));
        }
        let input = |(position, span): (usize, &Span<'_>)| {
            let name = span.numeric.name();
            let datatype = (hints.datatype_of)(name, position);
            let values = join(std::slice::from_ref(span), count, &span.shape, datatype)?;
            Ok(Input { name: name.to_owned(), values })
        };
        let inputs = spans.iter().enumerate().map(input).collect::<Result<_>>()?;
        Ok(Decoded::new(inputs, Form::Records))
    }
}

impl Numeric {
    fn new(description: ColumnDescPtr, column: Column) -> Self {
        let there = description.max_def_level();
        let has_nulls = column.definitions.iter().fold(false, |any, &level| any | (level != there));
        let starts = (has_nulls || description.max_rep_level() > 0).then(|| {
            let mut starts = Vec::new();
            let mut values = 0;
            for (index, &level) in column.definitions.iter().enumerate() {
                if column.repetitions.get(index).is_none_or(|&depth| depth == 0) {
                    starts.push((index, values));
                }
                values += usize::from(level == there);
            }
            starts.push((column.definitions.len(), values));
            starts
        });
        Self { description, column, starts }
    }

    fn name(&self) -> &str {
        &self.description.path().parts()[0]
    }

    fn span(&self, rows: Range<usize>) -> Result<Span<'_>> {
        let Some(starts) = &self.starts else {
            return Ok(Span { numeric: self, start: rows.start, shape: Vec::new(), width: 1 });
        };
        let (first_level, start) = starts[rows.start];
        let (last_level, end) = starts[rows.end];
        if end - start != last_level - first_level {
            bail!("it has a null, or an empty list");
        }
        let width = starts[rows.start + 1].0 - first_level;
        let levels = self.column.repetitions.get(first_level..last_level).unwrap_or_default();
        let lists = |depth| levels[..width].iter().filter(|&&level| level <= depth).count();
        let depths = 1..=self.description.max_rep_level();
        let shape = Vec::from_iter(depths.map(|depth| lists(depth) / lists(depth - 1)));
        let wanted = repetitions_of(&shape);
        if !levels.chunks(width).all(|row| row == wanted) {
            bail!("its lists are not equally long");
        }
        Ok(Span { numeric: self, start, shape, width })
    }

    fn element(&self, index: usize) -> Option<Element> {
        let kind = self.description.converted_type();
        let is_unsigned = [ConvertedType::UINT_32, ConvertedType::UINT_64].contains(&kind);
        let whole: i128 = match &self.column.values {
            Values::Bool(all) => return Some(Element::Bool(all[index])),
            Values::Float(all) => return Some(Element::Float(all[index].into())),
            Values::Double(all) => return Some(Element::Float(all[index])),
            Values::Int32(all) if is_unsigned => all[index].cast_unsigned().into(),
            Values::Int64(all) if is_unsigned => all[index].cast_unsigned().into(),
            Values::Int32(all) => all[index].into(),
            Values::Int64(all) => all[index].into(),
            Values::Fixed(all) if kind != ConvertedType::DECIMAL => {
                let bytes = all[index].data().try_into().ok()?;
                return Some(Element::Float(half::f16::from_le_bytes(bytes).into()));
            }
            Values::Fixed(all) => from_big_endian(all[index].data())?,
            Values::Bytes(all) => from_big_endian(all[index].data())?,
            Values::Int96(_) => return None,
        };
        Some(match kind {
            ConvertedType::DECIMAL => {
                Element::Float(whole as f64 / 10_f64.powi(self.description.type_scale()))
            }
            _ => Element::Integer(whole),
        })
    }
}

fn from_big_endian(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first()?;
    let add = |whole: i128, byte: &u8| whole.checked_mul(256)?.checked_add((*byte).into());
    rest.iter().try_fold(first.cast_signed().into(), add)
}

fn join(
    spans: &[Span<'_>],
    rows: usize,
    shape: &[usize],
    datatype: Option<Datatype>,
) -> Result<Tensor> {
    let shape = [&[rows], shape].concat();
    let wants_floats = datatype.is_none_or(|datatype| datatype == Datatype::Fp32);
    if wants_floats && let Some(floats) = join_floats(spans, rows) {
        let tensor = HostTensor::new(Datatype::Fp32, shape, floats.into_flattened())?;
        return Ok(Tensor { guessed: datatype.is_none(), ..Tensor::typed(tensor) });
    }
    let mut numbers = Numbers::new(datatype);
    for row in 0..rows {
        for Span { numeric, start, width, .. } in spans {
            for index in start + row * width..start + (row + 1) * width {
                let element = numeric.element(index);
                numbers
                    .push_element(element.ok_or_else(|| bad_input!("a number is too large"))?)?;
            }
        }
    }
    numbers.finish(shape)
}

/// `None` unless all are floats that 32 bits can hold.
fn join_floats(spans: &[Span<'_>], rows: usize) -> Option<Vec<[u8; 4]>> {
    fn spread<T: Copy>(
        values: &[T],
        span: &Span<'_>,
        block: &mut [[u8; 4]],
        total: usize,
        narrow: impl Fn(T) -> f32,
    ) {
        if span.width == 1 {
            let slots = block.iter_mut().step_by(total);
            return slots
                .zip(values)
                .for_each(|(slot, &value)| *slot = narrow(value).to_le_bytes());
        }
        for (row, values) in block.chunks_mut(total).zip(values.chunks(span.width)) {
            row.iter_mut()
                .zip(values)
                .for_each(|(slot, &value)| *slot = narrow(value).to_le_bytes());
        }
    }
    let total: usize = spans.iter().map(|span| span.width).sum();
    let mut floats = vec![[0; 4]; rows * total];
    for (index, block) in floats.chunks_mut(BLOCK * total).enumerate() {
        let count = block.len() / total;
        let mut offset = 0;
        for span in spans {
            let first = span.start + index * BLOCK * span.width;
            let range = first..first + count * span.width;
            let block = &mut block[offset..];
            match &span.numeric.column.values {
                Values::Float(all) => spread(&all[range], span, block, total, |value| value),
                Values::Double(all) if !all[range.clone()].iter().any(overflows) => {
                    spread(&all[range], span, block, total, |value| value as f32)
                }
                _ => return None,
            }
            offset += span.width;
        }
    }
    Some(floats)
}

fn overflows(value: &f64) -> bool {
    value.is_finite() && (*value as f32).is_infinite()
}
