//! Not every instruction set can be tested where berth is built, so each is checked where it runs.

use std::sync::LazyLock;

use bytemuck::cast_slice_mut;

use crate::{
    attention::{Heads, Span, attend},
    cache::{BLOCK_TOKENS, Cache},
    coded::{Code, CodedRow, Coding, Fine},
    element::Float,
    isa::Isa,
    layouts::Storage,
    packed::Packed,
    product::multiply,
};

const FINES: [Option<Fine>; 4] = [Some(Fine::Fp16), None, Some(Fine::Bytes), Some(Fine::Bf16)];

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
        && Code::ALL.into_iter().zip(FINES.into_iter().cycle()).all(|(code, fine)| {
            multiplies_levels(isa, Coding { code, span: 64, fine }, count, [outputs, inputs])
        })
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

/// The columns are in reverse, and filled up to whole runs.
fn multiplies_levels(
    isa: Isa,
    coding: Coding,
    count: usize,
    [outputs, inputs]: [usize; 2],
) -> bool {
    let columns = inputs.next_multiple_of(32);
    let most = match coding.code {
        Code::Bits4 | Code::Fp4 | Code::Nf4 => 16,
        Code::Bits5 => 32,
        Code::Bits6 => 64,
        Code::Bits8 | Code::Fp8 => 256,
    };
    let row = |output: usize| {
        let least = if coding.code.is_whole() { -1.0 } else { 0.0 };
        let scales = |span| [wave(output + span) / most as f32, least * wave(span + 1)];
        CodedRow {
            levels: Vec::from_iter(
                (0..columns).map(|at| ((7 * output + 11 * at + at / 5) % most) as u8),
            ),
            spans: Vec::from_iter((0..columns.div_ceil(coding.span)).map(scales)),
            fine: Vec::from_iter(
                (0..columns / coding.code.group())
                    .map(|group| 0xbe80 + (output + 9 * group) as u16 % 256),
            ),
        }
    };
    let order = Vec::from_iter((0..columns as u32).rev());
    let Some(matrix) = Packed::coded(isa, coding, [outputs, inputs], Some(order), &row) else {
        return false;
    };
    let rows = Vec::from_iter((0..count * inputs).map(wave));
    let mut results = vec![0.0; count * outputs];
    multiply(&[&matrix], &rows, &[], &mut results, outputs);
    let mut kept = vec![0.0; inputs];
    (0..outputs).all(|output| {
        let CodedRow { levels, spans, fine } = row(output);
        let weights = Vec::from_iter((columns - inputs..columns).rev().map(|at| {
            let factors =
                coding.fine.map_or([1.0; 2], |kind| kind.factors(fine[at / coding.code.group()]));
            let [step, least] = spans[at / coding.span];
            step * factors[0] * coding.code.value(levels[at]) + least * factors[1]
        }));
        let tolerance = 1e-4 * weights.iter().map(|weight| weight.abs()).sum::<f32>();
        matrix.read(output, &mut kept);
        kept == weights
            && rows.chunks(inputs).zip(results.chunks(outputs)).all(|(row, results)| {
                let wanted: f32 =
                    row.iter().zip(&weights).map(|(value, weight)| value * weight).sum();
                (wanted - results[output]).abs() <= tolerance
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
        let keys = vector(token, 1);
        let values = vector(token, 2);
        // SAFETY: no other thread has the cache.
        unsafe { cache.store(&[slot], |_| [&keys, &values]) };
    }
    let queries = Vec::from_iter((0..count).flat_map(|token| vector(token, 0)));
    let heads = Heads { query_heads: 1, scale: 0.2, before: usize::MAX, ..Heads::default() };
    let span = Span {
        rows: 0..count,
        start: BLOCK_TOKENS,
        length,
        first_block: 0,
        blocks: &blocks,
        sees_ahead: false,
    };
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
