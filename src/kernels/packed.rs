//! A matrix of weights, laid out so that a product reads it straight through.

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{Advice, MmapMut};

use crate::{
    coded::{self, Coding},
    isa::Isa,
    layouts::{Column, Layout, Storage, with_layout},
    shared::Shared,
    team::spread,
};

pub struct Packed {
    pub(crate) isa: Isa,
    pub(crate) packing: Packing,
    pub inputs: usize,
    pub outputs: usize,
    /// For each column that it keeps, the input that meets it, unless they are simply the inputs.
    /// A number past the last input meets a zero.
    pub(crate) order: Option<Vec<u32>>,
    pub(crate) panels: usize,
    panel_bytes: usize,
    /// Whole pages, which are aligned for any vector, and go back to the system with the model.
    bytes: MmapMut,
}

#[derive(Clone, Copy)]
pub enum Packing {
    /// Made from floats.
    Plain(Storage),
    Coded(Coding),
}

impl Packing {
    /// The bytes that a matrix takes.
    pub fn size_of(self, [outputs, columns]: [usize; 2]) -> usize {
        let vectors = match self {
            Self::Plain(storage) => with_layout!(storage, L => L::panel_vectors(columns)),
            Self::Coded(coding) => coding.panel_vectors(columns),
        };
        2 * outputs * vectors
    }
}

impl Packed {
    /// `read` fills in the weights of one output. `None` if there is no memory for them.
    pub fn new(
        isa: Isa,
        storage: Storage,
        shape @ [_, inputs]: [usize; 2],
        read: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) -> Option<Self> {
        let traits = isa.traits();
        Self::fill(
            isa,
            Packing::Plain(storage),
            shape,
            None,
            &|output, row: &mut Vec<f32>, column, panel| {
                row.resize(inputs, 0.0);
                read(output, row);
                with_layout!(storage, L => isa.vectorise(
                    #[inline(always)]
                    || L::write(&traits, row, column, panel)
                ));
            },
        )
    }

    /// Its columns, which are those of `order` or else the inputs, are whole runs.
    pub fn coded(
        isa: Isa,
        coding: Coding,
        shape: [usize; 2],
        order: Option<Vec<u32>>,
        read: &(dyn Fn(usize) -> coded::CodedRow + Sync),
    ) -> Option<Self> {
        let columns = order.as_ref().map_or(shape[1], Vec::len);
        assert!(columns.is_multiple_of(coded::RUN) && coding.span.is_multiple_of(coded::RUN));
        Self::fill(isa, Packing::Coded(coding), shape, order, &|output, (), column, panel| {
            coding.write(&read(output), column, panel)
        })
    }

    /// `write` puts one output into its panel, and keeps an `S` for its own use.
    fn fill<S: Default>(
        isa: Isa,
        packing: Packing,
        [outputs, inputs]: [usize; 2],
        order: Option<Vec<u32>>,
        write: &(impl Fn(usize, &mut S, Column, &mut [u32]) + Sync),
    ) -> Option<Self> {
        let lanes = isa.traits().lanes;
        let width = 2 * lanes;
        let panels = outputs.div_ceil(width);
        let panel_bytes = packing.size_of([width, order.as_ref().map_or(inputs, Vec::len)]);
        let mut bytes = MmapMut::map_anon(panels * panel_bytes).ok()?;
        // Only a hint: a product reads through more small pages than the CPU can keep track of.
        _ = bytes.advise(Advice::HugePage);
        let shared = Shared::new(&mut bytes, panel_bytes);
        spread(panels, &|run| {
            let mut own = S::default();
            for output in run.start * width..outputs.min(run.end * width) {
                // SAFETY: no other run has this panel.
                let panel = cast_slice_mut(unsafe { shared.part(output / width, 0..panel_bytes) });
                write(output, &mut own, Column::new(output % width, lanes), panel);
            }
        });
        Some(Self { isa, packing, inputs, outputs, order, panels, panel_bytes, bytes })
    }

    #[inline(always)]
    pub(crate) fn panel(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }

    pub(crate) fn columns(&self) -> usize {
        self.order.as_ref().map_or(self.inputs, Vec::len)
    }

    /// One output's weights, as the product sees them.
    pub fn read(&self, output: usize, row: &mut [f32]) {
        let traits = self.isa.traits();
        let width = 2 * traits.lanes;
        let panel = cast_slice(self.panel(output / width));
        let column = Column::new(output % width, traits.lanes);
        let read = |weights: &mut [f32]| match self.packing {
            Packing::Plain(storage) => {
                with_layout!(storage, L => L::read(&traits, panel, column, weights))
            }
            Packing::Coded(coding) => coding.read(panel, column, weights),
        };
        let Some(order) = &self.order else { return read(row) };
        let mut weights = vec![0.0; order.len()];
        read(&mut weights);
        for (&input, weight) in order.iter().zip(weights) {
            if let Some(place) = row.get_mut(input as usize) {
                *place = weight;
            }
        }
    }

    /// The room that [`Self::encode`] needs for a row, in floats. It is 0 if rows need no encoding,
    /// or the product must do it.
    pub fn encoded_width(&self) -> usize {
        if self.order.is_some() { 0 } else { self.row_words() }
    }

    /// Rounds rows to the numbers that these weights are multiplied by.
    pub fn encode(&self, rows: &[f32], encoded: &mut [f32]) {
        if self.order.is_none() {
            self.encode_columns(rows, encoded);
        }
    }

    pub(crate) fn row_words(&self) -> usize {
        match self.packing {
            Packing::Plain(storage) => with_layout!(storage, L => L::row_words(self.columns())),
            Packing::Coded(coding) if coding.code.is_whole() => coded::row_words(self.columns()),
            Packing::Coded(_) => 0,
        }
    }

    /// For rows that have a value for each column.
    pub(crate) fn encode_columns(&self, rows: &[f32], encoded: &mut [f32]) {
        let width @ 1.. = self.row_words() else { return };
        let traits = self.isa.traits();
        for (row, words) in rows.chunks_exact(self.columns()).zip(encoded.chunks_exact_mut(width)) {
            let words = cast_slice_mut(words);
            match self.packing {
                Packing::Plain(storage) => with_layout!(storage, L => self.isa.vectorise(
                    #[inline(always)]
                    || L::encode(&traits, row, words)
                )),
                Packing::Coded(_) => self.isa.vectorise(
                    #[inline(always)]
                    || coded::encode(row, words),
                ),
            }
        }
    }
}
