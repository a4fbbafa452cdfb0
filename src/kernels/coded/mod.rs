//! Weights that a checkpoint has already quantised, kept as its own levels and scales. A weight is
//! `step * level + least`. A panel has, for each span of inputs, vectors of those two, and then the
//! span's groups: a vector of finer scales if there are any, and the levels.

mod codes;
mod panel;
mod rows;

pub use codes::Code;
pub(crate) use panel::multiply;
pub(crate) use rows::{encode, row_words};

use bytemuck::{cast_slice, cast_slice_mut};
use codes::{Levels, with_code};
use half::{bf16, f16};

use crate::layouts::Column;

/// Each width and span is a multiple of this.
pub const RUN: usize = 32;

/// The 16 bits by which each group multiplies its span's `step` and `least`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fine {
    Fp16,
    Bf16,
    /// A signed byte for each of the two.
    Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    pub code: Code,
    pub span: usize,
    pub fine: Option<Fine>,
}

/// One output's weights.
pub struct CodedRow {
    pub levels: Vec<u8>,
    /// Each `step` and `least`.
    pub spans: Vec<[f32; 2]>,
    /// Each group's finer scales.
    pub fine: Vec<u16>,
}

impl Fine {
    fn place(self, column: Column, vector: usize) -> usize {
        match self {
            Self::Fp16 => column.in_halves(vector),
            Self::Bf16 | Self::Bytes => 2 * column.in_one(vector) + column.half,
        }
    }

    /// What multiplies the `step`, and the `least`.
    pub fn factors(self, bits: u16) -> [f32; 2] {
        match self {
            Self::Fp16 => [f16::from_bits(bits).to_f32(); 2],
            Self::Bf16 => [bf16::from_bits(bits).to_f32(); 2],
            Self::Bytes => bits.to_le_bytes().map(|byte| f32::from(byte as i8)),
        }
    }
}

impl Coding {
    fn head_vectors(self) -> usize {
        if self.code.is_whole() { 4 } else { 2 }
    }

    fn group_vectors(self) -> usize {
        usize::from(self.fine.is_some()) + with_code!(self.code, C => C::VECTORS)
    }

    pub(crate) fn panel_vectors(self, width: usize) -> usize {
        width.div_ceil(self.span) * self.head_vectors()
            + width / self.code.group() * self.group_vectors()
    }

    /// For each group, the vectors where its span's scales start, its own, and its levels.
    fn places(self, width: usize) -> impl Iterator<Item = [usize; 3]> {
        let group = self.code.group();
        let group_vectors = self.group_vectors();
        let span_vectors = self.panel_vectors(self.span);
        (0..width).step_by(group).map(move |input| {
            let head = input / self.span * span_vectors;
            let own = head + self.head_vectors() + input % self.span / group * group_vectors;
            [head, own, own + usize::from(self.fine.is_some())]
        })
    }

    /// The panel starts as zeros.
    pub(crate) fn write(self, row: &CodedRow, column: Column, panel: &mut [u32]) {
        let CodedRow { levels, spans, fine } = row;
        let group = self.code.group();
        for (index, [head, own, first]) in self.places(levels.len()).enumerate() {
            let scales = &spans[index * group / self.span][..self.head_vectors() / 2];
            for (which, scale) in scales.iter().enumerate() {
                panel[column.in_two(head + 2 * which)] = scale.to_bits();
            }
            if let Some(kind) = self.fine {
                cast_slice_mut(panel)[kind.place(column, own)] = fine[index];
            }
            let words = &mut panel[first * column.lanes..];
            with_code!(self.code, C => C::put(&levels[index * group..][..C::GROUP], column, words));
        }
    }

    pub(crate) fn read(self, panel: &[u32], column: Column, weights: &mut [f32]) {
        let places = self.places(weights.len());
        for (weights, [head, own, first]) in weights.chunks_mut(self.code.group()).zip(places) {
            let scale = |which: usize| f32::from_bits(panel[column.in_two(head + 2 * which)]);
            let factors = self
                .fine
                .map_or([1.0; 2], |kind| kind.factors(cast_slice(panel)[kind.place(column, own)]));
            let step = scale(0) * factors[0];
            let least = if self.code.is_whole() { scale(1) * factors[1] } else { 0.0 };
            let words = &panel[first * column.lanes..];
            for (input, weight) in weights.iter_mut().enumerate() {
                *weight = step * with_code!(self.code, C => C::value(C::get(input, column, words)))
                    + least;
            }
        }
    }
}
