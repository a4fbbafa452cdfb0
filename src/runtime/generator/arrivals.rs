//! The one queue of a generator's replicas. A request goes to the replica with the least to do.

use std::collections::VecDeque;

use super::answer::Answer;
use crate::{order::Order, schedule::Sequence};

/// Those of one request.
type Sequences = Vec<Sequence<Answer>>;

pub struct Arrivals {
    pub orders: VecDeque<Order<Sequences>>,
    /// The sequences that each replica has.
    loads: Vec<usize>,
    pub is_closed: bool,
}

impl Arrivals {
    pub fn new(replicas: usize) -> Self {
        Self { orders: VecDeque::new(), loads: vec![0; replicas], is_closed: false }
    }

    /// `room` is how many sequences one step can hold. An idle replica never leaves a request here.
    pub fn take(&mut self, replica: usize, load: usize, room: usize) -> Option<Order<Sequences>> {
        self.loads[replica] = load;
        let has_turn =
            self.loads.len() == 1 || (load < room && self.loads.iter().all(|&other| load <= other));
        let place = self.orders.iter().position(|order| match order {
            Order::Run { replica: named, .. } => named.map_or(has_turn, |named| named == replica),
            Order::Panic(_) => load > 0,
        })?;
        self.orders.remove(place)
    }
}
