//! The blocks of an encoder's pass. With enough texts, each thread takes some through all the
//! blocks by itself, and helps the others once it has none left.

use std::ops::Range;

use berth_checkpoint::spec::Stack;
use berth_core::cache::Table;
use berth_kernels::{BLOCK_TOKENS, Float, spread, team_size};
use parking_lot::Mutex;
use tch::Tensor;

use super::{
    batch::{Batch, Piece},
    model::{Model, empty},
    pass::{Caches, Part, Pass},
};
use crate::{
    all_reduce::AllReduce, delta_net, options::Result, rotation::Position, transfer::floats_mut,
};

/// Each group reads every weight, and with fewer tokens it would wait for them.
const GROUP_TOKENS: usize = 96;

struct Group<'a> {
    stack: &'a Stack,
    branches: Range<usize>,
    texts: &'a [(u64, usize)],
    positions: &'a [Position],
    stream: &'a mut [f32],
}

/// `texts` has the adapter and the length of each.
pub fn encode(
    model: &Model,
    Part { stack, branches, all_reduce }: Part<'_>,
    texts: &[(u64, usize)],
    mut positions: &[Position],
    mut x: Tensor,
) -> Result<Tensor> {
    let widths = model.widths;
    let layers = stack.attentions();
    let slot_width = layers.map(|layer| 2 * layer.kv_heads * layer.head_size).max().unwrap_or(0);
    // Shards meet after each branch, so each has all of its texts in one group.
    let parts = if all_reduce.is_shared() { vec![texts] } else { split(texts, positions.len()) };
    let tokens_in = |texts: &[(u64, usize)]| texts.iter().map(|(_, length)| length).sum::<usize>();
    let room = |texts| slots(texts) * slot_width + tokens_in(texts) * widths.total();
    // A thread's next group gets memory that is still in the CPU's cache.
    let largest = parts.iter().map(|texts| room(texts)).fold(1, usize::max);
    let mut scratch = empty([largest * team_size().min(parts.len())])?;
    let spare = Mutex::new(Vec::from_iter(floats_mut(&mut scratch)?.chunks_mut(largest)));
    let mut stream = floats_mut(&mut x)?;
    let mut groups = Vec::new();
    for texts in parts {
        let tokens = tokens_in(texts);
        groups.push(Mutex::new(Group {
            stack,
            branches: branches.clone(),
            texts,
            positions: positions.split_off(..tokens).unwrap_or_default(),
            stream: stream.split_off_mut(..tokens * stack.hidden).unwrap_or_default(),
        }));
    }
    let run = |group: &mut Group<'_>, shards| {
        let own = spare.lock().pop().expect("each thread runs one group at a time");
        let outcome = group.run(model, own.split_at_mut(slots(group.texts) * slot_width), shards);
        spare.lock().push(own);
        outcome
    };
    if all_reduce.is_shared() {
        run(groups.remove(0).get_mut(), Some(all_reduce))?;
    }
    let outcome = Mutex::new(Ok(()));
    spread(groups.len(), &|indices| {
        for group in &groups[indices] {
            if let Err(fault) = run(&mut group.lock(), None) {
                *outcome.lock() = Err(fault);
            }
        }
    });
    drop(groups);
    outcome.into_inner().map(|()| x)
}

fn slots(texts: &[(u64, usize)]) -> usize {
    texts.iter().map(|(_, length)| length.next_multiple_of(BLOCK_TOKENS)).sum()
}

fn split(texts: &[(u64, usize)], tokens: usize) -> Vec<&[(u64, usize)]> {
    if tokens < team_size() * GROUP_TOKENS {
        return vec![texts];
    }
    let mut groups = Vec::new();
    let mut first = 0;
    let mut taken = 0;
    let mut left = tokens;
    for (index, (_, length)) in texts.iter().enumerate() {
        taken += length;
        left -= length;
        if left == 0 || taken.min(left) >= GROUP_TOKENS {
            groups.push(&texts[first..=index]);
            first = index + 1;
            taken = 0;
        }
    }
    groups
}

impl Group<'_> {
    fn run(
        &mut self,
        model: &Model,
        (cache, scratch): (&mut [f32], &mut [f32]),
        shards: Option<&AllReduce>,
    ) -> Result<()> {
        let mut blocks = 0..;
        let table = |&(_, length): &(u64, usize)| {
            [Table::new(blocks.by_ref().take(length.div_ceil(BLOCK_TOKENS)))]
        };
        let tables = Vec::from_iter(self.texts.iter().map(table));
        let texts = self.texts.iter().zip(&tables);
        let pieces = Vec::from_iter(texts.map(|(&(adapter, count), tables)| Piece {
            adapter,
            start: 0,
            count,
            tables,
            source: None,
            images: Vec::new(),
        }));
        let recurrences = delta_net::of_texts(self.texts);
        let batch = Batch::new(model, self.stack, &pieces, recurrences, self.positions);
        let parts = vec![bytemuck::cast_slice_mut(cache)];
        let pass = Pass::new(model, &batch, self.stream, scratch);
        let mut caches = Caches { float: Float::Fp32, places: &[], parts, states: &mut [] };
        pass.run(self.branches.clone(), &[], &mut caches, shards)
    }
}
