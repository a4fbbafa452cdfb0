//! Shares a decoder's cache out between KV blocks and recurrent states, and finds what then fits.

use std::sync::Arc;

use berth_checkpoint::spec::{Front, ModelSpec, Tower};
use berth_config::Batching;
use berth_core::{
    bail,
    cache::{BLOCK_TOKENS, CacheLayout, CachedLayer},
    error::{Error, Result},
    plan::Capacity,
    tensor::Datatype,
    units::Size,
};

use crate::{
    Context,
    schedule::{Budget, Room},
};

const LEAST_PREFIX_CACHE: u64 = 64 << 20;
/// A step reads one state of a sequence's, and writes another.
const LEAST_STATES: usize = 2;
/// Beyond one more for each sequence while a GPU runs ahead: for drafts, and for the prefix cache.
const SPARE_STATES: usize = 16;

/// Where sequences only take turns, more would add to the memory, and not to the rate.
const UNBATCHED_SEQUENCES: usize = 8;

pub struct Fit {
    pub capacity: Capacity,
    pub budget: Budget,
    pub blocks: Room,
    pub states: Room,
    /// The flag that limits a sequence's length.
    pub length_flag: &'static str,
    /// For a model with cross-attention.
    pub max_source: Option<usize>,
}

impl Fit {
    pub fn new(
        spec: &ModelSpec,
        weights: Size,
        (kv_cache, datatype): (Size, Datatype),
        context: &Context,
    ) -> Result<Self> {
        let settings = &context.settings;
        // A CPU is no faster on more, and every sequence waits for the whole step.
        let default_tokens = if context.is_on_cpu() { 256 } else { 2048 };
        let mut budget = Budget {
            tokens: settings.text.max_batch_tokens.unwrap_or(default_tokens),
            sequences: settings.max_batch_size.min(context.batch_requests()),
        };
        let mut bytes = kv_cache.0;
        let mut idle_bytes = match settings.text.prefix_cache_size {
            _ if settings.batching == Batching::Off => 0,
            Some(size) => size.0,
            None => (weights.0 / 2).max(LEAST_PREFIX_CACHE),
        };
        let mut states = Room::default();
        if let state_bytes @ 1.. = (spec.state_size() * size_of::<f32>()) as u64 {
            idle_bytes /= 2;
            states = room_for_states(state_bytes, bytes, idle_bytes, budget)?;
            bytes -= states.capacity as u64 * state_bytes;
            budget.sequences = budget.sequences.min(states.capacity / LEAST_STATES);
        }

        let wanted_length = wanted_length(spec.max_length, context)?;
        // A chunk goes on to the end of an image.
        let image_tokens = spec
            .tower
            .as_ref()
            .filter(|tower| tower.connector.is_some())
            .map_or(0, |tower| tower.max_length);
        let step_tokens = budget.tokens.saturating_add(image_tokens);
        let layout = Arc::new(CacheLayout::new(&spec.cached_layers(), wanted_length, step_tokens));
        let block_bytes = (layout.block_values() * datatype.size()) as u64;
        let cache_blocks = (bytes / block_bytes) as usize;
        let (own_blocks, max_source) = match spec.source_tower() {
            None => (cache_blocks, None),
            // A text is no longer than its answer may be.
            Some(Tower { front: Front::Tokens, .. }) => (cache_blocks / 2, Some(None)),
            Some(tower) => (
                cache_blocks.saturating_sub(tower.max_length.div_ceil(BLOCK_TOKENS)),
                Some(Some(tower.max_length)),
            ),
        };
        let max_length = fit_length(wanted_length, &layout, own_blocks, block_bytes, context)?;
        let sequences = budget.sequences.min(budget.tokens).min(cache_blocks / layout.groups.len());
        Ok(Self {
            capacity: Capacity {
                layout,
                cache_blocks,
                state_slots: states.capacity,
                max_length,
                sequences,
            },
            budget,
            max_source: max_source.map(|fixed| fixed.unwrap_or(max_length)),
            blocks: Room {
                capacity: cache_blocks,
                idle_limit: (idle_bytes / block_bytes) as usize,
            },
            states,
            length_flag: if max_length < wanted_length {
                "--kv-cache-size"
            } else {
                "--max-model-len"
            },
        })
    }

    /// For an engine that keeps its own, and shares no prefixes.
    pub fn without_cache(most: usize, context: &Context) -> Result<Self> {
        let settings = &context.settings;
        let max_length = wanted_length(most, context)?;
        let budget = Budget {
            tokens: settings.text.max_batch_tokens.unwrap_or(2048),
            sequences: settings
                .max_batch_size
                .min(context.batch_requests())
                .min(UNBATCHED_SEQUENCES),
        };
        let layer = CachedLayer { window: usize::MAX, shape: [0, 0] };
        let layout = Arc::new(CacheLayout::new(&[layer], max_length, budget.tokens));
        let cache_blocks = budget.sequences * layout.blocks_for(max_length);
        Ok(Self {
            capacity: Capacity {
                layout,
                cache_blocks,
                state_slots: 0,
                max_length,
                sequences: budget.sequences,
            },
            budget,
            blocks: Room { capacity: cache_blocks, idle_limit: 0 },
            states: Room::default(),
            length_flag: "--max-model-len",
            max_source: None,
        })
    }
}

/// They get at most half of the cache.
fn room_for_states(state_bytes: u64, bytes: u64, idle_bytes: u64, budget: Budget) -> Result<Room> {
    let affordable = (bytes / 2 / state_bytes) as usize;
    if affordable < LEAST_STATES {
        let needed = Size(2 * LEAST_STATES as u64 * state_bytes).rounded_up();
        let given = Size(bytes);
        let problem =
            format!("its recurrent state needs a KV cache of {needed}, and it has {given}");
        return Err(Error::bad_input(problem).advise("raise --kv-cache-size or --memory-limit"));
    }
    let idle_limit = idle_bytes.div_ceil(state_bytes) as usize;
    let running = budget.sequences.min(budget.tokens).saturating_mul(LEAST_STATES + 1);
    let wanted = running.saturating_add(idle_limit).saturating_add(SPARE_STATES);
    Ok(Room { capacity: wanted.min(affordable), idle_limit })
}

fn wanted_length(most: usize, context: &Context) -> Result<usize> {
    let wanted = context.settings.text.max_model_len.unwrap_or(most);
    if wanted > most || wanted < 2 {
        bail!("--max-model-len is {wanted}, but this model takes 2 to {most} tokens");
    }
    Ok(wanted)
}

/// One sequence at its longest must fit the cache.
fn fit_length(
    wanted: usize,
    layout: &CacheLayout,
    blocks: usize,
    block_bytes: u64,
    context: &Context,
) -> Result<usize> {
    let fitting = layout.longest_in(blocks);
    if wanted <= fitting {
        return Ok(wanted);
    }
    let needed = Size(layout.blocks_for(wanted) as u64 * block_bytes).rounded_up();
    let given = Size(blocks as u64 * block_bytes);
    let problem =
        format!("{wanted} tokens need a KV cache of {needed}, and it has {given} for them");
    let mut advice = "raise --kv-cache-size or --memory-limit".to_owned();
    if fitting > 0 && layout.groups.iter().any(|group| group.first_block(wanted) > 0) {
        advice += ", or lower --max-batch-tokens";
    }
    if fitting == 0 {
        return Err(Error::bad_input(problem).advise(advice));
    }
    if context.settings.text.max_model_len.is_some() {
        return Err(Error::bad_input(problem).advise(format!("lower --max-model-len, or {advice}")));
    }
    tracing::warn!(
        model = context.name,
        "{problem}, so a sequence is limited to {fitting}; {advice}"
    );
    Ok(fitting)
}
