//! A multiplier of whole matrices, as AMX is. It has eight registers, each of up to 16 rows of 16
//! words, and a word is a float or a pair of BF16 numbers.

pub const SIDE: usize = 16;

/// Work that is compiled for the unit, and for its twin.
pub trait MatrixKernel {
    fn run(self, unit: impl MatrixUnit);
}

pub trait MatrixUnit {
    /// Sets how many rows each register has, and clears them all. It comes before all else.
    fn configure(&mut self, rows: [u8; 8]);

    fn zero<const REGISTER: usize>(&mut self);

    /// Each of the register's rows starts `stride` words after the last.
    fn load<const REGISTER: usize>(&mut self, words: &[i32], stride: usize);

    /// Adds to the sums the product of `A`'s rows and `B`'s columns. `B` has all 16 rows.
    fn multiply<const SUMS: usize, const A: usize, const B: usize>(&mut self);

    fn store<const REGISTER: usize>(&mut self, rows: &mut [[f32; SIDE]; SIDE]);
}
