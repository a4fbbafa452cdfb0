//! Attention within each sequence of a batch, by libtorch.

use std::ops::Range;

use berth_checkpoint::spec::Window;
use tch::Tensor;

use super::relative::RelativeScores;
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
    /// Their places in the batch.
    members: Vec<usize>,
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
        let all = Vec::from_iter(starts.zip(lengths).map(|(start, length)| start..start + length));
        let mut order = Vec::from_iter(0..all.len());
        order.sort_by_key(|&index| lengths[index]);
        let mut groups = Vec::new();
        let mut rest = &order[..];
        while let Some(&shortest) = rest.first() {
            let is_cpu = options.device == tch::Device::Cpu;
            let longest = if is_cpu { SHORT } else { 2 * lengths[shortest] + FREE_PADDING };
            let count = rest.partition_point(|&index| lengths[index] <= longest).max(1);
            let (members, others) = rest.split_at(count);
            groups.push(Group::new(members, &all, window, options)?);
            rest = others;
        }
        Ok(Self(groups))
    }

    /// The inputs are tokens by heads by head size, and the answer has a flat row for each token.
    pub fn apply(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        scoring: &Scoring,
        relative: Option<&RelativeScores>,
    ) -> Result<Tensor> {
        let mut output = attend::empty_output(queries)?;
        for group in &self.0 {
            group.attend([queries, keys, values], scoring, relative, &mut output)?;
        }
        Ok(output)
    }
}

impl Group {
    /// `places` are indices into the rows of `all` the sequences. The longest is last.
    fn new(
        places: &[usize],
        all: &[Range<usize>],
        window: Window,
        options: TensorOptions,
    ) -> Result<Self> {
        let members = &Vec::from_iter(places.iter().map(|&place| all[place].clone()));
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
        Ok(Self { members: places.to_vec(), mask, rows })
    }

    fn attend(
        &self,
        inputs: [&Tensor; 3],
        scoring: &Scoring,
        relative: Option<&RelativeScores>,
        output: &mut Tensor,
    ) -> Result<()> {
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
            picked.f_view([self.members.len() as i64, -1, heads, size])?.f_transpose(1, 2)
        });
        let [queries, keys, values] = [queries?, keys?, values?];
        let mask = match relative {
            Some(scores) => &scores.add_to(self.mask.as_ref(), [&queries, &keys], &self.members)?,
            None => &self.mask,
        };
        let mixed = attend::by_libtorch([queries, keys, values], mask, scoring)?;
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
