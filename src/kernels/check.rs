//! Not every instruction set can be tested where berth is built, so each is checked where it runs.

use std::sync::LazyLock;

use bytemuck::cast_slice_mut;

use crate::{
    attention::{Heads, Span, attend},
    cache::{BLOCK_TOKENS, Cache},
    element::Float,
    isa::Isa,
    layouts::Storage,
    packed::Packed,
    product::multiply,
};

/// The fastest that gets small cases right, or `None` to leave the work to libtorch.
pub fn best_isa() -> Option<Isa> {
    static BEST: LazyLock<Option<Isa>> =
        LazyLock::new(|| Isa::available().into_iter().find(|&isa| is_right(isa, 7, 37, 67)));
    *BEST
}

fn is_right(isa: Isa, count: usize, outputs: usize, inputs: usize) -> bool {
    let mut storages =
        Storage::ALL.into_iter().filter(|&each| each != Storage::Bf16Pairs || isa.has_bf16());
    storages.all(|storage| multiplies(isa, storage, count, [outputs, inputs]))
        && [Float::Fp32, Float::Bf16, Float::Fp16]
            .into_iter()
            .all(|float| attends(isa, float, count, outputs))
}

fn wave(at: usize) -> f32 {
    (at as f32).sin()
}

/// The rows are whole numbers whose scale is one on any CPU, so no rounding changes them.
fn multiplies(isa: Isa, storage: Storage, count: usize, [outputs, inputs]: [usize; 2]) -> bool {
    let fill = |output: usize, row: &mut [f32]| {
        (0..inputs).for_each(|input| row[input] = wave(output * inputs + input))
    };
    let Some(matrix) = Packed::new(isa, storage, [outputs, inputs], &fill) else { return false };
    let value = |at: usize| match at % inputs % 32 {
        0 if storage == Storage::W8a8 && isa.traits().saturates => 126.0,
        0 => 127.0,
        1 | 16 | 17 => 0.0,
        _ => (31.0 * wave(3 * at)).round(),
    };
    let rows = Vec::from_iter((0..count * inputs).map(value));
    let mut encoded = vec![0.0; count * matrix.encoded_width()];
    matrix.encode(&rows, &mut encoded);
    let mut results = vec![0.0; count * outputs];
    multiply(&[&matrix], &rows, &encoded, &mut results, outputs);
    let mut kept = vec![0.0; inputs];
    (0..outputs).all(|output| {
        matrix.read(output, &mut kept);
        let is_kept = (0..inputs).all(|at| (kept[at] - wave(output * inputs + at)).abs() < 0.15);
        is_kept
            && rows.chunks(inputs).zip(results.chunks(outputs)).all(|(row, results)| {
                let wanted: f32 = row.iter().zip(&kept).map(|(value, weight)| value * weight).sum();
                (wanted - results[output]).abs() < 0.1
            })
    })
}

fn attends(isa: Isa, float: Float, count: usize, size: usize) -> bool {
    let length = count + BLOCK_TOKENS;
    let blocks = Vec::from_iter((0..length.div_ceil(BLOCK_TOKENS)).rev());
    let vector = |token: usize, part: usize| {
        let values = (0..size).map(move |at| wave((3 * token + part) * size + at));
        Vec::from_iter(values.map(|value| (value * 16.0).round() / 16.0))
    };
    let mut memory = vec![0.0_f32; blocks.len() * BLOCK_TOKENS * 2 * size];
    let mut cache = Cache::new(float, 1, size, cast_slice_mut(&mut memory));
    for token in 0..length {
        let slot = blocks[token / BLOCK_TOKENS] * BLOCK_TOKENS + token % BLOCK_TOKENS;
        // SAFETY: no other thread has the cache.
        unsafe { cache.store(slot, &vector(token, 1), &vector(token, 2)) };
    }
    let queries = Vec::from_iter((0..count).flat_map(|token| vector(token, 0)));
    let heads = Heads { query_heads: 1, scale: 0.2, before: usize::MAX, after: 0 };
    let span =
        Span { rows: 0..count, start: BLOCK_TOKENS, length, first_block: 0, blocks: &blocks };
    let mut mixed = vec![0.0; count * size];
    attend(isa, heads, (&queries, size), &mut cache, &[span], &mut mixed);
    queries.chunks(size).zip(mixed.chunks(size)).enumerate().all(|(row, (query, mixed))| {
        let mut sums = vec![0.0; size];
        let mut total = 0.0;
        for token in 0..=BLOCK_TOKENS + row {
            let score: f32 = query.iter().zip(vector(token, 1)).map(|(a, b)| a * b).sum();
            let weight = (heads.scale * score).exp();
            total += weight;
            sums.iter_mut().zip(vector(token, 2)).for_each(|(sum, value)| *sum += weight * value);
        }
        sums.iter().zip(mixed).all(|(sum, mixed)| (sum / total - mixed).abs() < 1e-4)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_set_that_is_here_is_right_at_every_height_of_tile() {
        for isa in Isa::available() {
            for count in (1..=17).chain([32, 33, 70]) {
                let inputs = [1, 9, 67, 128, 301][count % 5];
                assert!(is_right(isa, count, 3 * count, inputs), "{isa:?} with {count} rows");
            }
        }
    }

    #[test]
    #[cfg(target_arch = "aarch64")]
    #[ignore = "for an emulator that has every extension"]
    fn every_arm_set_is_here() {
        assert_eq!(format!("{:?}", Isa::available()), "[NEON i8mm, NEON dotprod, NEON]");
    }
}
