//! Attention within each sequence of a batch, by libtorch.

use std::ops::Range;

use berth_checkpoint::spec::Window;
use tch::Tensor;

use crate::{
    attend::{self, Scoring},
    options::{Result, TensorOptions},
};

/// Up to this length, a CPU takes longer to begin a call than to compute it.
const SHORT: usize = 16;
/// On a GPU, padding of up to this many tokens costs less than another call.
const FREE_PADDING: usize = 64;

pub struct Attention(Vec<Group>);

/// Sequences that attend in one call to libtorch.
pub struct Group {
    sequences: i64,
    mask: Option<Tensor>,
    rows: Rows,
}

enum Rows {
    One {
        start: i64,
        length: i64,
    },
    Padded {
        /// The batch's rows, with each sequence filled up to the longest.
        gathered: Tensor,
        /// Which of those are not padding, and their rows in the batch.
        real: Tensor,
        rows: Tensor,
    },
}

impl Attention {
    pub fn new(lengths: &[usize], window: Window, options: TensorOptions) -> Result<Self> {
        let starts =
            lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length)));
        let mut sequences =
            Vec::from_iter(starts.zip(lengths).map(|(start, length)| start..start + length));
        sequences.sort_by_key(Range::len);
        let mut groups = Vec::new();
        let mut rest = &sequences[..];
        while let Some(shortest) = rest.first() {
            let is_cpu = options.device == tch::Device::Cpu;
            let longest = if is_cpu { SHORT } else { 2 * shortest.len() + FREE_PADDING };
            let count = rest.partition_point(|rows| rows.len() <= longest).max(1);
            let (members, others) = rest.split_at(count);
            groups.push(Group::new(members, window, options)?);
            rest = others;
        }
        Ok(Self(groups))
    }

    /// The inputs are tokens by heads by head size, and the answer has a flat row for each token.
    pub fn apply(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        scoring: &Scoring,
    ) -> Result<Tensor> {
        let mut output = attend::empty_output(queries)?;
        for group in &self.0 {
            group.attend([queries, keys, values], scoring, &mut output)?;
        }
        Ok(output)
    }
}

impl Group {
    /// The longest of the members is last.
    fn new(members: &[Range<usize>], window: Window, options: TensorOptions) -> Result<Self> {
        let last = &members[members.len() - 1];
        let longest = last.len();
        let positions = options.indices(0..longest)?;
        let mut hidden = None;
        if window.before.min(window.after) < longest {
            let ahead = positions.f_sub(&positions.f_unsqueeze(1)?)?;
            let too_early = ahead.f_lt(-(window.before.min(longest) as i64))?;
            hidden = Some(too_early.f_logical_or(&ahead.f_gt(window.after.min(longest) as i64)?)?);
        }
        let mut rows = Rows::One { start: last.start as i64, length: longest as i64 };
        if members.len() > 1 {
            let lengths = options.indices(members.iter().map(Range::len))?.f_view([-1, 1, 1, 1])?;
            let padding = positions.f_ge_tensor(&lengths)?;
            hidden = Some(match hidden {
                Some(far) => padding.f_logical_or(&far)?,
                None => padding,
            });
            // Padding repeats a sequence's own last row: another's could hold a NaN.
            let gathered = members.iter().flat_map(|rows| {
                (rows.start..rows.start + longest).map(|row| row.min(rows.end - 1))
            });
            let starts = (0..).step_by(longest);
            let real = starts.zip(members).flat_map(|(start, rows)| start..start + rows.len());
            rows = Rows::Padded {
                gathered: options.indices(gathered)?,
                real: options.indices(real)?,
                rows: options.indices(members.iter().cloned().flatten())?,
            };
        }
        let mask = hidden.map(|hidden| options.mask(&hidden)).transpose()?;
        Ok(Self { sequences: members.len() as i64, mask, rows })
    }

    fn attend(&self, inputs: [&Tensor; 3], scoring: &Scoring, output: &mut Tensor) -> Result<()> {
        let (_, heads, size) = inputs[0].size3()?;
        let [queries, keys, values] = inputs.map(|all| {
            let picked = match &self.rows {
                Rows::One { start, length } => all.f_narrow(0, *start, *length),
                Rows::Padded { gathered, .. } => all.f_index_select(0, gathered),
            };
            let sharing = heads / all.size3()?.1;
            let picked = if sharing == 1 {
                picked?
            } else {
                picked?.f_repeat_interleave_self_int(sharing, 1, None)?
            };
            picked.f_view([self.sequences, -1, heads, size])?.f_transpose(1, 2)
        });
        let mixed = attend::by_libtorch([queries?, keys?, values?], &self.mask, scoring)?;
        let mixed = mixed.f_transpose(1, 2)?.f_reshape([-1, heads * size])?;
        match &self.rows {
            Rows::One { start, length } => output.f_narrow(0, *start, *length)?.f_copy_(&mixed)?,
            Rows::Padded { real, rows, .. } => {
                _ = output.f_index_copy_(0, rows, &mixed.f_index_select(0, real)?)?
            }
        }
        Ok(())
    }
}
