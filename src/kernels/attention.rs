//! Attention, straight from the blocks of a cache. There is one way for any number of queries, so
//! a token has the same bits in a prompt, in a draft, and by itself.

use std::{cell::RefCell, f32::consts::LOG2_E, marker::PhantomData, ops::Range};

use bytemuck::cast_slice_mut;

use crate::{
    cache::{BLOCK_TOKENS, Cache},
    element::{Element, with_element},
    isa::{Isa, Kernel, Lanes, Units},
    pointwise::{exp2, tanh},
    shared::Shared,
    team::spread,
    tile::{self, Tiled, accumulate, in_tiles, parts_of, rows_at},
};

/// How many queries, each one head of one token, share the keys that are in the CPU's cache.
const QUERIES_AT_ONCE: usize = 24;
const KEYS_AT_ONCE: usize = 256;
/// The widest two vectors.
const PADDING: usize = 32;

#[derive(Clone, Copy, Default)]
pub struct Heads<'a> {
    pub query_heads: usize,
    pub scale: f32,
    /// How many keys a query sees before its own, and after it.
    pub before: usize,
    pub after: usize,
    /// A tanh keeps each score below this.
    pub soft_cap: Option<f32>,
    /// By query head, what a score loses for each token between its query and its key.
    pub slopes: Option<&'a [f32]>,
    pub bias: Option<DistanceBias<'a>>,
    /// By query head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
}

/// What is added to a score before it is scaled.
#[derive(Clone, Copy)]
pub struct DistanceBias<'a> {
    /// By query head, and then by the key's position, with the query's own in the middle. The two
    /// ends go on for ever.
    pub table: &'a [f32],
    /// How far those are from the middle.
    pub reach: usize,
}

impl Heads<'_> {
    /// The scores are not yet scaled, and the first is for the key `distance` before the query.
    #[inline(always)]
    fn adjust(&self, head: usize, distance: usize, scores: &mut [f32]) {
        if let Some(cap) = self.soft_cap.map(|cap| cap / self.scale) {
            for score in scores.iter_mut() {
                *score = cap * tanh(*score / cap);
            }
        }
        if let Some(slope) = self.slopes.map(|slopes| slopes[head] / self.scale) {
            for (key, score) in (-(distance as i32)..).zip(scores.iter_mut()) {
                *score = slope.mul_add(key as f32, *score);
            }
        }
        if let Some(DistanceBias { table, reach }) = self.bias {
            let own = &table[head * (2 * reach + 1)..][..=2 * reach];
            let near_biases = &own[reach.saturating_sub(distance)..];
            let (early, rest) =
                scores.split_at_mut(distance.saturating_sub(reach).min(scores.len()));
            let (near, late) = rest.split_at_mut(near_biases.len().min(rest.len()));
            for (score, bias) in near.iter_mut().zip(near_biases) {
                *score += bias;
            }
            for (scores, bias) in [(early, own[0]), (late, own[2 * reach])] {
                for score in scores {
                    *score += bias;
                }
            }
        }
    }
}

/// Some neighbouring tokens of one sequence.
#[derive(Clone)]
pub struct Span<'a> {
    pub rows: Range<usize>,
    /// The position of the first.
    pub start: usize,
    /// How many tokens of the sequence have been stored.
    pub length: usize,
    /// How many of its blocks came before `blocks`. None of these tokens sees them.
    pub first_block: usize,
    pub blocks: &'a [usize],
    /// Its tokens see up to `length`, whatever their heads allow after them.
    pub sees_ahead: bool,
}

impl Span<'_> {
    /// Pieces that make good tasks.
    pub fn split(self) -> impl Iterator<Item = Self> {
        self.rows.clone().step_by(QUERIES_AT_ONCE).map(move |first| Self {
            rows: first..self.rows.end.min(first + QUERIES_AT_ONCE),
            start: self.start + first - self.rows.start,
            ..self
        })
    }
}

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// A token's queries start a row of `stride`, and its row of `outputs` is as wide as they are. The
/// spans are in order, and do not overlap.
pub fn attend(
    isa: Isa,
    heads: Heads<'_>,
    (queries, stride): (&[f32], usize),
    cache: &mut Cache<'_>,
    spans: &[Span<'_>],
    outputs: &mut [f32],
) {
    assert!(spans.is_sorted_by(|first, second| first.rows.end <= second.rows.start));
    let cache = &*cache;
    let outputs = &Shared::new(outputs, heads.query_heads * cache.head_size);
    let sharing = heads.query_heads / cache.heads;
    spread(cache.heads * spans.len(), &|run| {
        SCRATCH.with_borrow_mut(|scratch| {
            for task in run {
                let span = &spans[task % spans.len()];
                let head = task / spans.len();
                let next = (task + 1).min(cache.heads * spans.len() - 1);
                let next = (&spans[next % spans.len()], next / spans.len());
                let count = span.rows.len() * sharing;
                for first in (0..count).step_by(QUERIES_AT_ONCE) {
                    let own = first..count.min(first + QUERIES_AT_ONCE);
                    with_element!(cache.float, T => {
                        let keys = Keys { cache, span, head, next, element: PhantomData::<T> };
                        isa.run(Task { heads, queries, stride, keys, own, outputs, scratch })
                    });
                }
            }
        });
    });
}

/// One head of one sequence.
#[derive(Clone, Copy)]
struct Keys<'a, T> {
    cache: &'a Cache<'a>,
    span: &'a Span<'a>,
    head: usize,
    /// The span and the head that this thread is likely to take next.
    next: (&'a Span<'a>, usize),
    element: PhantomData<T>,
}

impl<T> Keys<'_, T> {
    /// The head's part of the block that holds a position, or else of the nearest block.
    #[inline(always)]
    fn part(&self, position: usize) -> *const T {
        let Span { first_block, blocks, .. } = *self.span;
        let index = (position / BLOCK_TOKENS).saturating_sub(first_block).min(blocks.len() - 1);
        self.cache.part(blocks[index], self.head)
    }

    /// What will be read so many positions on, which past the last is the start of the next task.
    #[inline(always)]
    fn part_ahead(&self, position: usize, step: usize) -> *const T {
        let Some(within) = position.checked_sub(self.span.length.next_multiple_of(step)) else {
            return self.part(position);
        };
        let (span, head) = self.next;
        Self { span, head, ..*self }.part(span.first_block * BLOCK_TOKENS + within)
    }
}

struct Task<'a, T> {
    heads: Heads<'a>,
    queries: &'a [f32],
    stride: usize,
    keys: Keys<'a, T>,
    /// Of the span's queries that share these keys, counted by token and then by head.
    own: Range<usize>,
    outputs: &'a Shared<'a, f32>,
    scratch: &'a mut Vec<f32>,
}

impl<T: Element> Kernel for Task<'_, T> {
    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        let Self { heads, queries, stride, keys, own, outputs, scratch } = self;
        let span = keys.span;
        let size = keys.cache.head_size;
        let sharing = heads.query_heads / keys.cache.heads;
        let count = own.len();
        let mut places = [(0, 0); QUERIES_AT_ONCE];
        let mut token = own.start / sharing;
        let mut head = own.start % sharing;
        for place in &mut places[..count] {
            *place = (token, (keys.head * sharing + head) * size);
            head += 1;
            if head == sharing {
                head = 0;
                token += 1;
            }
        }
        let starts = places.map(|(token, column)| (span.rows.start + token) * stride + column);
        let visible = |query: usize| {
            let position = span.start + places[query].0;
            let after = if span.sees_ahead { usize::MAX } else { heads.after };
            position.saturating_sub(heads.before)
                ..span.length.min(after.saturating_add(position + 1))
        };
        let seen = visible(0).start..visible(count - 1).end;
        // A position is always in the same lane, so its row's sum does not depend on the others.
        let step = 2 * U::LANES;
        let origin = seen.start / step * step;
        let width = (seen.end - origin).next_multiple_of(step);
        let padded_size = size.next_multiple_of(step);
        let length = count * (width + padded_size);
        scratch.resize(scratch.len().max(length + PADDING), 0.0);
        let aligned = scratch.as_ptr().align_offset(64).min(PADDING);
        let (scores, mixed) = scratch[aligned..][..length].split_at_mut(count * width);
        let pieces = (origin..seen.end).step_by(KEYS_AT_ONCE);
        let pieces = pieces.map(|first| first..seen.end.min(first + KEYS_AT_ONCE));

        for positions in pieces.clone() {
            let scores = &mut scores[positions.start - origin..];
            let starts = &starts;
            in_tiles(0..count, Score { units, keys, positions, queries, starts, scores, width });
        }
        let mut totals = [0.0; QUERIES_AT_ONCE];
        for (query, scores) in scores.chunks_exact_mut(width).enumerate() {
            let visible = visible(query);
            let (token, column) = places[query];
            let head = column / size;
            heads.adjust(head, span.start + token - origin, scores);
            totals[query] = to_weights(
                units.simd(),
                scores,
                visible.start - origin..visible.end - origin,
                heads.scale,
                heads.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head] / heads.scale),
            );
        }
        mixed.fill(0.0);
        for positions in pieces {
            let positions = positions.start.max(seen.start)..positions.end;
            let weights = &scores[positions.start - origin..];
            in_tiles(0..count, Mix { units, keys, positions, weights, width, mixed, padded_size });
        }
        for (query, mixed) in mixed.chunks_exact(padded_size).enumerate() {
            let (token, column) = places[query];
            // SAFETY: no other task has this head of this token.
            let output = unsafe { outputs.part(span.rows.start + token, column..column + size) };
            let inverse = 1.0 / totals[query];
            for (output, mixed) in output.iter_mut().zip(mixed) {
                *output = mixed * inverse;
            }
        }
    }
}

/// A softmax over the visible scores and a sink, less its division. Returns what to divide by.
#[inline(always)]
fn to_weights<S: Lanes>(
    simd: S,
    scores: &mut [f32],
    visible: Range<usize>,
    scale: f32,
    sink: f32,
) -> f32 {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let (pairs, _) = S::as_mut_simd_f32s(scores).0.as_chunks_mut::<2>();
    let mut best = simd.splat_f32s(sink);
    for [a, b] in &*pairs {
        best = simd.max_f32s(best, simd.max_f32s(*a, *b));
    }
    let best = simd.reduce_max_f32s(best);
    let mut total = simd.splat_f32s(0.0);
    for pair in pairs {
        for score in cast_slice_mut::<_, f32>(pair) {
            *score = weight(*score, best, scale);
        }
        total = simd.add_f32s(total, simd.add_f32s(pair[0], pair[1]));
    }
    simd.reduce_sum_f32s(total) + weight(sink, best, scale)
}

#[inline(always)]
fn weight(score: f32, best: f32, scale: f32) -> f32 {
    let power = (score - best) * (scale * LOG2_E);
    // Further below, a weight adds nothing, and its products would be slow subnormals.
    if power < -80.0 { 0.0 } else { exp2(power) }
}

/// Queries times keys.
struct Score<'a, U, T> {
    units: U,
    keys: Keys<'a, T>,
    positions: Range<usize>,
    queries: &'a [f32],
    starts: &'a [usize],
    scores: &'a mut [f32],
    width: usize,
}

impl<U: Units, T: Element> Tiled for Score<'_, U, T> {
    const MOST_ROWS: usize = U::ROWS;

    /// Slots past the last token give scores that nobody reads.
    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first: usize) {
        let simd = self.units.simd();
        let size = self.keys.cache.head_size;
        let half = BLOCK_TOKENS * size;
        let rows = rows_at::<_, ROWS>(self.queries, size, |row| self.starts[first + row]);
        for position in self.positions.clone().step_by(2 * U::LANES) {
            let [a, b] = [position, position + U::LANES]
                .map(|at| self.keys.part(at).wrapping_add(half + at % BLOCK_TOKENS));
            // Blocks lie far apart, so the CPU cannot guess which comes next.
            let ahead = [0, BLOCK_TOKENS]
                .map(|block| self.keys.part_ahead(position + PADDING + block, 2 * U::LANES));
            let mut sums = simd.zeros();
            accumulate(
                simd,
                &mut sums,
                rows,
                #[inline(always)]
                |dimension| {
                    let at = dimension * BLOCK_TOKENS;
                    // One cache line at a time, through its values and then its keys.
                    for block in &ahead[..(2 * U::LANES).div_ceil(BLOCK_TOKENS)] {
                        for line in 0..size_of::<T>() / 2 {
                            simd.prefetch(block.wrapping_add(2 * at + line * BLOCK_TOKENS));
                        }
                    }
                    // SAFETY: a block has a whole number of vectors for each dimension.
                    unsafe { [T::load_at(simd, a.add(at)), T::load_at(simd, b.add(at))] }
                },
            );
            for (row, sums) in sums.into_iter().enumerate() {
                let start = (first + row) * self.width + position - self.positions.start;
                tile::store::<U::Simd>(sums, &mut self.scores[start..][..2 * U::LANES]);
            }
        }
    }
}

/// Weights times values, added to `mixed`.
struct Mix<'a, U, T> {
    units: U,
    keys: Keys<'a, T>,
    positions: Range<usize>,
    weights: &'a [f32],
    width: usize,
    mixed: &'a mut [f32],
    padded_size: usize,
}

impl<U: Units, T: Element> Tiled for Mix<'_, U, T> {
    const MOST_ROWS: usize = U::ROWS;

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first: usize) {
        let simd = self.units.simd();
        let size = self.keys.cache.head_size;
        let Range { start, end } = self.positions;
        let rows = rows_at::<_, ROWS>(self.weights, end - start, |row| (first + row) * self.width);
        for column in (0..size).step_by(2 * U::LANES) {
            let place = |row: usize| (first + row) * self.padded_size + column;
            let second = if column + U::LANES < size { U::LANES } else { 0 };
            let mut sums = simd.zeros();
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = tile::load(simd, &self.mixed[place(row)..]);
            }
            let mut position = start;
            while position < end {
                let token = position % BLOCK_TOKENS;
                let count = (BLOCK_TOKENS - token).min(end - position);
                let values = self.keys.part(position).wrapping_add(token * size + column);
                accumulate(
                    simd,
                    &mut sums,
                    parts_of(rows, position - start, count),
                    #[inline(always)]
                    |token| {
                        let at = values.wrapping_add(token * size);
                        // SAFETY: a vector that passes the last value ends within the keys.
                        unsafe { [T::load_at(simd, at), T::load_at(simd, at.add(second))] }
                    },
                );
                position += count;
            }
            for (row, sums) in sums.into_iter().enumerate() {
                tile::store::<U::Simd>(sums, &mut self.mixed[place(row)..][..2 * U::LANES]);
            }
        }
    }
}
