//! Attention over keys and values wherever they lie. One query reads them in place. Many queries
//! pack them first, and then take two products.

use std::{cell::RefCell, ops::Range};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::{
    Isa,
    lanes::{Kernel, Lanes},
    pointwise::{add_share, dot, exp},
    threads::{Shared, spread},
    tile::{self, FP32, Floats, Target},
};

/// How many queries go through the packed keys together.
const QUERIES_AT_ONCE: usize = 24;
/// Keys lie far apart, so the CPU cannot guess which come next.
const KEYS_AHEAD: usize = 8;

#[derive(Clone, Copy)]
pub struct Heads {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub size: usize,
    pub scale: f32,
}

/// A slot's keys start `stride` after the slot before, head by head, and so do its values.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub stride: usize,
}

/// One sequence's queries, which belong to the last of its slots.
pub struct Span {
    pub rows: Range<usize>,
    pub slots: Vec<usize>,
    /// How many keys a query sees before its own, and after it.
    pub before: usize,
    pub after: usize,
}

impl Span {
    #[inline(always)]
    fn seen_by(&self, row: usize) -> Range<usize> {
        let position = self.slots.len() - (self.rows.end - row);
        position.saturating_sub(self.before)
            ..self.slots.len().min(self.after.saturating_add(position + 1))
    }
}

/// A cache line, which is aligned for any vector.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; 16]);

// SAFETY: it is 64 bytes of plain numbers, with no padding.
unsafe impl Zeroable for Line {}
// SAFETY: any 64 bytes are a valid line.
unsafe impl Pod for Line {}

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// `queries` and `outputs` have a flat row for each token. The spans are in order, and do not overlap.
pub fn attend(
    isa: Isa,
    heads: Heads,
    queries: &[f32],
    memory: Memory<'_>,
    spans: &[Span],
    outputs: &mut [f32],
) {
    assert!(spans.is_sorted_by(|first, second| first.rows.end <= second.rows.start));
    let outputs = Shared::new(outputs, heads.query_heads * heads.size);
    let tasks = spans.iter().flat_map(|span| {
        // One query's heads share each key while it is in the cache.
        let each = if span.rows.len() == 1 { heads.query_heads / heads.kv_heads } else { 1 };
        (0..heads.query_heads).step_by(each).map(move |first| (span, first..first + each))
    });
    let tasks = Vec::from_iter(tasks);
    spread(tasks.len(), &|index| {
        let (span, task_heads) = tasks[index].clone();
        let offset = task_heads.start / (heads.query_heads / heads.kv_heads) * heads.size;
        let memory =
            Memory { keys: &memory.keys[offset..], values: &memory.values[offset..], ..memory };
        SCRATCH.with_borrow_mut(|scratch| {
            isa.run(Task { heads, task_heads, queries, memory, span, outputs: &outputs, scratch })
        });
    });
}

struct Task<'a> {
    heads: Heads,
    /// Its query heads, which all have the first head of `memory`.
    task_heads: Range<usize>,
    queries: &'a [f32],
    memory: Memory<'a>,
    span: &'a Span,
    outputs: &'a Shared<'a, f32>,
    scratch: &'a mut Vec<Line>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        if self.span.rows.len() == 1 { self.in_place(simd) } else { self.by_products(simd) }
    }
}

fn floats(scratch: &mut Vec<Line>, count: usize) -> &mut [f32] {
    scratch.resize(scratch.len().max((4 * count).div_ceil(size_of::<Line>())), Line::zeroed());
    &mut cast_slice_mut(scratch)[..count]
}

/// Turns scores into shares that add up to one.
#[inline(always)]
fn softmax<S: Lanes>(simd: S, scores: &mut [f32], scale: f32) {
    let (whole, rest) = S::as_simd_f32s(scores);
    let mut best = simd.splat_f32s(f32::NEG_INFINITY);
    for scores in whole {
        best = simd.max_f32s(best, *scores);
    }
    let best = rest.iter().copied().fold(simd.reduce_max_f32s(best), f32::max);
    for score in scores.iter_mut() {
        *score = exp((*score - best) * scale);
    }
    let (whole, rest) = S::as_simd_f32s(scores);
    let mut sum = S::f32s::zeroed();
    for shares in whole {
        sum = simd.add_f32s(sum, *shares);
    }
    let inverse = 1.0 / (simd.reduce_sum_f32s(sum) + rest.iter().sum::<f32>());
    for share in scores {
        *share *= inverse;
    }
}

impl Task<'_> {
    #[inline(always)]
    fn in_place<S: Lanes>(self, simd: S) {
        let Self { task_heads, span, .. } = self;
        let Heads { query_heads, size, scale, .. } = self.heads;
        let Memory { keys, values, stride } = self.memory;
        let row = span.rows.start;
        let columns = task_heads.start * size..task_heads.end * size;
        let slots = &span.slots[span.seen_by(row)];
        let queries = &self.queries[row * query_heads * size..][columns.clone()];
        let scores = floats(self.scratch, task_heads.len() * slots.len());
        for (index, slot) in slots.iter().enumerate() {
            fetch(simd, keys, slots.get(index + KEYS_AHEAD).unwrap_or(slot) * stride, size);
            fetch(simd, values, slot * stride, size);
            for (head, query) in queries.chunks_exact(size).enumerate() {
                scores[head * slots.len() + index] =
                    dot(simd, query, &keys[slot * stride..][..size]);
            }
        }
        for scores in scores.chunks_exact_mut(slots.len()) {
            softmax(simd, scores, scale);
        }
        // SAFETY: no other task has these heads of this row.
        let outputs = unsafe { self.outputs.part(row, columns) };
        outputs.fill(0.0);
        for (index, slot) in slots.iter().enumerate() {
            fetch(simd, values, slots.get(index + KEYS_AHEAD).unwrap_or(slot) * stride, size);
            for (head, sums) in outputs.chunks_exact_mut(size).enumerate() {
                let share = scores[head * slots.len() + index];
                add_share(simd, sums, share, &values[slot * stride..][..size]);
            }
        }
    }

    #[inline(always)]
    fn by_products<S: Lanes>(self, simd: S) {
        let Self { task_heads, span, .. } = self;
        let Heads { query_heads, size, scale, .. } = self.heads;
        let Memory { keys, values, stride } = self.memory;
        let width = 2 * S::F32_LANES;
        let count = span.slots.len();
        let row_stride = query_heads * size;
        let padded_count = count.next_multiple_of(width);
        let padded_size = size.next_multiple_of(width);
        let length = (size + padded_size + QUERIES_AT_ONCE) * padded_count + QUERIES_AT_ONCE * size;
        let scratch = floats(self.scratch, length);
        let (packed_keys, rest) = scratch.split_at_mut(size * padded_count);
        let (packed_values, rest) = rest.split_at_mut(padded_size * padded_count);
        let (scores, mixed) = rest.split_at_mut(QUERIES_AT_ONCE * padded_count);
        // What pads a panel is left as it is, and gives only results that nobody reads.
        for (index, slot) in span.slots.iter().enumerate() {
            let ahead = span.slots.get(index + KEYS_AHEAD).unwrap_or(slot) * stride;
            fetch(simd, keys, ahead, size);
            fetch(simd, values, ahead, size);
            let panel = &mut packed_keys[index / width * width * size..][..width * size];
            for (step, key) in panel.chunks_exact_mut(width).zip(&keys[slot * stride..][..size]) {
                step[index % width] = *key;
            }
            for (panel, values) in values[slot * stride..][..size].chunks(width).enumerate() {
                let place = &mut packed_values[(panel * count + index) * width..][..width];
                if values.len() == width {
                    place.copy_from_slice(values)
                } else {
                    place[..values.len()].copy_from_slice(values)
                }
            }
        }

        for first in span.rows.clone().step_by(QUERIES_AT_ONCE) {
            let rows = QUERIES_AT_ONCE.min(span.rows.end - first);
            let bias = Zeroable::zeroed();
            let seen = span.seen_by(first).start..span.seen_by(first + rows - 1).end;
            let matrix = &Shared::new(scores, padded_count);
            let queries = &self.queries[first * row_stride + task_heads.start * size..];
            for panel in seen.start / width..seen.end.div_ceil(width) {
                let weights = cast_slice(&packed_keys[panel * width * size..][..width * size]);
                let target = Target { matrix, columns: panel * width..(panel + 1) * width, bias };
                let keys = Floats::<S, FP32> { weights, ahead: 0, rows: queries, row_stride };
                // SAFETY: the scratch is this thread's own.
                unsafe { tile::run(simd, &keys, 0..rows, &target) };
            }
            for (row, scores) in (first..first + rows).zip(scores.chunks_exact_mut(padded_count)) {
                let visible = span.seen_by(row);
                scores[seen.start..visible.start].fill(0.0);
                scores[visible.end..seen.end].fill(0.0);
                softmax(simd, &mut scores[visible], scale);
            }
            let matrix = &Shared::new(mixed, size);
            let shares = &scores[seen.start..];
            for panel in 0..padded_size / width {
                let start = (panel * count + seen.start) * width;
                let weights = cast_slice(&packed_values[start..][..seen.len() * width]);
                let columns = panel * width..size.min((panel + 1) * width);
                let values =
                    Floats::<S, FP32> { weights, ahead: 0, rows: shares, row_stride: padded_count };
                // SAFETY: the scratch is this thread's own.
                unsafe { tile::run(simd, &values, 0..rows, &Target { matrix, columns, bias }) };
            }
            for (row, mixed) in (first..first + rows).zip(mixed.chunks_exact(size)) {
                // SAFETY: no other task has this head of these rows.
                unsafe { self.outputs.part(row, task_heads.start * size..task_heads.end * size) }
                    .copy_from_slice(mixed);
            }
        }
    }
}

#[inline(always)]
fn fetch<S: Lanes>(simd: S, all: &[f32], start: usize, count: usize) {
    for line in 0..count.div_ceil(16) {
        simd.prefetch(all.as_ptr().wrapping_add(start + 16 * line));
    }
}
