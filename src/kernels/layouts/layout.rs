//! What a way of keeping weights provides. A matrix is cut into panels of two vectors' worth of
//! outputs, and a panel holds those outputs' weights and scales in the order that a tile reads them.

use crate::{
    isa::{Ints, Traits, Units},
    tile::{DoubleSums, Prefetch, Sums},
};

pub trait Layout {
    /// How many vectors a tile reads for each step of its [`Prefetch`].
    const VECTORS_A_STEP: usize;
    const USES_UNITS: bool = true;
    /// The rows of a tile, where there are only 16 registers.
    const NARROW_ROWS: usize = 6;
    /// The same with 32, where products of bytes take several instructions and their registers.
    const SATURATING_ROWS: usize = 8;
    const HAS_DOUBLE_TILE: bool = false;

    fn panel_vectors(inputs: usize) -> usize;

    /// The panel starts as zeros. The caller vectorises it.
    fn write(isa: &Traits, weights: &[f32], column: Column, panel: &mut [u32]);

    /// One output's weights, as the product sees them.
    fn read(isa: &Traits, panel: &[u32], column: Column, weights: &mut [f32]);

    /// How many words an encoded row has, or 0 if the tile takes a row's own floats.
    fn row_words(_inputs: usize) -> usize {
        0
    }

    /// The caller vectorises it.
    fn encode(_isa: &Traits, _row: &[f32], _words: &mut [i32]) {}

    fn tile<U: Units, const ROWS: usize>(
        units: U,
        panel: &[Ints<U::Simd>],
        rows: [&[i32]; ROWS],
        prefetch: &mut Prefetch,
    ) -> Sums<U::Simd, ROWS>;

    /// Adds to the sums of two panels at once. It loads less for each product, which counts where
    /// two threads share a core.
    fn double_tile<U: Units, const ROWS: usize>(
        _units: U,
        _panels: [&[Ints<U::Simd>]; 2],
        _rows: [&[i32]; ROWS],
        _sums: DoubleSums<U::Simd, ROWS>,
        _prefetch: &mut Prefetch,
    ) -> DoubleSums<U::Simd, ROWS> {
        unreachable!("this layout has no double tile")
    }
}

/// One of a panel's outputs.
#[derive(Clone, Copy)]
pub struct Column {
    /// Which of the two vectors has its sum.
    pub half: usize,
    pub lane: usize,
    pub lanes: usize,
}

impl Column {
    pub fn new(index: usize, lanes: usize) -> Self {
        Self { half: index / lanes, lane: index % lanes, lanes }
    }

    /// Its word in a vector whose lanes each serve two outputs.
    #[inline(always)]
    pub fn in_one(self, vector: usize) -> usize {
        vector * self.lanes + self.lane
    }

    /// Its word in the two vectors that start here.
    #[inline(always)]
    pub fn in_two(self, vector: usize) -> usize {
        self.in_one(vector + self.half)
    }

    /// Its 16 bits in a vector that has the outputs in order.
    #[inline(always)]
    pub fn in_halves(self, vector: usize) -> usize {
        self.in_two(2 * vector)
    }
}
