//! Rows times panels of levels. A strip of a panel is unpacked once, into the first cache, and then
//! meets many rows. Each group is summed by itself, and then scaled.

use std::{marker::PhantomData, slice::from_ref};

use bytemuck::{Zeroable, cast, cast_slice};
use pulp::Simd;

use super::{
    Coding, Fine, RUN,
    codes::{Levels, with_code},
    rows::{HEAD_WORDS, RUN_WORDS},
};
use crate::{
    isa::{Floats, Ints, Kernel, Lanes, Units},
    layouts::{Format, Fp16},
    product::{Operands, Task},
    tile::{self, Sums, Tiled, accumulate, in_tiles, parts_of, rows_at},
};

const LINE_BYTES: usize = 64;
/// Further than the levels of a strip reach.
const AHEAD_BYTES: usize = 4 << 10;
/// The steps of a strip. Each has two vectors, for one input in floats or two in 16 bits.
const STEPS: usize = 128;
/// Of the smallest.
const MOST_GROUPS: usize = 16;
const ROWS_AT_ONCE: usize = 96;

pub fn multiply(task: Task<'_>, coding: Coding) {
    let isa = task.operands.matrix.isa;
    with_code!(coding.code, C => isa.run(Panels { task, coding, code: PhantomData::<C> }));
}

struct Panels<'a, C> {
    task: Task<'a>,
    coding: Coding,
    code: PhantomData<C>,
}

/// The `step` and the `least` of each half of a panel.
type Scales<S> = [[Floats<S>; 2]; 2];

/// Some neighbouring groups, unpacked.
struct Strip<S: Lanes> {
    steps: [[Ints<S>; 2]; STEPS],
    scales: [Scales<S>; MOST_GROUPS],
    first_input: usize,
    groups: usize,
}

/// Goes through a panel.
struct Reader<'a, S: Lanes> {
    rest: &'a [Ints<S>],
    of_span: Scales<S>,
    /// How many more inputs that span has.
    left: usize,
}

impl<C: Levels> Kernel for Panels<'_, C> {
    const USES_UNITS: bool = C::IS_WHOLE;

    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        let Self { task: Task { operands, rows, panels }, coding, code } = self;
        let simd = units.simd();
        let mut strip = Strip::<U::Simd> {
            steps: simd.zeros(),
            scales: Zeroable::zeroed(),
            first_input: 0,
            groups: 0,
        };
        let mut totals = simd.zeros::<ROWS_AT_ONCE, _>();
        for index in panels {
            for first_row in rows.clone().step_by(ROWS_AT_ONCE) {
                let totals = &mut totals[..ROWS_AT_ONCE.min(rows.end - first_row)];
                totals.fill(Zeroable::zeroed());
                let rest = cast_slice(operands.matrix.panel(index));
                let mut reader = Reader { rest, of_span: Zeroable::zeroed(), left: 0 };
                strip.first_input = 0;
                while !reader.rest.is_empty() {
                    reader.fill::<C>(simd, coding, &mut strip);
                    in_tiles(
                        0..totals.len(),
                        Tile { units, operands, strip: &strip, first_row, totals, code },
                    );
                    strip.first_input += strip.groups * C::GROUP;
                }
                for (row, totals) in (first_row..).zip(totals) {
                    // SAFETY: no other task has both these rows and this panel.
                    let place = unsafe {
                        operands.outputs.part(row, operands.columns(index, 2 * U::LANES))
                    };
                    tile::store::<U::Simd>(*totals, place);
                }
            }
        }
    }
}

impl<'a, S: Lanes> Reader<'a, S> {
    #[inline(always)]
    fn take(&mut self, count: usize) -> &'a [Ints<S>] {
        let taken;
        (taken, self.rest) = self.rest.split_at(count);
        taken
    }

    #[inline(always)]
    fn fill<C: Levels>(&mut self, simd: S, coding: Coding, strip: &mut Strip<S>) {
        strip.groups = 0;
        for (steps, scales) in strip.steps.chunks_exact_mut(C::STEPS).zip(&mut strip.scales) {
            if self.rest.is_empty() {
                break;
            }
            for line in 0..(C::VECTORS + 2) * size_of::<Ints<S>>() / LINE_BYTES {
                simd.prefetch(
                    self.rest.as_ptr().wrapping_byte_add(AHEAD_BYTES + line * LINE_BYTES),
                );
            }
            if self.left == 0 {
                let head = self.take(if C::IS_WHOLE { 4 } else { 2 });
                let least = &head[head.len() - 2..];
                self.of_span = [[cast(head[0]), cast(head[1])], [cast(least[0]), cast(least[1])]];
                self.left = coding.span;
            }
            *scales = match coding.fine {
                Some(kind) => refined(simd, self.of_span, kind, self.take(1)[0]),
                None => self.of_span,
            };
            C::unpack(simd, self.take(C::VECTORS), steps);
            self.left -= C::GROUP;
            strip.groups += 1;
        }
    }
}

#[inline(always)]
fn refined<S: Lanes>(simd: S, [step, least]: Scales<S>, kind: Fine, bits: Ints<S>) -> Scales<S> {
    let factors = match kind {
        Fine::Fp16 => [Fp16::widen(simd, from_ref(&bits)); 2],
        Fine::Bf16 => [simd.split_bf16(bits); 2],
        Fine::Bytes => [
            [simd.signed_byte(bits, 0), simd.signed_byte(bits, 2)],
            [simd.signed_byte(bits, 1), simd.signed_byte(bits, 3)],
        ],
    };
    [
        [simd.mul_f32s(step[0], factors[0][0]), simd.mul_f32s(step[1], factors[0][1])],
        [simd.mul_f32s(least[0], factors[1][0]), simd.mul_f32s(least[1], factors[1][1])],
    ]
}

/// Adds a strip's products to some rows' totals.
struct Tile<'a, U: Units, C> {
    units: U,
    operands: Operands<'a>,
    strip: &'a Strip<U::Simd>,
    first_row: usize,
    totals: &'a mut [[Floats<U::Simd>; 2]],
    code: PhantomData<C>,
}

impl<U: Units, C: Levels> Tiled for Tile<'_, U, C> {
    const MOST_ROWS: usize = U::ROWS;

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first: usize) {
        let Self { units, operands: Operands { rows, row_words, .. }, strip, first_row, .. } =
            *self;
        let simd = units.simd();
        let rows = rows_at::<_, ROWS>(rows, row_words, |row| (first_row + first + row) * row_words);
        let totals = &mut self.totals[first..][..ROWS];
        // If it knew the length, the compiler would reorder the sums, and run out of registers.
        let length = if ROWS > 2 { std::hint::black_box(C::STEPS) } else { C::STEPS };
        for (group, [step, least]) in strip.scales[..strip.groups].iter().enumerate() {
            let input = strip.first_input + group * C::GROUP;
            let steps = &strip.steps[group * C::STEPS..][..length];
            if !C::IS_WHOLE {
                for (sums, totals) in float_sums(simd, steps, rows, input).iter().zip(&mut *totals)
                {
                    for half in 0..2 {
                        totals[half] = simd.mul_add_e_f32s(sums[half], step[half], totals[half]);
                    }
                }
                continue;
            }
            let runs = parts_of(rows, input / RUN * RUN_WORDS, RUN_WORDS);
            let own_sum = if C::GROUP == RUN { 1 } else { 2 + input % RUN / C::GROUP };
            let sums =
                whole_sums(units, steps, parts_of(runs, HEAD_WORDS + input % RUN / 2, length));
            for ((run, sums), totals) in runs.iter().zip(sums).zip(&mut *totals) {
                for half in 0..2 {
                    let sum = simd.mul_f32s(simd.to_floats(sums[half]), simd.splat_bits(run[0]));
                    let total = simd.mul_add_e_f32s(
                        least[half],
                        simd.splat_bits(run[own_sum]),
                        totals[half],
                    );
                    totals[half] = simd.mul_add_e_f32s(sum, step[half], total);
                }
            }
        }
    }
}

#[inline(always)]
fn whole_sums<U: Units, const ROWS: usize>(
    units: U,
    steps: &[[Ints<U::Simd>; 2]],
    rows: [&[i32]; ROWS],
) -> [[Ints<U::Simd>; 2]; ROWS] {
    let mut sums = units.simd().zeros();
    for (pair, weights) in steps.iter().enumerate() {
        for (row, [a, b]) in rows.iter().zip(&mut sums) {
            // SAFETY: the rows are as long as the steps.
            let values = units.simd().splat_i32s(unsafe { *row.get_unchecked(pair) });
            *a = units.add_pairs(*a, values, weights[0]);
            *b = units.add_pairs(*b, values, weights[1]);
        }
    }
    sums
}

#[inline(always)]
fn float_sums<S: Lanes, const ROWS: usize>(
    simd: S,
    steps: &[[Ints<S>; 2]],
    rows: [&[i32]; ROWS],
    input: usize,
) -> Sums<S, ROWS> {
    let mut floats = [&[][..]; ROWS];
    for (floats, row) in floats.iter_mut().zip(parts_of(rows, input, steps.len())) {
        *floats = cast_slice(row);
    }
    let mut sums = simd.zeros();
    accumulate(
        simd,
        &mut sums,
        floats,
        #[inline(always)]
        |input| [cast(steps[input][0]), cast(steps[input][1])],
    );
    sums
}
