//! Gated DeltaNet's convolution and recurrence. It goes token by token, so a token has the same
//! bits however its sequence is cut.

use std::{cell::RefCell, ops::Range};

use crate::{
    isa::Isa,
    pointwise::{silu, sum_of},
    shared::Shared,
    team::spread,
};

/// So many columns of a head's matrix stay in the first cache between its two readings.
const COLUMNS: usize = 32;

pub struct DeltaRule<'a> {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// For each value of the queries, keys and values, a weight for each of its last few tokens.
    pub convolution: &'a [f32],
    /// By head of values.
    pub log_rates: &'a [f32],
    pub rate_biases: &'a [f32],
}

/// One sequence's new tokens.
pub struct Recurrence<'a> {
    pub rows: Range<usize>,
    /// How many tokens came before.
    pub start: usize,
    /// The slot that has their state, if there were any.
    pub from: Option<usize>,
    /// After so many tokens in all, the state goes to this slot.
    pub saves: &'a [(usize, usize)],
}

/// Slots of `width` floats, in each of which this layer's heads follow one another from `offset`.
pub struct States<'a> {
    pub all: &'a mut [f32],
    pub width: usize,
    pub offset: usize,
}

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// A row of `inputs` has the queries, keys, values and gates, and then for each head how strongly
/// it writes, and how fast it forgets. A row of `outputs` is as wide as the values.
///
/// # Safety
/// No slot that is saved to is named twice.
pub unsafe fn recur(
    isa: Isa,
    rule: &DeltaRule<'_>,
    inputs: &[f32],
    states: States<'_>,
    sequences: &[Recurrence<'_>],
    outputs: &mut [f32],
) {
    assert!(sequences.is_sorted_by(|first, second| first.rows.end <= second.rows.start));
    let slots = Shared::new(states.all, states.width);
    let outputs = Shared::new(outputs, rule.value_heads * rule.value_size);
    let size = rule.state_size();
    spread(sequences.len() * rule.value_heads, &|run| {
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(size + (rule.taps() + 2) * rule.channels(), 0.0);
            for task in run {
                let sequence = &sequences[task / rule.value_heads];
                let index = task % rule.value_heads;
                let own = states.offset + index * size..states.offset + (index + 1) * size;
                let mut head = Head::new(rule, index, scratch);
                match sequence.from {
                    Some(slot) => {
                        // SAFETY: nothing saves to this slot.
                        head.state.copy_from_slice(unsafe { slots.read(slot, own.clone()) })
                    }
                    None => head.state.fill(0.0),
                }
                for (count, row) in (sequence.start + 1..).zip(sequence.rows.clone()) {
                    let input = &inputs[row * rule.input_width()..][..rule.input_width()];
                    let columns = index * rule.value_size..(index + 1) * rule.value_size;
                    // SAFETY: no other task has this head of this row.
                    let output = unsafe { outputs.part(row, columns) };
                    isa.vectorise(
                        #[inline(always)]
                        || head.step(input, output),
                    );
                    for &(_, slot) in sequence.saves.iter().filter(|save| save.0 == count) {
                        // SAFETY: no other task has this head of this slot.
                        unsafe { slots.part(slot, own.clone()) }.copy_from_slice(head.state);
                    }
                }
            }
        });
    });
}

impl DeltaRule<'_> {
    /// A head's queries, keys and values.
    fn channels(&self) -> usize {
        2 * self.key_size + self.value_size
    }

    fn all_channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }

    fn input_width(&self) -> usize {
        self.all_channels() + self.value_heads * (self.value_size + 2)
    }

    fn taps(&self) -> usize {
        self.convolution.len() / self.all_channels()
    }

    fn state_size(&self) -> usize {
        self.key_size * self.value_size + (self.taps() - 1) * self.channels()
    }
}

/// One head of values. Those that share queries and keys each convolve them again, which costs
/// little, and makes each head's state its own.
struct Head<'a> {
    rule: &'a DeltaRule<'a>,
    index: usize,
    /// Where a row has its queries, keys and values.
    parts: [Range<usize>; 3],
    /// The matrix, as keys by values, and then the channels of the last few tokens.
    state: &'a mut [f32],
    /// The convolution's, by token and then by channel.
    weights: &'a [f32],
    newest: &'a mut [f32],
    convolved: &'a mut [f32],
}

impl<'a> Head<'a> {
    fn new(rule: &'a DeltaRule<'a>, index: usize, scratch: &'a mut [f32]) -> Self {
        let DeltaRule { key_heads, value_heads, key_size, value_size, .. } = *rule;
        let key_head = index / (value_heads / key_heads);
        let parts = [
            (key_head * key_size, key_size),
            ((key_heads + key_head) * key_size, key_size),
            (2 * key_heads * key_size + index * value_size, value_size),
        ]
        .map(|(start, size)| start..start + size);
        let channels = rule.channels();
        let taps = rule.taps();
        let (state, rest) = scratch.split_at_mut(rule.state_size());
        let (weights, rest) = rest.split_at_mut(taps * channels);
        let (newest, convolved) = rest.split_at_mut(channels);
        for (own, channel) in parts.iter().cloned().flatten().enumerate() {
            for tap in 0..taps {
                weights[tap * channels + own] = rule.convolution[channel * taps + tap];
            }
        }
        Self { rule, index, parts, state, weights, newest, convolved }
    }

    #[inline(always)]
    fn step(&mut self, input: &[f32], output: &mut [f32]) {
        self.convolve(input);
        let DeltaRule { value_heads, key_size, value_size, .. } = *self.rule;
        let (queries, rest) = self.convolved.split_at_mut(key_size);
        let (keys, values) = rest.split_at_mut(key_size);
        set_length(queries, 1.0 / (key_size as f32).sqrt());
        set_length(keys, 1.0);
        let by_head = &input[input.len() - 2 * value_heads + self.index..];
        let rate = softplus(by_head[value_heads] + self.rule.rate_biases[self.index]);
        let update = Update {
            queries,
            keys,
            values,
            strength: 1.0 / (1.0 + (-by_head[0]).exp()),
            kept: (-self.rule.log_rates[self.index].exp() * rate).exp(),
        };
        let matrix = &mut self.state[..key_size * value_size];
        let whole = value_size / COLUMNS * COLUMNS;
        for first in (0..whole).step_by(COLUMNS) {
            update.apply::<COLUMNS>(matrix, first, output);
        }
        for first in whole..value_size {
            update.apply::<1>(matrix, first, output);
        }
    }

    #[inline(always)]
    fn convolve(&mut self, input: &[f32]) {
        let channels = self.newest.len();
        let mut start = 0;
        for part in &self.parts {
            self.newest[start..][..part.len()].copy_from_slice(&input[part.clone()]);
            start += part.len();
        }
        let earlier = &mut self.state[self.rule.key_size * self.rule.value_size..];
        self.convolved.fill(0.0);
        let tokens = earlier.chunks_exact(channels).chain([&*self.newest]);
        for (token, weights) in tokens.zip(self.weights.chunks_exact(channels)) {
            for ((sum, value), weight) in self.convolved.iter_mut().zip(token).zip(weights) {
                *sum = value.mul_add(*weight, *sum);
            }
        }
        for sum in self.convolved.iter_mut() {
            *sum = silu(*sum);
        }
        if let Some(last) = earlier.len().checked_sub(channels) {
            earlier.copy_within(channels.., 0);
            earlier[last..].copy_from_slice(self.newest);
        }
    }
}

/// What one token does to a head's matrix.
struct Update<'a> {
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    strength: f32,
    /// The share of the matrix that is not forgotten.
    kept: f32,
}

impl Update<'_> {
    /// Moves what some columns recall for the key toward the value, and reads them for the query.
    #[inline(always)]
    fn apply<const COUNT: usize>(&self, matrix: &mut [f32], first: usize, output: &mut [f32]) {
        let width = self.values.len();
        let mut change = [0.0; COUNT];
        for (row, key) in matrix.chunks_exact(width).zip(self.keys) {
            for (recalled, entry) in change.iter_mut().zip(&row[first..first + COUNT]) {
                *recalled = entry.mul_add(*key, *recalled);
            }
        }
        for (change, value) in change.iter_mut().zip(&self.values[first..first + COUNT]) {
            *change = self.strength * (value - self.kept * *change);
        }
        let mut sums = [0.0; COUNT];
        for ((row, key), query) in matrix.chunks_exact_mut(width).zip(self.keys).zip(self.queries) {
            let row = &mut row[first..first + COUNT];
            for column in 0..COUNT {
                row[column] = row[column].mul_add(self.kept, key * change[column]);
                sums[column] = row[column].mul_add(*query, sums[column]);
            }
        }
        output[first..first + COUNT].copy_from_slice(&sums);
    }
}

#[inline(always)]
fn set_length(vector: &mut [f32], length: f32) {
    let factor = length / (sum_of(vector, |value| value * value) + 1e-6).sqrt();
    for value in vector {
        *value *= factor;
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
