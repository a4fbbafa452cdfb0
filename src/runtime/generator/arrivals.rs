//! The one queue of a generator's replicas. A request goes to the replica with the least to do.

use std::collections::VecDeque;

use super::answer::Answer;
use crate::schedule::Sequence;

pub struct Arrivals {
    /// Each request's sequences. A probe names the replica that it is for.
    requests: VecDeque<(Option<usize>, Vec<Sequence<Answer>>)>,
    /// The sequences that each replica has.
    loads: Vec<usize>,
    pub is_closed: bool,
}

impl Arrivals {
    pub fn new(replicas: usize) -> Self {
        Self { requests: VecDeque::new(), loads: vec![0; replicas], is_closed: false }
    }

    pub fn push(&mut self, probed: Option<usize>, sequences: Vec<Sequence<Answer>>) {
        self.requests.push_back((probed, sequences));
    }

    /// `room` is how many sequences one step can hold. An idle replica never leaves a request here.
    pub fn take(
        &mut self,
        replica: usize,
        load: usize,
        room: usize,
    ) -> Option<Vec<Sequence<Answer>>> {
        self.loads[replica] = load;
        let has_turn =
            self.loads.len() == 1 || (load < room && self.loads.iter().all(|&other| load <= other));
        let is_own =
            |(probed, _): &(Option<usize>, _)| probed.map_or(has_turn, |named| named == replica);
        let place = self.requests.iter().position(is_own)?;
        self.requests.remove(place).map(|(_, sequences)| sequences)
    }
}
