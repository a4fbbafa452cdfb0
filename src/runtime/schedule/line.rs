//! The sequences that wait to run. The request with the fewest running goes first, and among equals
//! the prompt that would end soonest if all shared the tokens evenly: weighted fair queueing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::sequence::Sequence;

/// The clock's ticks for each token.
const TICKS: u64 = 1 << 10;
/// How many requests one sweep looks at.
const SWEPT: usize = 256;

struct Request<T> {
    waiting: VecDeque<Sequence<T>>,
    running: usize,
    /// When its next sequence came to the front, which settles ties.
    serial: u64,
}

/// A request's running sequences, when its next is due, its serial and its id.
type Place = (usize, u64, u64, u64);

pub struct Line<T> {
    requests: BTreeMap<u64, Request<T>>,
    order: BTreeSet<Place>,
    waiting: usize,
    clock: u64,
    latest_due: u64,
    serial: u64,
    /// The request at which the next sweep starts.
    swept_to: u64,
}

impl<T> Request<T> {
    fn place(&self, id: u64) -> Option<Place> {
        Some((self.running, self.waiting.front()?.due, self.serial, id))
    }
}

impl<T> Line<T> {
    pub fn new() -> Self {
        Self {
            requests: BTreeMap::new(),
            order: BTreeSet::new(),
            waiting: 0,
            clock: 0,
            latest_due: 0,
            serial: 0,
            swept_to: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.waiting
    }

    /// Those with a sequence that runs or waits.
    pub fn requests(&self) -> usize {
        self.requests.len()
    }

    pub fn running_in(&self, id: u64) -> usize {
        self.requests.get(&id).map_or(0, |request| request.running)
    }

    /// Those that run or wait.
    pub fn count_of(&self, id: u64) -> usize {
        self.requests.get(&id).map_or(0, |request| request.running + request.waiting.len())
    }

    pub fn add(&mut self, id: u64, mut sequences: Vec<Sequence<T>>) {
        sequences.iter_mut().for_each(|sequence| sequence.request = id);
        self.requests.entry(id).or_insert(Request {
            waiting: VecDeque::new(),
            running: 0,
            serial: 0,
        });
        self.change(id, |request| request.waiting.extend(sequences));
    }

    pub fn head(&mut self) -> Option<&mut Sequence<T>> {
        let (.., id) = self.order.first()?;
        self.requests.get_mut(id)?.waiting.front_mut()
    }

    /// Takes a request's next sequence, and counts it as running.
    pub fn start(&mut self, id: u64) -> Option<Sequence<T>> {
        self.change(id, |request| {
            request.running += 1;
            request.waiting.pop_front()
        })?
    }

    pub fn put_back(&mut self, sequence: Sequence<T>) {
        self.change(sequence.request, |request| {
            request.running -= 1;
            request.waiting.push_front(sequence);
        });
    }

    pub fn end(&mut self, sequence: &Sequence<T>) {
        self.change(sequence.request, |request| request.running -= 1);
    }

    /// Records that a pass has given `tokens` to this many `prompts`. If it gave none, a prompt's
    /// length is not what anybody waits for, and so later ones do not pass those that wait now.
    pub fn advance(&mut self, tokens: usize, prompts: usize) {
        if tokens == 0 {
            self.clock = self.clock.max(self.latest_due);
        } else {
            self.clock += tokens as u64 * TICKS / (prompts + self.order.len()) as u64;
        }
    }

    /// Looks at the next few requests, and drops the sequences at their front that are not wanted.
    pub fn sweep(&mut self, mut is_wanted: impl FnMut(&mut Sequence<T>) -> bool) {
        let mut unwanted = Vec::new();
        let start = std::mem::take(&mut self.swept_to);
        for (count, (&id, request)) in self.requests.range_mut(start..).enumerate() {
            if count == SWEPT {
                self.swept_to = id;
                break;
            }
            let fronts = request.waiting.iter_mut().map(&mut is_wanted);
            let count = fronts.take_while(|is_wanted| !is_wanted).count();
            unwanted.extend((count > 0).then_some((id, count)));
        }
        for (id, count) in unwanted {
            self.change(id, |request| drop(request.waiting.drain(..count)));
        }
    }

    fn change<R>(&mut self, id: u64, change: impl FnOnce(&mut Request<T>) -> R) -> Option<R> {
        let request = self.requests.get_mut(&id)?;
        let place = request.place(id);
        self.waiting -= request.waiting.len();
        let outcome = change(request);
        self.waiting += request.waiting.len();
        if let Some(next) = request.waiting.front_mut().filter(|next| next.due == 0) {
            let before = place.map_or(0, |(_, due, ..)| due);
            next.due = self.clock.max(before)
                + (next.tokens.len() + next.source_length().unwrap_or(0)) as u64 * TICKS;
            self.latest_due = self.latest_due.max(next.due);
            self.serial += 1;
            request.serial = self.serial;
        }
        if let Some(place) = place {
            self.order.remove(&place);
        }
        self.order.extend(request.place(id));
        if request.running == 0 && request.waiting.is_empty() {
            self.requests.remove(&id);
        }
        Some(outcome)
    }
}
