//! Many adapters' low-rank products in one call, for rows that each have their own.

use std::ops::Range;

use super::{
    Isa, Shared,
    lanes::{Kernel, Lanes},
    pointwise::{add_share, dot},
    spread,
};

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
            for (a, b) in a.chunks_exact(x.len()).zip(b.chunks_exact(y.len())) {
                add_share(simd, y, dot(simd, x, a), b);
            }
        }
    }

    assert!(all.is_sorted_by(|first, second| first.rows.end <= second.rows.start));
    let (inputs, width) = (x.len() / count, y.len() / count);
    let y = Shared::new(y, width);
    spread(all.len(), &|index| {
        let own = &all[index];
        for row in own.rows.clone() {
            // SAFETY: no other adapter has this row, as checked above.
            let y = unsafe { y.part(row, 0..width.min(own.b.len() / own.rank)) };
            isa.run(Add(own, &x[row * inputs..][..inputs], y));
        }
    });
}
