//! Plain code in the shape of CPUs that a test is not on.

use bytemuck::cast;
use half::bf16;
use pulp::{Scalar128b, Scalar512b};

use super::{
    lanes::Lanes,
    matrix_unit::{MatrixUnit, SIDE},
    units::Units,
};

#[derive(Clone, Copy)]
pub struct Narrow;

#[derive(Clone, Copy)]
pub struct Wide;

impl Lanes for Scalar128b {}
impl Lanes for Scalar512b {}

impl Units for Narrow {
    type Simd = Scalar128b;
    const NAME: &'static str = "NEON's twin";
    const BYTE_OFFSET: u8 = 0;

    fn simd(self) -> Scalar128b {
        Scalar128b
    }
}

impl Units for Wide {
    type Simd = Scalar512b;
    const NAME: &'static str = "AVX-512's twin";
    const HAS_BF16: bool = true;

    fn simd(self) -> Scalar512b {
        Scalar512b
    }
}

/// It panics where AMX would fault.
#[derive(Default)]
pub struct Matrices([Vec<[i32; SIDE]>; 8]);

impl MatrixUnit for Matrices {
    fn configure(&mut self, rows: [u8; 8]) {
        assert!(rows.iter().all(|&count| (1..=SIDE).contains(&count.into())));
        self.0 = rows.map(|count| vec![[0; SIDE]; count.into()]);
    }

    fn zero<const REGISTER: usize>(&mut self) {
        assert!(!self.0[REGISTER].is_empty());
        self.0[REGISTER].fill([0; SIDE]);
    }

    fn load<const REGISTER: usize>(&mut self, words: &[i32], stride: usize) {
        for (index, row) in self.0[REGISTER].iter_mut().enumerate() {
            row.copy_from_slice(&words[index * stride..][..SIDE]);
        }
    }

    fn multiply<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let [sums, a, b] = self.0.get_disjoint_mut([SUMS, A, B]).unwrap();
        assert!(sums.len() == a.len() && b.len() == SIDE);
        let widen = |word: i32| cast::<_, [bf16; 2]>(word).map(bf16::to_f32);
        for (sums, row) in sums.iter_mut().zip(a) {
            for (column, sum) in sums.iter_mut().enumerate() {
                let pairs = row.iter().zip(&*b).map(|(a, b)| (widen(*a), widen(b[column])));
                let product: f32 = pairs.map(|(a, b)| a[0] * b[0] + a[1] * b[1]).sum();
                *sum = cast(cast::<_, f32>(*sum) + product);
            }
        }
    }

    fn store<const REGISTER: usize>(&mut self, rows: &mut [[f32; SIDE]; SIDE]) {
        for (row, words) in rows.iter_mut().zip(&self.0[REGISTER]) {
            *row = cast(*words);
        }
    }
}
