//! How the blocks of a KV cache serve a model's layers.
//!
//! Layers with one window form groups of one size. A block holds some tokens for the layers of one
//! group, and any group can use any block, so what leaves a short window is free for a long one.

use std::collections::BTreeMap;

pub const BLOCK_TOKENS: usize = 16;

/// No more than this share of a short sequence's blocks goes to filling groups up.
const PADDING_PART: usize = 8;

pub type BlockId = usize;

/// What one layer keeps of each token.
#[derive(Clone, Copy)]
pub struct CachedLayer {
    /// How many tokens before its own a token reads.
    pub window: usize,
    /// Its heads of keys, and their size.
    pub shape: [usize; 2],
}

#[derive(Debug, Clone, Copy)]
pub struct Group {
    window: usize,
    /// How many blocks a sequence holds at once.
    most_blocks: usize,
}

/// Which group's blocks a layer uses, and which part of each.
#[derive(Debug, Clone, Copy, Default)]
pub struct Place {
    pub group: usize,
    pub part: usize,
}

pub struct CacheLayout {
    /// The longest window comes first.
    pub groups: Vec<Group>,
    /// By layer.
    pub places: Vec<Place>,
    /// The shape of each part of a block.
    pub parts: Vec<[usize; 2]>,
}

/// The blocks that one sequence has for one group.
#[derive(Debug, Clone, Default)]
pub struct Table {
    /// How many earlier ones have left the window.
    pub first: usize,
    pub blocks: Vec<BlockId>,
}

impl Group {
    /// Two steps can be under way at once, and each end of the range can fall within a block.
    fn new(window: usize, step_tokens: usize) -> Self {
        let tokens = window.saturating_add(step_tokens.saturating_mul(2));
        Self { window, most_blocks: tokens / BLOCK_TOKENS + 2 }
    }

    /// The earliest of a sequence's blocks that the token at this position reads.
    pub fn first_block(self, position: usize) -> usize {
        position.saturating_sub(self.window) / BLOCK_TOKENS
    }

    /// How many more a table takes at once, on its way to this length.
    pub fn blocks_lacking(self, table: &Table, length: usize) -> usize {
        let wanted = self.most_blocks.min(length.div_ceil(BLOCK_TOKENS) - table.first);
        wanted.saturating_sub(table.blocks.len())
    }
}

impl CacheLayout {
    /// The fewest groups with which a sequence of `length` takes no more than it would with one.
    pub fn new(layers: &[CachedLayer], length: usize, step_tokens: usize) -> Self {
        let longest = layers.iter().map(|layer| layer.window).max().unwrap_or(0);
        let can_share = layers.iter().all(|layer| layer.shape == layers[0].shape);
        let mut by_window = BTreeMap::<_, Vec<_>>::new();
        for (index, layer) in layers.iter().enumerate() {
            by_window
                .entry(if can_share { layer.window } else { longest })
                .or_default()
                .push(index);
        }
        let in_groups_of = |size: usize| {
            let mut places = vec![Place::default(); layers.len()];
            let mut groups = Vec::new();
            for (&window, members) in by_window.iter().rev() {
                for members in members.chunks(size) {
                    for (part, &layer) in members.iter().enumerate() {
                        places[layer] = Place { group: groups.len(), part };
                    }
                    groups.push(Group::new(window, step_tokens));
                }
            }
            Self { groups, places, parts: layers[..size].iter().map(|layer| layer.shape).collect() }
        };
        let is_compact = |layout: &Self| {
            let size = layout.parts.len();
            size * layout.groups.len() <= layers.len() + layers.len() / PADDING_PART
                && size * layout.blocks_for(length) <= layers.len() * length.div_ceil(BLOCK_TOKENS)
        };
        // The longest window's groups are never filled up, since they hold the most.
        let count = by_window.get(&longest).map_or(0, Vec::len);
        let sizes = (2..=count).rev().filter(|size| count.is_multiple_of(*size));
        sizes.map(in_groups_of).find(is_compact).unwrap_or_else(|| in_groups_of(1))
    }

    /// The numbers that a block holds.
    pub fn block_values(&self) -> usize {
        self.parts.iter().map(|[heads, size]| 2 * heads * size * BLOCK_TOKENS).sum()
    }

    /// The most that a sequence holds at once, on its way to this length.
    pub fn blocks_for(&self, length: usize) -> usize {
        self.groups.iter().map(|group| group.blocks_lacking(&Table::default(), length)).sum()
    }

    /// So many blocks as a number of tokens, for every layer.
    pub fn tokens_in(&self, blocks: usize) -> usize {
        blocks * BLOCK_TOKENS / self.groups.len()
    }

    /// The longest sequence that so many blocks can serve.
    pub fn longest_in(&self, mut blocks: usize) -> usize {
        for (index, group) in self.groups.iter().enumerate().rev() {
            let share = blocks / (index + 1);
            if share < group.most_blocks {
                return share * BLOCK_TOKENS;
            }
            blocks -= group.most_blocks;
        }
        usize::MAX
    }
}

impl Table {
    /// From the first position on.
    pub fn new(blocks: impl IntoIterator<Item = BlockId>) -> Self {
        Self { first: 0, blocks: Vec::from_iter(blocks) }
    }

    /// The position after the last that it has room for.
    pub fn end(&self) -> usize {
        (self.first + self.blocks.len()) * BLOCK_TOKENS
    }

    pub fn block(&self, position: usize) -> BlockId {
        self.blocks[position / BLOCK_TOKENS - self.first]
    }

    /// The row of the KV cache that holds a position.
    pub fn slot(&self, position: usize) -> usize {
        self.block(position) * BLOCK_TOKENS + position % BLOCK_TOKENS
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// As in Gemma 3, where every sixth layer reads all.
    fn gemma(layers: usize, length: usize) -> CacheLayout {
        let window = |layer: usize| if layer % 6 == 5 { usize::MAX } else { 511 };
        let layer = |layer| CachedLayer { window: window(layer), shape: [1, 256] };
        CacheLayout::new(&Vec::from_iter((0..layers).map(layer)), length, 256)
    }

    #[test]
    fn groups_are_few_and_waste_little() {
        for (layers, length, sizes) in [
            (18, 32768, [6, 3]),
            (26, 32768, [7, 4]),
            (26, 512, [13, 2]),
            (62, 32768, [13, 5]),
            (5, 32768, [1, 5]),
        ] {
            let layout = gemma(layers, length);
            assert_eq!([layout.groups.len(), layout.parts.len()], sizes, "{layers} layers");
            let places = layout.places.iter().map(|place| (place.group, place.part));
            assert_eq!(HashSet::<_>::from_iter(places).len(), layers);
        }
    }

    #[test]
    fn the_longest_sequence_just_fits() {
        let layout = gemma(26, 32768);
        for blocks in 0..1000 {
            let longest = layout.longest_in(blocks);
            assert!(layout.blocks_for(longest) <= blocks);
            assert!(layout.blocks_for(longest + 1) > blocks);
        }
    }
}
