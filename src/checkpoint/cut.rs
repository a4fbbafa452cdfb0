//! The part of one module that a shard has, with its rows in the order that the engine wants.

use std::ops::Range;

use berth_core::tensor::HostTensor;

use crate::{
    formats::{Coded, CodedRow, Coding, Dense, RUN, Storage, StoredWeight},
    modules::{Interleaving, Shape},
};

#[derive(Clone)]
pub enum Cut {
    Whole,
    Outputs(Rows),
    /// One shard adds the biases, or the sum would have them several times.
    Inputs {
        range: Range<usize>,
        adds_bias: bool,
    },
}

/// Some of a module's outputs.
#[derive(Clone)]
pub struct Rows {
    /// One for each part of a projection, as if the parts lay side by side.
    pub ranges: Vec<Range<usize>>,
    /// With the width of a whole part.
    pub interleaving: Option<(Interleaving, usize)>,
}

pub struct WeightPart<'a> {
    pub(crate) whole: &'a StoredWeight,
    pub(crate) whole_shape: Shape,
    pub(crate) cut: &'a Cut,
}

pub struct FloatPart<'a> {
    whole: &'a Dense,
    whole_shape: Shape,
    cut: &'a Cut,
}

pub struct CodedPart<'a> {
    whole: &'a Coded,
    cut: &'a Cut,
    pub coding: Coding,
    /// Those of the whole that it keeps. They start with a span, or else the whole has only one.
    pub columns: Range<usize>,
    /// For each of those, the input that meets it, unless they are simply the inputs. A number
    /// past the last input meets a zero.
    pub order: Option<Vec<u32>>,
}

impl Rows {
    fn stored(&self, row: usize) -> usize {
        let Some((Interleaving { parts, run }, width)) = self.interleaving else { return row };
        let within = row % width;
        (within / run * parts + row / width) * run + within % run
    }

    fn all(&self) -> impl Iterator<Item = usize> {
        self.ranges.iter().cloned().flatten()
    }

    fn pick(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        if self.interleaving.is_none() {
            return tensor.pick(axis, &self.ranges);
        }
        let rows = self.all().map(|row| self.stored(row));
        tensor.pick(axis, &Vec::from_iter(rows.map(|row| row..row + 1)))
    }
}

impl WeightPart<'_> {
    pub fn storage(&self) -> Storage {
        self.whole.storage()
    }

    pub fn shape(&self) -> Shape {
        self.cut.shape(self.whole_shape)
    }

    pub fn value_count(&self) -> usize {
        self.shape().of_matrix().iter().product()
    }

    /// `None` if it was saved as levels.
    pub fn floats(&self) -> Option<FloatPart<'_>> {
        Some(FloatPart {
            whole: self.whole.floats()?,
            whole_shape: self.whole_shape,
            cut: self.cut,
        })
    }

    /// `None` if it stays as floats.
    pub fn levels(&self) -> Option<CodedPart<'_>> {
        let whole @ Coded { coding, .. } = self.whole.levels()?;
        let inputs = self.whole_shape.of_matrix()[1];
        let own = if let Cut::Inputs { range, .. } = self.cut { range.clone() } else { 0..inputs };
        let unit = if coding.span >= inputs { RUN } else { coding.span };
        let columns = match whole.order {
            Some(_) => 0..inputs.next_multiple_of(RUN),
            None => own.start / unit * unit..own.end.next_multiple_of(RUN),
        };
        let input = |column: usize| match &whole.order {
            Some(order) => order.get(column).map_or(inputs, |&input| input as usize),
            None => column,
        };
        let order = (whole.order.is_some() || columns != own).then(|| {
            columns.clone().map(|column| input(column).wrapping_sub(own.start) as u32).collect()
        });
        Some(CodedPart { whole, cut: self.cut, coding: *coding, columns, order })
    }
}

impl FloatPart<'_> {
    /// Fills in one of its rows.
    pub fn read(&self, row: usize, values: &mut [f32]) {
        let first = if let Cut::Inputs { range, .. } = self.cut { range.start } else { 0 };
        self.whole.read(self.cut.stored_row(row), first, values);
    }

    /// In the order of [`Shape::of_weight`].
    pub fn to_tensor(&self) -> HostTensor {
        self.cut.weight(self.whole_shape, &self.whole.tensor)
    }
}

impl CodedPart<'_> {
    pub fn read(&self, row: usize) -> CodedRow {
        let CodedRow { levels, spans, fine } = self.whole.read(self.cut.stored_row(row));
        let own = |unit: usize| self.columns.start / unit..self.columns.end.div_ceil(unit);
        let first_span = own(self.coding.span).start;
        CodedRow {
            levels: levels[self.columns.clone()].to_vec(),
            spans: spans[first_span..][..self.columns.len().div_ceil(self.coding.span)].to_vec(),
            fine: fine.get(own(self.coding.code.group())).unwrap_or_default().to_vec(),
        }
    }
}

impl Cut {
    fn stored_row(&self, row: usize) -> usize {
        match self {
            Self::Outputs(rows) => rows.stored(rows.all().nth(row).unwrap_or_default()),
            _ => row,
        }
    }

    pub fn shape(&self, mut shape: Shape) -> Shape {
        match (self, &mut shape) {
            (
                Self::Outputs(own),
                Shape::Linear { outputs: rows, .. } | Shape::Parameter { rows, .. },
            ) => *rows = own.ranges.iter().map(Range::len).sum(),
            (Self::Inputs { range, .. }, Shape::Linear { inputs, .. }) => *inputs = range.len(),
            _ => {}
        }
        shape
    }

    pub fn outputs(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        if let Self::Outputs(rows) = self { rows.pick(tensor, axis) } else { tensor.clone() }
    }

    pub fn inputs(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        match self {
            Self::Inputs { range, .. } => tensor.pick(axis, std::slice::from_ref(range)),
            _ => tensor.clone(),
        }
    }

    pub fn weight(&self, shape: Shape, weight: &HostTensor) -> HostTensor {
        let outputs = usize::from(shape.is_transposed());
        self.inputs(&self.outputs(weight, outputs), 1 - outputs)
    }

    pub fn bias(&self, bias: &Option<HostTensor>) -> Option<HostTensor> {
        let bias =
            bias.as_ref().filter(|_| !matches!(self, Self::Inputs { adds_bias: false, .. }))?;
        Some(self.outputs(bias, 0))
    }
}
