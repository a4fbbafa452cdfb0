use std::{collections::HashMap, sync::Arc};

use berth_core::{
    cache::{BLOCK_TOKENS, CacheLayout, CachedLayer},
    media::{Source, TowerInput},
    plan::Chunk,
};
use proptest::prelude::*;

use super::{Blocks, Budget, Room, Scheduler, Sequence};

/// By slot: the source, and the tokens up to that one. A source's own slots have no tokens.
type Cache = HashMap<usize, (usize, Vec<u32>)>;

const LONGEST: usize = 60;

#[derive(Debug, Clone)]
struct Job {
    prompt: usize,
    /// Its length stands for it.
    source: usize,
    width: usize,
    /// Which beams go on at each step.
    parents: Vec<[usize; 4]>,
}

fn any_job() -> impl Strategy<Value = Job> {
    let sources = prop::sample::select(vec![0, 5, 16, 40]);
    let parents = prop::collection::vec(prop::array::uniform4(0..4_usize), 1..25);
    (1..35_usize, sources, 1..5_usize, parents).prop_map(|(prompt, source, width, parents)| Job {
        prompt,
        source,
        width,
        parents,
    })
}

impl Job {
    fn sequence(&self, index: usize) -> Sequence<usize> {
        let mut sequence =
            Sequence::new(vec![7; self.prompt], 0, 0, [self.source as u8; 32], index);
        sequence.width = self.width;
        sequence.needs_last_token = true;
        if self.source > 0 {
            let input = TowerInput::Tokens(Vec::new());
            sequence.set_source(Arc::new(Source { input, length: self.source }));
        }
        sequence
    }
}

/// Does what a device does, in its order, and returns the tokens that each chunk has seen.
fn run(cache: &mut Cache, plan: &[Chunk]) -> Vec<Vec<u32>> {
    for &[from, to] in plan.iter().flat_map(|chunk| &chunk.copies) {
        for row in 0..BLOCK_TOKENS {
            let value = cache.get(&(from * BLOCK_TOKENS + row)).cloned();
            cache.insert(to * BLOCK_TOKENS + row, value.unwrap_or_default());
        }
    }
    for cached in plan.iter().flat_map(|chunk| &chunk.source).filter(|cached| cached.is_new) {
        let length = cached.source.length;
        cache.extend((0..length).map(|row| (cached.table.slot(row), (length, Vec::new()))));
    }
    let seen = plan.iter().map(|chunk| {
        let source = chunk.source.as_ref().map_or(0, |cached| cached.source.length);
        if let Some(cached) = &chunk.source {
            assert!((0..source).all(|row| cache[&cached.table.slot(row)] == (source, Vec::new())));
        }
        let mut read = Vec::new();
        for at in 0..chunk.start {
            let (own, tokens) = &cache[&chunk.tables[0].slot(at)];
            assert!(*own == source && tokens.len() == at + 1 && tokens.starts_with(&read));
            read.clone_from(tokens);
        }
        for (at, &token) in (chunk.start..).zip(&chunk.tokens) {
            read.push(token);
            cache.insert(chunk.tables[0].slot(at), (source, read.clone()));
        }
        read
    });
    seen.collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]

    #[test]
    fn each_beam_reads_its_own_history_and_source(
        jobs in prop::collection::vec(any_job(), 1..8),
        spare_blocks in 0..14_usize,
        idle_limit in 0..20_usize,
        tokens in 1..50_usize,
        sequences in 1..12_usize,
    ) {
        let layers = [CachedLayer { window: usize::MAX, shape: [1, 1] }];
        let layout = CacheLayout::new(&layers, 1 << 20, tokens);
        let capacity = 5 * layout.blocks_for(LONGEST) + spare_blocks;
        let blocks = Blocks::new(layout.into(), Room { capacity, idle_limit }, Room::default());
        let mut scheduler = Scheduler::new(blocks);
        let mut cache = Cache::new();
        let mut ended = 0;
        for step in 0.. {
            prop_assert!(step < 100_000, "no progress");
            if let Some(job) = jobs.get(step) {
                scheduler.add(step as u64 % 3, vec![job.sequence(step)]);
            }
            let plan = scheduler.plan(Budget { tokens, sequences });
            let seen = run(&mut cache, &plan);
            scheduler.start(&plan);
            for (chunk, seen) in plan.iter().zip(seen) {
                let sequence = scheduler.sequence_of(chunk).unwrap();
                prop_assert_eq!(&sequence.tokens_of(chunk.beam)[..chunk.end()], seen);
            }
            for beams in plan.chunk_by(|first, second| first.sequence == second.sequence) {
                let sequence = scheduler.finish(&beams[0]).unwrap();
                let job = &jobs[sequence.state];
                if beams[0].end() == sequence.tokens.len() {
                    let parents = job.parents[sequence.tokens.len() - job.prompt];
                    let next = (0..job.width).map(|beam| (parents[beam] % beams.len(), beam as u32));
                    scheduler.branch(&beams[0], &Vec::from_iter(next));
                }
            }
            scheduler.retain(|sequence| {
                let job = &jobs[sequence.state];
                let goes_on = sequence.tokens.len() < job.prompt + job.parents.len();
                ended += usize::from(!goes_on);
                goes_on
            });
            if ended == jobs.len() {
                break;
            }
        }
        prop_assert_eq!(scheduler.blocks.pool.in_use(), 0);
    }
}
