use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone, PartialEq, Eq)]
struct Call {
    id: usize,
    rows: usize,
    /// Group 0 must run alone.
    group: u8,
    arrived: Instant,
    deadline: Instant,
}

impl Waiting for Call {
    /// A hundred ids make one request.
    fn request(&self) -> u64 {
        if self.id < 100 { self.id as u64 } else { self.id as u64 / 100 * 100 }
    }
    fn rows(&self) -> usize {
        self.rows
    }
    fn bytes(&self) -> usize {
        self.rows * 10 * usize::from(self.group)
    }
    fn arrived(&self) -> Instant {
        self.arrived
    }
    fn is_wanted(&self, now: Instant) -> bool {
        now < self.deadline
    }
    fn class(&self) -> Option<u64> {
        (self.group != 0).then_some(self.group.into())
    }
    fn matches(&self, other: &Self) -> bool {
        self.group == other.group
    }
}

const SECOND: Duration = Duration::from_secs(1);
const LIMITS: Limits =
    Limits { queue_length: 64, batch_rows: 8, batch_bytes: 150, batch_requests: 5, delay: SECOND };

fn call(id: usize, rows: usize, group: u8, now: Instant) -> Call {
    Call { id, rows, group, arrived: now, deadline: now + 10 * SECOND }
}

#[test]
fn a_batch_with_room_waits_for_the_delay() {
    let mut queue = Queue::new(LIMITS);
    let now = Instant::now();
    queue.push(call(0, 1, 1, now), now).unwrap();
    assert_eq!(queue.next(now), Next::WaitUntil(now + SECOND));
    assert_eq!(queue.next(now + SECOND), Next::Batch(vec![call(0, 1, 1, now)]));
    assert_eq!(queue.next(now + SECOND), Next::Empty);
}

#[test]
fn a_full_batch_does_not_wait_behind_one_with_room() {
    let mut queue = Queue::new(LIMITS);
    let now = Instant::now();
    let calls = [call(0, 1, 2, now), call(1, 4, 1, now), call(2, 4, 1, now)];
    calls.iter().for_each(|call| _ = queue.push(call.clone(), now).unwrap());
    assert_eq!(queue.next(now), Next::Batch(calls[1..].to_vec()));
}

#[test]
fn a_full_queue_refuses_until_its_requests_expire() {
    let mut queue = Queue::new(Limits { queue_length: 1, ..LIMITS });
    let now = Instant::now();
    queue.push(call(0, 1, 1, now), now).unwrap();
    assert!(queue.push(call(1, 1, 1, now), now).is_err());
    let later = now + 10 * SECOND;
    queue.push(call(2, 1, 1, later), later).unwrap();
    assert_eq!(queue.next(later), Next::Batch(vec![call(2, 1, 1, later)]));
}

#[test]
fn requests_take_turns_and_each_has_one_place() {
    let mut queue = Queue::new(Limits { queue_length: 3, ..LIMITS });
    let now = Instant::now();
    for id in (100..104).chain(200..202) {
        queue.push(call(id, 1, 0, now), now).unwrap();
    }
    let withdrawn = queue.push(call(1, 1, 0, now), now).unwrap();
    assert!(queue.push(call(2, 1, 0, now), now).is_err());
    queue.remove(withdrawn).unwrap();
    let mut order = Vec::new();
    while let Next::Batch(batch) = queue.next(now) {
        order.push(batch[0].id);
        if order.len() == 3 {
            queue.push(call(2, 1, 0, now), now).unwrap();
        }
    }
    assert_eq!(order, [100, 200, 101, 201, 102, 2, 103]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(256))]

    #[test]
    fn each_wanted_request_runs_once_within_the_limits(
        shapes in prop::collection::vec((1..12_usize, 0..4_u8, any::<bool>()), 0..64)
    ) {
        let mut queue = Queue::new(LIMITS);
        let now = Instant::now();
        let mut wanted = Vec::new();
        for (id, (rows, group, expires)) in shapes.into_iter().enumerate() {
            let deadline = now + if expires { SECOND } else { 10 * SECOND };
            queue.push(Call { deadline, ..call(id, rows, group, now) }, now).unwrap();
            wanted.extend((!expires).then_some(id));
        }
        while let Next::Batch(batch) = queue.next(now + SECOND) {
            prop_assert_eq!(batch[0].id, wanted[0], "the oldest goes first");
            if batch.len() > 1 {
                prop_assert!(batch.iter().all(|call| call.group == batch[0].group && call.group != 0));
                prop_assert!(batch.len() <= LIMITS.batch_requests);
                prop_assert!(batch.iter().map(Call::rows).sum::<usize>() <= LIMITS.batch_rows);
                prop_assert!(batch.iter().map(Call::bytes).sum::<usize>() <= LIMITS.batch_bytes);
            }
            for call in batch {
                let position = wanted.iter().position(|&id| id == call.id);
                wanted.remove(position.expect("it is wanted, and has not run"));
            }
        }
        prop_assert!(wanted.is_empty());
    }
}
