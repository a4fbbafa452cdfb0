//! Attention within each sequence of a batch.

use tch::Tensor;

use crate::engine::{
    kernels::{self, Heads, Isa, Memory, Span},
    layer::{Place, Result},
    transfer::{floats, floats_mut},
};

/// Up to this length, a CPU takes longer to begin a call than to compute it.
const SHORT: usize = 16;
/// On a GPU, padding of up to this many tokens costs less than another call.
const FREE_PADDING: usize = 64;

pub struct Attention {
    heads: i64,
    groups: Vec<Group>,
}

/// Sequences that attend in one call.
enum Group {
    ByKernel(Isa, Vec<Span>),
    One {
        start: i64,
        length: i64,
    },
    Padded {
        /// The batch's rows, with each sequence filled up to the longest.
        gathered: Tensor,
        mask: Tensor,
        /// Which of those are not padding, and their rows in the batch.
        real: Tensor,
        rows: Tensor,
    },
}

impl Attention {
    pub fn new(lengths: &[usize], heads: usize, place: Place) -> Result<Self> {
        let starts =
            lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length)));
        let mut spans: Vec<(usize, usize)> = lengths.iter().copied().zip(starts).collect();
        if let Some(isa) = place.isa {
            let span = |(length, start)| Span {
                rows: start..start + length,
                slots: (start..start + length).collect(),
                window: None,
            };
            return Ok(Self {
                heads: heads as i64,
                groups: vec![Group::ByKernel(isa, spans.into_iter().map(span).collect())],
            });
        }
        spans.sort();
        let (mut groups, mut rest) = (Vec::new(), &spans[..]);
        while let Some(&(shortest, _)) = rest.first() {
            let longest =
                if place.device == tch::Device::Cpu { SHORT } else { 2 * shortest + FREE_PADDING };
            let (members, others) =
                rest.split_at(rest.partition_point(|&(length, _)| length <= longest).max(1));
            groups.push(Group::new(members, place)?);
            rest = others;
        }
        Ok(Self { heads: heads as i64, groups })
    }

    /// Queries, keys, values and the answer all have a flat row for each token.
    pub fn apply(&self, inputs: [&Tensor; 3]) -> Result<Tensor> {
        let (mut output, width) = (inputs[0].f_empty_like()?, inputs[0].size2()?.1);
        let size = width / self.heads;
        let scale = 1.0 / (size as f64).sqrt();
        let attend = |pick: &dyn Fn(&Tensor) -> Result<Tensor>,
                      sequences: i64,
                      mask: Option<&Tensor>| {
            let [queries, keys, values] = inputs
                .map(|all| pick(all)?.f_view([sequences, -1, self.heads, size])?.f_transpose(1, 2));
            Tensor::f_scaled_dot_product_attention(
                &queries?, &keys?, &values?, mask, 0.0, false, scale, false,
            )?
            .f_transpose(1, 2)?
            .f_reshape([-1, width])
        };
        for group in &self.groups {
            match group {
                Group::ByKernel(isa, spans) => {
                    let count = self.heads as usize;
                    let heads = Heads {
                        of_queries: count,
                        of_keys: count,
                        size: size as usize,
                        scale: scale as f32,
                    };
                    let memory = Memory {
                        keys: floats(inputs[1])?,
                        values: floats(inputs[2])?,
                        stride: width as usize,
                    };
                    kernels::attend(
                        *isa,
                        heads,
                        floats(inputs[0])?,
                        memory,
                        spans,
                        floats_mut(&mut output)?,
                    );
                }
                &Group::One { start, length } => {
                    let own = |all: &Tensor| all.f_narrow(0, start, length);
                    own(&output)?.f_copy_(&attend(&own, 1, None)?)?;
                }
                Group::Padded { gathered, mask, real, rows } => {
                    let mixed =
                        attend(&|all| all.f_index_select(0, gathered), mask.size()[0], Some(mask))?;
                    _ = output.f_index_copy_(0, rows, &mixed.f_index_select(0, real)?)?;
                }
            }
        }
        Ok(output)
    }
}

impl Group {
    /// Each member is a length and a first row, and the longest is last.
    fn new(members: &[(usize, usize)], place: Place) -> Result<Self> {
        let (longest, start) = members[members.len() - 1];
        if members.len() == 1 {
            return Ok(Self::One { start: start as i64, length: longest as i64 });
        }
        // Padding repeats a sequence's own last row: another's could hold a NaN.
        let gathered = members
            .iter()
            .flat_map(|&(length, start)| (0..longest).map(move |at| start + at.min(length - 1)));
        let real = members
            .iter()
            .enumerate()
            .flat_map(|(index, (length, _))| index * longest..index * longest + length);
        let lengths =
            place.indices(members.iter().map(|(length, _)| *length))?.f_view([-1, 1, 1, 1])?;
        let hidden = place.indices(0..longest)?.f_ge_tensor(&lengths)?;
        Ok(Self::Padded {
            gathered: place.indices(gathered)?,
            mask: Tensor::f_zeros(hidden.size(), (place.kind, place.device))?
                .f_masked_fill_(&hidden, f64::NEG_INFINITY)?,
            real: place.indices(real)?,
            rows: place
                .indices(members.iter().flat_map(|&(length, start)| start..start + length))?,
        })
    }
}
