//! The one queue of a generator's replicas. A request goes to the replica with the least to do.

use std::collections::VecDeque;

use super::answer::Answer;
use crate::{order::Order, schedule::Sequence};

/// Those of one request.
type Sequences = Vec<Sequence<Answer>>;

pub struct Arrivals {
    pub requests: VecDeque<Sequences>,
    /// They pass the requests.
    pub orders: Vec<Order<Sequences>>,
    /// The sequences that each replica has.
    loads: Vec<usize>,
    pub is_closed: bool,
}

impl Arrivals {
    pub fn new(replicas: usize) -> Self {
        let loads = vec![0; replicas];
        Self { requests: VecDeque::new(), orders: Vec::new(), loads, is_closed: false }
    }

    /// `has_room` says that it could give a slot to one more request. An idle replica never leaves
    /// a request here.
    pub fn take(
        &mut self,
        replica: usize,
        load: usize,
        has_room: bool,
    ) -> Option<Order<Sequences>> {
        self.loads[replica] = load;
        let is_for_replica = |order: &mut Order<_>| match order {
            Order::Run { replica: named, .. } => *named == replica,
            Order::Panic(_) => load > 0,
        };
        let has_turn =
            self.loads.len() == 1 || (has_room && self.loads.iter().all(|&other| load <= other));
        let order = self.orders.extract_if(.., is_for_replica).next();
        order.or_else(|| {
            Some(Order::Run { job: self.requests.pop_front_if(|_| has_turn)?, replica })
        })
    }
}
