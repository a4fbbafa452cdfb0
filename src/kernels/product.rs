//! Rows times packed weights. Several matrices that take the same rows share one call.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use crate::{
    Isa, Packed, Storage,
    lanes::{Kernel, Lanes},
    packed::{GROUP, largest, rounded},
    threads::{Shared, spread, spread_over},
    tile::{self, BF16, FP16, FP32, Floats, Integers, Target},
};

/// The rows that meet every panel before the next ones do. They stay in the L2 cache.
const BLOCK_BYTES: usize = 192 << 10;
/// A task reads about this much of the weights in one run.
const TASK_BYTES: usize = 256 << 10;
/// How far the memory is kept ahead of a product that waits for it.
const NEAR_BYTES: usize = 2 << 10;

/// `outputs = rows · weightsᵀ + bias`.
pub struct Product<'a> {
    pub weights: &'a Packed,
    pub bias: Option<&'a [f32]>,
    pub outputs: &'a mut [f32],
}

/// The rows in 16 bits, each with its scale.
#[derive(Default)]
struct Narrowed {
    pairs: Vec<i32>,
    scales: Vec<f32>,
}

/// Every matrix has the same number of inputs, and `rows` is rows of that many.
pub fn multiply(rows: &[f32], products: Vec<Product<'_>>) {
    let Some(&Product { weights: &Packed { isa, inputs, .. }, .. }) = products.first() else {
        return;
    };
    let count = rows.len() / inputs;
    let needs_integers = products.iter().any(|each| each.weights.storage == Storage::Int8);
    let narrowed = if needs_integers { narrow(isa, rows, inputs) } else { Narrowed::default() };
    let block = (BLOCK_BYTES / inputs / if needs_integers { 2 } else { 4 }).max(24);
    // Equal blocks of whole tiles.
    let block = count.div_ceil(count.div_ceil(block).max(1)).next_multiple_of(6).max(6);

    let mut parts = Vec::new();
    let mut shared = Vec::new();
    for Product { weights, bias, outputs } in products {
        assert!(weights.inputs == inputs && outputs.len() == count * weights.outputs);
        let panels = weights.outputs.div_ceil(weights.panel_width);
        let each = (TASK_BYTES / weights.panel_bytes).min(panels / 8).max(1);
        let firsts = (0..panels).step_by(each);
        parts.extend(firsts.map(|first| (shared.len(), first..panels.min(first + each))));
        shared.push((weights, bias, Shared::new(outputs, weights.outputs)));
    }
    spread(count.div_ceil(block) * parts.len(), &|task| {
        let first = task / parts.len() * block;
        let task_rows = first..count.min(first + block);
        let (product, panels) = parts[task % parts.len()].clone();
        let (weights, bias, ref outputs) = shared[product];
        isa.run(Task { weights, bias, outputs, rows, narrowed: &narrowed, task_rows, panels });
    });
}

struct Task<'a> {
    weights: &'a Packed,
    bias: Option<&'a [f32]>,
    outputs: &'a Shared<'a, f32>,
    rows: &'a [f32],
    narrowed: &'a Narrowed,
    task_rows: Range<usize>,
    panels: Range<usize>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let Self { weights: all, rows, narrowed, .. } = &self;
        let width = 2 * S::F32_LANES;
        for index in self.panels.clone() {
            let columns = index * width..all.outputs.min((index + 1) * width);
            let matrix = self.outputs;
            let mut target =
                Target::<S> { matrix, columns: columns.clone(), bias: Zeroable::zeroed() };
            if let Some(bias) = self.bias {
                cast_slice_mut(&mut target.bias)[..columns.len()].copy_from_slice(&bias[columns]);
            }
            let weights = cast_slice(all.panel(index));
            let row_stride = all.inputs;
            let task_rows = self.task_rows.clone();
            // With several tiles, the next panel comes meanwhile, unless another thread will have it.
            let has_time = task_rows.len() > 6 && index + 1 < self.panels.end;
            let ahead = if has_time { all.panel_bytes } else { NEAR_BYTES } / size_of::<S::u32s>();
            // SAFETY: no other task has both these rows and this panel.
            unsafe {
                match all.storage {
                    Storage::Fp32 => {
                        let panel = Floats::<S, FP32> { weights, ahead, rows, row_stride };
                        tile::run(simd, &panel, task_rows, &target);
                    }
                    Storage::Bf16 => {
                        let panel = Floats::<S, BF16> { weights, ahead, rows, row_stride };
                        tile::run(simd, &panel, task_rows, &target);
                    }
                    Storage::Fp16 => {
                        let panel = Floats::<S, FP16> { weights, ahead, rows, row_stride };
                        tile::run(simd, &panel, task_rows, &target);
                    }
                    Storage::Int8 => {
                        let length = all.inputs.div_ceil(GROUP) * width;
                        let scales = &all.scales[index * length..][..length];
                        let Narrowed { pairs: rows, scales: row_scales } = narrowed;
                        let panel = Integers { weights, ahead, scales, rows, row_scales };
                        tile::run(simd, &panel, task_rows, &target);
                    }
                }
            }
        }
    }
}

fn narrow(isa: Isa, rows: &[f32], inputs: usize) -> Narrowed {
    struct Narrow<'a>(&'a [f32], &'a mut [i16], &'a mut f32);
    impl Kernel for Narrow<'_> {
        #[inline(always)]
        fn run<S: Lanes>(self, _: S) {
            let Self(row, narrowed, scale) = self;
            *scale = largest(row) / f32::from(i16::MAX - 1);
            let inverse = 1.0 / scale.max(f32::MIN_POSITIVE);
            for (narrow, value) in narrowed.iter_mut().zip(row) {
                *narrow = rounded(value * inverse);
            }
        }
    }

    let count = rows.len() / inputs;
    let depth = inputs.div_ceil(2);
    let at_once = 32;
    let mut narrowed = Narrowed { pairs: vec![0; count * depth], scales: vec![0.0; count] };
    let scales = Shared::new(&mut narrowed.scales, 1);
    spread_over(&mut narrowed.pairs, at_once * depth, |task, pairs| {
        for (row, pairs) in (task * at_once..).zip(pairs.chunks_exact_mut(depth)) {
            // SAFETY: each row is narrowed once.
            let scale = unsafe { &mut scales.part(row, 0..1)[0] };
            isa.run(Narrow(&rows[row * inputs..][..inputs], cast_slice_mut(pairs), scale));
        }
    });
    narrowed
}

impl Isa {
    /// The fastest that gets a small product right, or `None` to leave the work to libtorch. Not
    /// every set can be tested where berth is built.
    pub fn best() -> Option<Self> {
        static BEST: std::sync::LazyLock<Option<Isa>> = std::sync::LazyLock::new(|| {
            let is_right =
                |isa: &Isa| Storage::ALL.into_iter().all(|storage| isa.multiplies(storage));
            Isa::available().into_iter().find(is_right)
        });
        *BEST
    }

    fn multiplies(self, storage: Storage) -> bool {
        let count: usize = 7;
        let outputs: usize = 37;
        let inputs: usize = 67;
        let wave = |at: usize| (at as f32).sin();
        let fill = |output: usize, row: &mut [f32]| {
            (0..inputs).for_each(|input| row[input] = wave(output * inputs + input))
        };
        let Some(weights) = Packed::new(self, storage, [outputs, inputs], fill) else {
            return false;
        };
        let rows = Vec::from_iter((0..count * inputs).map(|at| wave(3 * at)));
        let mut results = vec![0.0; count * outputs];
        multiply(&rows, vec![Product { weights: &weights, bias: None, outputs: &mut results }]);
        results.iter().enumerate().all(|(at, result)| {
            let terms = (0..inputs).map(|input| {
                rows[at / outputs * inputs + input] * wave(at % outputs * inputs + input)
            });
            (terms.sum::<f32>() - result).abs() < 0.1
        })
    }
}
