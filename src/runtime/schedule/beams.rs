//! The beams of one sequence. They share the blocks of the tokens that they have in common.

use berth_core::cache::BLOCK_TOKENS;

use super::{
    blocks::Blocks,
    sequence::{Beam, Sequence},
};

impl<T> Sequence<T> {
    /// Replaces its beams. Each new one is an old one, by its index, with one more token.
    pub(super) fn branch(&mut self, next: &[(usize, u32)], blocks: &mut Blocks) {
        let tokens = std::mem::take(&mut self.tokens);
        let mut old = vec![Beam { tokens, tables: std::mem::take(&mut self.tables) }];
        old.append(&mut self.beams);
        for &(parent, token) in next {
            let Beam { tokens, tables } = &old[parent];
            tables.iter().flat_map(|table| &table.blocks).for_each(|&id| blocks.pool.share(id));
            self.beams
                .push(Beam { tokens: [tokens, &[token][..]].concat(), tables: tables.clone() });
        }
        for table in old.iter().flat_map(|beam| &beam.tables) {
            blocks.pool.release(&table.blocks);
        }
        Beam { tokens: self.tokens, tables: self.tables } = self.beams.remove(0);
    }

    /// Gives each beam a copy of its own of the block that it is about to write to. False if the
    /// blocks ran out.
    pub(super) fn part_beams(&mut self, blocks: &mut Blocks) -> bool {
        let index = self.computed / BLOCK_TOKENS;
        let mut copies = Vec::new();
        let has_room = self.all_tables().flatten().all(|table| {
            let shared =
                table.blocks.get_mut(index - table.first).filter(|id| blocks.pool.is_shared(**id));
            let Some(shared) = shared else { return true };
            let Some(own) = blocks.pool.allocate() else { return false };
            blocks.pool.release(&[*shared]);
            copies.push([std::mem::replace(shared, own), own]);
            true
        });
        self.copies.extend(copies);
        has_room
    }
}
