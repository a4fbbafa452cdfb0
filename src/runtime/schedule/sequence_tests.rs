use std::collections::HashMap;

use berth_core::plan::BLOCK_TOKENS;
use proptest::prelude::*;

use super::{Blocks, Budget, Scheduler, Sequence};

/// Stands for keys and values: they depend on the adapter and on every token so far.
fn history(adapter: u64, tokens: &[u32]) -> (u64, Vec<u32>) {
    (adapter, tokens.to_vec())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]

    #[test]
    fn each_sequence_reads_only_its_own_history_and_finishes(
        jobs in prop::collection::vec((1..60_usize, 0..3_u32, 0..2_u64, 1..30_usize, any::<bool>(), 0..40_usize), 1..16),
        capacity in 6..20_usize,
        idle_limit in 0..20_usize,
        tokens in 1..50_usize,
        sequences in 1..8_usize,
    ) {
        let mut scheduler = Scheduler::new(Blocks::new(capacity, idle_limit));
        let mut cache = HashMap::new();
        let mut delivered = vec![Vec::new(); jobs.len()];
        for step in 0.. {
            prop_assert!(step < 100_000, "no progress");
            for (index, &(length, variant, adapter, _, scores, arrival)) in jobs.iter().enumerate() {
                if arrival == step {
                    // Prompts share their first block, and often more.
                    let prompt = (0..length).map(|at| if at < 20 { 7 } else { variant }).collect();
                    let mut sequence = Sequence::new(prompt, adapter, 0, index);
                    if scores {
                        sequence.want_every_logit();
                    }
                    scheduler.add(vec![sequence]);
                }
            }
            let plan = scheduler.plan(Budget { tokens, sequences });
            prop_assert!(plan.len() <= sequences);
            prop_assert!(plan.iter().map(|chunk| chunk.tokens.len()).sum::<usize>() <= tokens);
            for chunk in &plan {
                let held = &scheduler.sequence_of(chunk).tokens;
                for at in chunk.start..chunk.end() {
                    prop_assert!(chunk.slot(at) < capacity * BLOCK_TOKENS);
                    cache.insert(chunk.slot(at), history(chunk.adapter, &held[..=at]));
                }
            }
            for (chunk, sequence) in plan.iter().zip(scheduler.advance(&plan)) {
                for at in 0..chunk.end() {
                    prop_assert_eq!(&cache[&chunk.slot(at)], &history(chunk.adapter, &sequence.tokens[..=at]));
                }
                delivered[sequence.state].extend(chunk.end() - chunk.logits..chunk.end());
                if chunk.end() == sequence.tokens.len() {
                    sequence.tokens.push(sequence.state as u32 % 2);
                }
            }
            scheduler.retain(|sequence| sequence.tokens.len() < sequence.prompt_length + jobs[sequence.state].3);
            if step >= 40 && scheduler.running() + scheduler.waiting() == 0 {
                break;
            }
        }
        prop_assert_eq!(scheduler.blocks.in_use(), 0);
        for (&(length, _, _, new, scores, _), delivered) in jobs.iter().zip(delivered) {
            let first = if scores { 0 } else { length - 1 };
            prop_assert_eq!(delivered, Vec::from_iter(first..length + new - 1));
        }
    }
}

#[test]
fn a_long_list_takes_turns_with_a_later_request() {
    let mut scheduler = Scheduler::new(Blocks::new(100, 0));
    let request =
        |name: char, count| (0..count).map(|_| Sequence::new(vec![1], 0, 0, name)).collect();
    scheduler.add(request('a', 5));
    let mut order = String::new();
    while let [chunk] = &scheduler.plan(Budget { tokens: 1, sequences: 1 })[..] {
        order.push(scheduler.sequence_of(chunk).state);
        scheduler.sequence_of(chunk).state = '-';
        scheduler.retain(|sequence| sequence.state != '-');
        if order.len() == 1 {
            scheduler.add(request('b', 2));
        }
    }
    assert_eq!(order, "aababaa");
}
