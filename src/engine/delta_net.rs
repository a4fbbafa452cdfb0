//! Gated DeltaNet's convolution and recurrence, by libtorch. Many tokens at once become one
//! triangular system of equations.

use berth_checkpoint::spec::DeltaNetSpec;
use berth_core::plan::Chunk;
use berth_kernels::Recurrence;
use tch::{Kind, Tensor};

use crate::{options::Result, weights::Weights};

/// The work grows with the square of this.
const TOKENS_AT_ONCE: usize = 64;

pub fn of_chunks(chunks: &[Chunk]) -> Vec<Recurrence<'_>> {
    let mut end = 0;
    let recurrences = chunks.iter().map(|Chunk { start, tokens, states, .. }| {
        end += tokens.len();
        Recurrence {
            rows: end - tokens.len()..end,
            start: *start,
            from: states.from,
            saves: &states.saves,
        }
    });
    recurrences.collect()
}

/// Given the adapter and the length of each. Nothing is kept of them.
pub fn of_texts(texts: &[(u64, usize)]) -> Vec<Recurrence<'static>> {
    let mut end = 0;
    let recurrences = texts.iter().map(|(_, length)| {
        end += length;
        Recurrence { rows: end - length..end, start: 0, from: None, saves: &[] }
    });
    recurrences.collect()
}

/// All in FP32, and by head of values.
pub struct DeltaRule<'a> {
    spec: &'a DeltaNetSpec,
    /// Heads by tokens by queries, keys and values.
    channels: Tensor,
    /// Heads by taps by the same.
    convolution: Tensor,
    /// Both are heads by tokens by one.
    strengths: Tensor,
    log_decays: Tensor,
}

impl<'a> DeltaRule<'a> {
    /// `parts` are those of the spec's input.
    pub fn new(weights: &Weights, spec: &'a DeltaNetSpec, parts: &[Tensor]) -> Result<Self> {
        let parameter = |id| weights.parameter(id);
        let exact = |part: &Tensor| part.f_to_kind(Kind::Float);
        let by_head = |parts: &[Tensor]| -> Result<Tensor> {
            let sharing = (spec.value_heads / spec.key_heads) as i64;
            let heads = |part: &Tensor, size: usize| part.f_unflatten(1, [-1, size as i64]);
            let shared =
                |part| heads(part, spec.key_size)?.f_repeat_interleave_self_int(sharing, 1, None);
            let all = [shared(&parts[0])?, shared(&parts[1])?, heads(&parts[2], spec.value_size)?];
            Ok(exact(&Tensor::f_cat(&all, 2)?)?.f_transpose(0, 1)?)
        };
        let widths =
            Vec::from_iter(weights.shard.widths(&spec.input).take(3).map(|width| width as i64));
        let taps = parameter(spec.convolution)?.f_squeeze_dim(1)?.f_transpose(0, 1)?;
        let rates = exact(&parts[5])?.f_add(&parameter(spec.decay[1])?)?.f_softplus()?;
        let log_decays = rates.f_mul(&parameter(spec.decay[0])?.f_exp()?)?.f_neg()?;
        let columns = |rows: Tensor| rows.f_transpose(0, 1)?.f_unsqueeze(2);
        Ok(Self {
            spec,
            channels: by_head(parts)?,
            convolution: by_head(&taps.f_split_with_sizes(widths, 1)?)?,
            strengths: columns(exact(&parts[4])?.f_sigmoid()?)?,
            log_decays: columns(log_decays)?,
        })
    }

    /// Tokens by heads by values. `states` is slots by this layer's part of each.
    pub fn apply(&self, sequences: &[Recurrence<'_>], states: Option<&Tensor>) -> Result<Tensor> {
        let heads = self.channels.size3()?.0;
        let slot =
            |slot: usize| states.map(|all| all.f_get(slot as i64)?.f_view([heads, -1])).transpose();
        let mut outputs = Vec::new();
        for Recurrence { rows, start, from, saves } in sequences {
            let empty = || {
                Tensor::f_zeros(
                    [heads, self.spec.head_state() as i64],
                    (Kind::Float, self.channels.device()),
                )
            };
            let mut state = from.map(slot).transpose()?.flatten().map_or_else(empty, Ok)?;
            let mut done = *start;
            while done < start + rows.len() {
                let stops = saves.iter().map(|save| save.0).filter(|&stop| stop > done);
                let end = stops.fold((start + rows.len()).min(done + TOKENS_AT_ONCE), usize::min);
                outputs.push(self.advance(&mut state, rows.start + done - start, end - done)?);
                for save in saves.iter().filter(|save| save.0 == end) {
                    slot(save.1)?.map(|mut place| place.f_copy_(&state)).transpose()?;
                }
                done = end;
            }
        }
        Ok(Tensor::f_cat(&outputs, 1)?.f_transpose(0, 1)?.f_contiguous()?)
    }

    /// Takes some rows into a state, which is replaced and not written to.
    fn advance(&self, state: &mut Tensor, first_row: usize, count: usize) -> Result<Tensor> {
        let count = count as i64;
        let own = |all: &Tensor| all.f_narrow(1, first_row as i64, count);
        let (heads, taps, channels) = self.convolution.size3()?;
        let key_size = self.spec.key_size as i64;
        let value_size = self.spec.value_size as i64;
        let matrix =
            state.f_narrow(1, 0, key_size * value_size)?.f_reshape([heads, key_size, -1])?;
        let earlier = state.f_slice(1, key_size * value_size, None, 1)?.f_reshape([
            heads,
            taps - 1,
            channels,
        ])?;

        let tokens = Tensor::f_cat(&[earlier, own(&self.channels)?], 1)?;
        let windows = tokens.f_unfold(1, taps, 1)?;
        let weighted = windows.f_mul(&self.convolution.f_transpose(1, 2)?.f_unsqueeze(1)?)?;
        let convolved = weighted.f_sum_dim_intlist(3, false, Kind::Float)?.f_silu()?;
        let parts = convolved.f_split_with_sizes([key_size, key_size, value_size], 2)?;
        let queries = unit_length(&parts[0])?.f_div_scalar((key_size as f64).sqrt())?;
        let keys = unit_length(&parts[1])?;
        let by_key = keys.f_transpose(1, 2)?;

        // What is left at each token of the old matrix, and of each earlier token's change.
        let strengths = own(&self.strengths)?;
        let log_kept = own(&self.log_decays)?.f_cumsum(1, Kind::Float)?;
        let kept = log_kept.f_exp()?;
        let fading = log_kept.f_sub(&log_kept.f_transpose(1, 2)?)?.f_tril(0)?.f_exp()?.f_tril(0)?;

        let errors = parts[2].f_sub(&keys.f_bmm(&matrix)?.f_mul(&kept)?)?.f_mul(&strengths)?;
        let overlaps = keys.f_bmm(&by_key)?.f_mul(&fading)?.f_mul(&strengths)?;
        let changes = overlaps.f_linalg_solve_triangular(&errors, false, true, true)?;
        let recent = queries.f_bmm(&by_key)?.f_mul(&fading)?.f_bmm(&changes)?;
        let output = queries.f_bmm(&matrix)?.f_mul(&kept)?.f_add(&recent)?;

        let last = |all: &Tensor| all.f_narrow(1, count - 1, 1);
        let written = by_key.f_mul(&last(&fading)?)?.f_bmm(&changes)?;
        let matrix = matrix.f_mul(&last(&kept)?)?.f_add(&written)?;
        let earlier = tokens.f_narrow(1, count, taps - 1)?;
        *state = Tensor::f_cat(&[matrix.f_flatten(1, 2)?, earlier.f_flatten(1, 2)?], 1)?;
        Ok(output)
    }
}

fn unit_length(vectors: &Tensor) -> Result<Tensor> {
    let squares = vectors.f_square()?.f_sum_dim_intlist(2, true, Kind::Float)?;
    Ok(vectors.f_mul(&squares.f_add_scalar(1e-6)?.f_rsqrt()?)?)
}
