//! Many adapters' low-rank products in one call, for rows that each have their own.

use std::ops::Range;

use bytemuck::Zeroable;

use crate::{
    Isa,
    lanes::{Kernel, Lanes},
    threads::{Shared, spread},
};

/// So many sums fit in the registers, and share each value of a row that is loaded.
const RANKS_AT_ONCE: usize = 8;
const ROWS_OF_A_TASK: usize = 16;

/// Adds `x · aᵀ · b` to some rows. Both matrices have a row for each rank.
pub struct LowRank<'a> {
    pub rows: Range<usize>,
    pub a: &'a [f32],
    pub b: &'a [f32],
    pub rank: usize,
}

/// `x` and `y` have `count` rows. The adapters' rows are in order, and do not overlap.
pub fn add_low_ranks(isa: Isa, count: usize, x: &[f32], y: &mut [f32], all: &[LowRank<'_>]) {
    struct Add<'a>(&'a LowRank<'a>, &'a [f32], &'a mut [f32]);
    impl Kernel for Add<'_> {
        #[inline(always)]
        fn run<S: Lanes>(self, simd: S) {
            let Self(LowRank { a, b, .. }, x, y) = self;
            let mut a = *a;
            let mut b = *b;
            while !a.is_empty() {
                let done = match a.len() / x.len() {
                    RANKS_AT_ONCE.. => add_ranks::<S, RANKS_AT_ONCE>(simd, [a, b], x, y),
                    4.. => add_ranks::<S, 4>(simd, [a, b], x, y),
                    _ => add_ranks::<S, 1>(simd, [a, b], x, y),
                };
                a = &a[done * x.len()..];
                b = &b[done * y.len()..];
            }
        }
    }

    assert!(all.is_sorted_by(|first, second| first.rows.end <= second.rows.start));
    let inputs = x.len() / count;
    let width = y.len() / count;
    let y = Shared::new(y, width);
    let tasks = Vec::from_iter(all.iter().flat_map(|adapter| {
        let firsts = adapter.rows.clone().step_by(ROWS_OF_A_TASK);
        firsts.map(move |first| (adapter, first..adapter.rows.end.min(first + ROWS_OF_A_TASK)))
    }));
    spread(tasks.len(), &|index| {
        let (adapter, rows) = tasks[index].clone();
        for row in rows {
            // SAFETY: no other task has this row, since the adapters do not overlap.
            let y = unsafe { y.part(row, 0..width.min(adapter.b.len() / adapter.rank)) };
            isa.run(Add(adapter, &x[row * inputs..][..inputs], y));
        }
    });
}

/// Adds the first `RANKS` of them to one row, and returns that number.
#[inline(always)]
fn add_ranks<S: Lanes, const RANKS: usize>(
    simd: S,
    [a, b]: [&[f32]; 2],
    x: &[f32],
    y: &mut [f32],
) -> usize {
    let (inputs, inputs_rest) = S::as_simd_f32s(x);
    let width = y.len();
    let (outputs, outputs_rest) = S::as_mut_simd_f32s(y);
    let mut of_a = [(&[][..], &[][..]); RANKS];
    let mut of_b = [(&[][..], &[][..]); RANKS];
    for rank in 0..RANKS {
        let (vectors, rest) = S::as_simd_f32s(&a[rank * x.len()..][..x.len()]);
        of_a[rank] = (&vectors[..inputs.len()], rest);
        let (vectors, rest) = S::as_simd_f32s(&b[rank * width..][..width]);
        of_b[rank] = (&vectors[..outputs.len()], rest);
    }

    let mut sums = [S::f32s::zeroed(); RANKS];
    let mut shares = [0.0; RANKS];
    for (index, input) in inputs.iter().enumerate() {
        for rank in 0..RANKS {
            sums[rank] = simd.mul_add_e_f32s(*input, of_a[rank].0[index], sums[rank]);
        }
    }
    for rank in 0..RANKS {
        shares[rank] = simd.reduce_sum_f32s(sums[rank]);
        for (input, weight) in inputs_rest.iter().zip(of_a[rank].1) {
            shares[rank] += input * weight;
        }
        sums[rank] = simd.splat_f32s(shares[rank]);
    }

    for (index, output) in outputs.iter_mut().enumerate() {
        let mut sum = *output;
        for rank in 0..RANKS {
            sum = simd.mul_add_e_f32s(sums[rank], of_b[rank].0[index], sum);
        }
        *output = sum;
    }
    for rank in 0..RANKS {
        for (output, weight) in outputs_rest.iter_mut().zip(of_b[rank].1) {
            *output += shares[rank] * weight;
        }
    }
    RANKS
}
