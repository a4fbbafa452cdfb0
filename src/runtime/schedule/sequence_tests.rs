use std::collections::HashMap;

use berth_core::{
    cache::{CacheLayout, CachedLayer},
    plan::Chunk,
};
use proptest::prelude::*;

use super::{Blocks, Budget, Room, Scheduler, Sequence};

/// Stands for a device. A token's keys depend on the adapter and on every token so far, which it
/// reads from its cache, and so does the token that it picks.
#[derive(Default)]
struct Device {
    /// By part and slot: the layer, the adapter and the tokens.
    cache: HashMap<(usize, usize), (usize, u64, Vec<u32>)>,
    /// By slot: the adapter and the tokens.
    states: HashMap<usize, (u64, Vec<u32>)>,
    picks: Vec<u32>,
}

fn next_token(adapter: u64, history: &[u32]) -> u32 {
    (history.iter().sum::<u32>() + history.len() as u32 / 3 + adapter as u32) % 3
}

fn blocks(windows: &[usize], step_tokens: usize, capacity: usize, idle_limit: usize) -> Blocks {
    let layers =
        Vec::from_iter(windows.iter().map(|&window| CachedLayer { window, shape: [1, 1] }));
    Blocks::new(
        CacheLayout::new(&layers, 1 << 20, step_tokens).into(),
        Room { capacity, idle_limit },
        Room::default(),
    )
}

fn scheduler_with(capacity: usize) -> Scheduler<char> {
    Scheduler::new(blocks(&[usize::MAX], 64, capacity, 0))
}

impl Device {
    fn run(&mut self, plan: &[Chunk], layout: &CacheLayout, windows: &[usize]) -> Vec<u32> {
        let mut picks = Vec::new();
        for chunk in plan {
            let mut history = Vec::new();
            for (layer, place) in layout.places.iter().enumerate() {
                let key = |at| (place.part, chunk.tables[place.group].slot(at));
                let mut read = Vec::new();
                for at in chunk.start.saturating_sub(windows[layer])..chunk.start {
                    let (writer, adapter, cached) = &self.cache[&key(at)];
                    assert_eq!((*writer, *adapter, cached.len()), (layer, chunk.adapter, at + 1));
                    assert!(cached.starts_with(&read));
                    read.clone_from(cached);
                }
                for (at, &token) in (chunk.start..).zip(&chunk.tokens) {
                    read.push(chunk.awaited.map_or(token, |pick| self.picks[pick]));
                    self.cache.insert(key(at), (layer, chunk.adapter, read.clone()));
                }
                assert!(layer == 0 || read == history);
                history = read;
            }
            if !chunk.states.saves.is_empty() {
                let before = chunk
                    .states
                    .from
                    .map_or((chunk.adapter, Vec::new()), |slot| self.states[&slot].clone());
                assert_eq!(before, (chunk.adapter, history[..chunk.start].to_vec()));
            }
            for &(tokens, slot) in &chunk.states.saves {
                assert!(plan.iter().all(|other| other.states.from != Some(slot)));
                self.states.insert(slot, (chunk.adapter, history[..tokens].to_vec()));
            }
            let wanted = chunk.end() - chunk.logits..chunk.end();
            picks.extend(wanted.map(|at| next_token(chunk.adapter, &history[..=at])));
        }
        self.picks.clone_from(&picks);
        picks
    }
}

#[derive(Debug, Clone)]
struct Job {
    prompt: Vec<u32>,
    adapter: u64,
    new_tokens: usize,
    scores_prompt: bool,
    /// Whether the scheduler is told how long it gets. An end token comes unannounced.
    knows_its_end: bool,
    recomputed_after: Option<usize>,
    arrival: usize,
}

fn any_job() -> impl Strategy<Value = Job> {
    let recomputed_after = prop::option::weighted(0.2, 1..20_usize);
    let parts =
        (1..60, 0..3_u32, 0..2_u64, 1..30_usize, any::<[bool; 2]>(), recomputed_after, 0..40_usize);
    parts.prop_map(|(length, variant, adapter, new_tokens, flags, recomputed_after, arrival)| Job {
        // Prompts share their first block, and often more.
        prompt: (0..length).map(|at| if at < 20 { 7 } else { variant }).collect(),
        adapter,
        new_tokens,
        scores_prompt: flags[0],
        knows_its_end: flags[1],
        recomputed_after,
        arrival,
    })
}

impl Job {
    fn sequence(&self, index: usize) -> Sequence<usize> {
        let mut sequence = Sequence::new(self.prompt.clone(), self.adapter, 0, [0; 32], index);
        sequence.recomputed_at = self.recomputed_after.map(|count| self.prompt.len() + count);
        if self.knows_its_end {
            sequence.max_length = self.prompt.len() + self.new_tokens;
        }
        if self.scores_prompt {
            sequence.want_every_logit();
        }
        sequence
    }

    /// Each position that needs logits, with the token that is picked there.
    fn picks_alone(&self) -> Vec<(usize, u32)> {
        let mut tokens = self.prompt.clone();
        (0..self.new_tokens).for_each(|_| tokens.push(next_token(self.adapter, &tokens)));
        let first = if self.scores_prompt { 0 } else { self.prompt.len() - 1 };
        (first..tokens.len() - 1).map(|at| (at, next_token(self.adapter, &tokens[..=at]))).collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]

    #[test]
    fn each_sequence_reads_only_its_own_history_and_finishes(
        jobs in prop::collection::vec(any_job(), 1..16),
        spare_blocks in 0..14_usize,
        idle_limit in 0..20_usize,
        tokens in 1..50_usize,
        sequences in 1..8_usize,
        spacing in 1..30_usize,
        runs_ahead: bool,
        windows in prop::collection::vec(prop_oneof![Just(usize::MAX), Just(20), 1..40_usize], 1..5),
        draft in prop::collection::vec(0..3_u32, 0..5),
        failing_step in 0..100_usize,
        spare_states in prop::option::of(0..8_usize),
    ) {
        let layout = blocks(&windows, tokens, 0, 0).layout;
        let capacity = layout.blocks_for(90) + spare_blocks;
        let states = Room { capacity: spare_states.map_or(0, |spare| 2 * sequences + spare), idle_limit };
        let mut scheduler = Scheduler::new(Blocks::new(layout.clone(), Room { capacity, idle_limit }, states));
        let mut device = Device::default();
        let mut delivered = vec![Vec::new(); jobs.len()];
        let mut unfinished = None;
        for step in 0.. {
            prop_assert!(step < 100_000, "no progress");
            // Those that arrive together make one request.
            let arriving = jobs.iter().enumerate().filter(|(_, job)| job.arrival / spacing * spacing == step);
            scheduler.add(step as u64 % 3, arriving.map(|(index, job)| job.sequence(index)).collect());
            let mut plan = scheduler.plan(Budget { tokens, sequences });
            prop_assert!(plan.len() <= sequences);
            prop_assert!(plan.iter().map(|chunk| chunk.tokens.len()).sum::<usize>() <= tokens);
            for chunk in plan.iter_mut().filter(|chunk| !runs_ahead && chunk.tokens.len() == 1) {
                let sequence = scheduler.sequence_of(chunk).unwrap();
                if chunk.end() == sequence.tokens.len() {
                    let most = sequence.room_for_draft();
                    scheduler.add_draft(chunk, draft.iter().copied().take(most).collect());
                }
            }
            prop_assert!(plan.iter().flat_map(|chunk| &chunk.tables).flat_map(|table| &table.blocks).all(|&block| block < capacity));
            prop_assert!(plan.iter().all(|chunk| chunk.states.saves.is_empty() == spare_states.is_none()));
            let picks = device.run(&plan, &layout, &windows);
            scheduler.start(&plan);
            if step == failing_step {
                unfinished = None;
                scheduler.rewind();
                continue;
            }
            let finished = if runs_ahead { unfinished.replace((plan, picks)) } else { Some((plan, picks)) };
            let (plan, picks) = finished.unwrap_or_default();
            let mut picks = &picks[..];
            for chunk in &plan {
                let picks = picks.split_off(..chunk.logits).unwrap();
                let Some(sequence) = scheduler.finish(chunk) else { continue };
                let job = sequence.state;
                let (picks, after_draft) = picks.split_at(chunk.logits - chunk.drafted);
                delivered[job].extend((chunk.end() - chunk.logits..).zip(picks.iter().copied()));
                if chunk.end() - chunk.drafted == sequence.tokens.len() {
                    sequence.tokens.extend(picks.last());
                }
                let left = sequence.prompt_length + jobs[job].new_tokens - sequence.tokens.len();
                for &pick in after_draft.iter().take(left) {
                    let Some(sequence) = scheduler.confirm(chunk) else { break };
                    delivered[job].push((sequence.tokens.len() - 1, pick));
                    sequence.tokens.push(pick);
                }
            }
            scheduler.retain(|sequence| sequence.tokens.len() < sequence.prompt_length + jobs[sequence.state].new_tokens);
            if step >= 40 && scheduler.running() + scheduler.waiting() == 0 {
                break;
            }
        }
        prop_assert_eq!(scheduler.blocks.pool.in_use(), 0);
        prop_assert_eq!(scheduler.blocks.states.in_use(), 0);
        for (job, delivered) in jobs.iter().zip(delivered) {
            prop_assert_eq!(delivered, job.picks_alone());
        }
    }
}

#[test]
fn a_long_list_takes_turns_with_a_later_request() {
    let mut scheduler = scheduler_with(100);
    scheduler.add('a'.into(), request('a', 5, 1));
    let mut order = String::new();
    while let [chunk] = &scheduler.plan(Budget { tokens: 1, sequences: 1 })[..] {
        order.push(std::mem::replace(&mut scheduler.sequence_of(chunk).unwrap().state, '-'));
        scheduler.retain(|sequence| sequence.state != '-');
        if order.len() == 1 {
            scheduler.add('b'.into(), request('b', 2, 1));
        }
    }
    assert_eq!(order, "aababaa");
}

/// Gives every sequence that has its logits a token, and returns how many tokens each request got.
fn run_pass(scheduler: &mut Scheduler<char>, budget: Budget) -> HashMap<char, usize> {
    let mut tokens = HashMap::new();
    let plan = scheduler.plan(budget);
    scheduler.start(&plan);
    for chunk in &plan {
        let sequence = scheduler.finish(chunk).unwrap();
        *tokens.entry(sequence.state).or_default() += chunk.tokens.len();
        sequence.tokens.extend((chunk.logits > 0).then_some(1));
    }
    tokens
}

fn request(name: char, count: usize, length: usize) -> Vec<Sequence<char>> {
    (0..count).map(|_| Sequence::new(vec![1; length], 0, 0, [0; 32], name)).collect()
}

#[test]
fn a_newcomer_is_served_at_once_whatever_others_hold() {
    let budget = Budget { tokens: 64, sequences: 64 };
    // Every slot, every block, and every token of the next many passes.
    for (count, length, blocks) in [(500, 2, 1000), (500, 30, 20), (1, 5000, 1000), (9, 5000, 9000)]
    {
        let mut scheduler = scheduler_with(blocks);
        scheduler.add('a'.into(), request('a', count, length));
        scheduler.add('b'.into(), request('b', count, length));
        (0..10).for_each(|_| drop(run_pass(&mut scheduler, budget)));
        scheduler.add('c'.into(), request('c', 1, 10));
        assert_eq!(run_pass(&mut scheduler, budget).get(&'c'), Some(&10), "{count} of {length}");
        assert_eq!(run_pass(&mut scheduler, budget).get(&'c'), Some(&1), "{count} of {length}");
    }
}

#[test]
fn bulk_work_keeps_a_shared_pass_short_and_takes_turns() {
    let budget = Budget { tokens: 64, sequences: 64 };
    let mut scheduler = scheduler_with(9000);
    scheduler.add('a'.into(), request('a', 20, 1));
    scheduler.add('b'.into(), request('b', 20, 1));
    assert_eq!(run_pass(&mut scheduler, budget).values().sum::<usize>(), 40);
    scheduler.add('c'.into(), request('c', 1, 1));
    let passes = Vec::from_iter((0..5).map(|_| run_pass(&mut scheduler, budget)));
    let tokens_of = |name| passes.iter().filter_map(|pass| pass.get(&name)).sum::<usize>();
    assert_eq!(['a', 'b', 'c'].map(tokens_of), [20, 20, 5]);
}

#[test]
fn short_prompts_never_keep_a_long_one_out() {
    for sequences in [1, 64] {
        let budget = Budget { tokens: 64, sequences };
        let mut scheduler = scheduler_with(9000);
        scheduler.add('s'.into(), request('s', 1, 16));
        scheduler.add('l'.into(), request('l', 1, 640));
        let mut served = 0;
        let mut ids = 1000..;
        for _ in 0..400 {
            while scheduler.waiting() < 5 {
                scheduler.add(ids.next().unwrap(), request('s', 1, 16));
            }
            served += run_pass(&mut scheduler, budget).get(&'l').unwrap_or(&0);
            scheduler.retain(|sequence| sequence.tokens.len() < sequence.prompt_length + 3);
        }
        assert_eq!(served, 642, "{sequences} at once");
    }
}

#[test]
fn a_sliding_window_frees_its_blocks() {
    let mut scheduler = Scheduler::new(blocks(&[20], 64, 100, 0));
    scheduler.add(0, request('a', 1, 5));
    for _ in 0..500 {
        run_pass(&mut scheduler, Budget { tokens: 64, sequences: 1 });
        assert!(scheduler.blocks.pool.in_use() <= 3);
    }
}

#[test]
fn a_long_prompt_needs_all_its_blocks_only_in_the_layers_that_read_all() {
    let budget = Budget { tokens: 64, sequences: 1 };
    // 100 blocks for the one layer, and 11 for each of the others.
    let mut scheduler = Scheduler::new(blocks(&[20, 20, usize::MAX, 20], 64, 133, 10));
    for reused in [0, 1584] {
        scheduler.add(0, request('a', 1, 1590));
        let passes = std::iter::repeat_with(|| run_pass(&mut scheduler, budget)[&'a']);
        assert_eq!(passes.take_while(|&tokens| tokens > 1).sum::<usize>(), 1590 - reused);
        scheduler.retain(|_| false);
    }
    assert_eq!(scheduler.preemptions, 0);
}

#[test]
fn a_recurrent_state_is_kept_where_a_prompt_ends_and_where_two_part() {
    let budget = Budget { tokens: 64, sequences: 1 };
    let room = Room { capacity: 100, idle_limit: 100 };
    let layout = blocks(&[usize::MAX], 64, 0, 0).layout;
    let mut scheduler = Scheduler::new(Blocks::new(layout, room, room));
    // They share their first 100 tokens. The last goes on from the answer to the one before.
    for (ending, extra, reused) in [(2, 0, 0), (2, 0, 192), (3, 0, 0), (4, 0, 96), (4, 45, 224)] {
        let prompt = [vec![0; 100], vec![ending; 100], vec![1; extra]].concat();
        scheduler.add(0, vec![Sequence::new(prompt, 0, 0, [0; 32], 'a')]);
        let passes = std::iter::repeat_with(|| run_pass(&mut scheduler, budget)[&'a']);
        assert_eq!(passes.take_while(|&tokens| tokens > 1).sum::<usize>(), 200 + extra - reused);
        (0..30).for_each(|_| drop(run_pass(&mut scheduler, budget)));
        scheduler.retain(|_| false);
    }
}
