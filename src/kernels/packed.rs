//! A matrix of weights, laid out so that a product reads it straight through.

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{Advice, MmapMut};

use crate::{
    isa::Isa,
    layouts::{Column, Layout, Storage, with_layout},
    shared::Shared,
    team::spread,
};

pub struct Packed {
    pub(crate) isa: Isa,
    pub storage: Storage,
    pub inputs: usize,
    pub outputs: usize,
    pub(crate) panels: usize,
    panel_bytes: usize,
    /// Whole pages, which are aligned for any vector, and go back to the system with the model.
    bytes: MmapMut,
}

impl Packed {
    /// `read` fills in the weights of one output. `None` if there is no memory for them.
    pub fn new(
        isa: Isa,
        storage: Storage,
        [outputs, inputs]: [usize; 2],
        read: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) -> Option<Self> {
        let traits = isa.traits();
        let width = 2 * traits.lanes;
        let panels = outputs.div_ceil(width);
        let panel_bytes = storage.size_of([width, inputs]);
        let mut bytes = MmapMut::map_anon(panels * panel_bytes).ok()?;
        // Only a hint: a product reads through more small pages than the CPU can keep track of.
        _ = bytes.advise(Advice::HugePage);
        let shared = Shared::new(&mut bytes, panel_bytes);
        spread(panels, &|run| {
            let mut row = vec![0.0; inputs];
            for output in run.start * width..outputs.min(run.end * width) {
                read(output, &mut row);
                // SAFETY: no other run has this panel.
                let panel = cast_slice_mut(unsafe { shared.part(output / width, 0..panel_bytes) });
                let column = Column::new(output % width, traits.lanes);
                with_layout!(storage, L => isa.vectorise(
                    #[inline(always)]
                    || L::write(&traits, &row, column, panel)
                ));
            }
        });
        Some(Self { isa, storage, inputs, outputs, panels, panel_bytes, bytes })
    }

    #[inline(always)]
    pub(crate) fn panel(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }

    /// One output's weights, as the product sees them.
    pub fn read(&self, output: usize, row: &mut [f32]) {
        let traits = self.isa.traits();
        let width = 2 * traits.lanes;
        let panel = cast_slice(self.panel(output / width));
        let column = Column::new(output % width, traits.lanes);
        with_layout!(self.storage, L => L::read(&traits, panel, column, row));
    }

    /// The room that [`Self::encode`] needs for a row, in floats. It is 0 if rows need no encoding.
    pub fn encoded_width(&self) -> usize {
        with_layout!(self.storage, L => L::row_words(self.inputs))
    }

    /// Rounds rows to the numbers that these weights are multiplied by.
    pub fn encode(&self, rows: &[f32], encoded: &mut [f32]) {
        let width @ 1.. = self.encoded_width() else { return };
        let traits = self.isa.traits();
        for (row, words) in rows.chunks_exact(self.inputs).zip(encoded.chunks_exact_mut(width)) {
            with_layout!(self.storage, L => self.isa.vectorise(
                #[inline(always)]
                || L::encode(&traits, row, cast_slice_mut(words))
            ));
        }
    }
}
