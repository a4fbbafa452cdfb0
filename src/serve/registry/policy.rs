//! The one owner of what happens to each model: which change may run, and what must outlast a reload.
//!
//! It does no work and reads no clock. A model has two tracks, each of which runs one change at a
//! time, in order of arrival. Its slow loads are on one. All that touches its adapters is on the
//! other, the moment at which a new model takes the old one's place included.

use std::collections::{BTreeMap, HashMap};

use berth_core::error::{Error, Kind, Result, quoted};

/// Callers choose the names, so the changes that wait need a bound.
const MAX_PENDING: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Load,
    Unload,
    /// The end of a load, which replays the edits and then takes the traffic.
    Switch,
    /// The start of an unload, after which nothing is remembered.
    Remove,
    /// An adapter is registered or removed.
    Edit(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Track {
    Model,
    Adapters,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    model: String,
    track: Track,
    number: u64,
}

/// What callers have done to a model's adapters: each one's registration, or `None` for a removal.
pub type Edits<R> = BTreeMap<String, Option<R>>;

pub struct Policy<R> {
    pending: BTreeMap<Ticket, Change>,
    /// The names that changes under way are giving to a model or an adapter.
    claims: BTreeMap<Ticket, String>,
    edits: HashMap<String, Edits<R>>,
    count: u64,
}

impl<R: Clone> Policy<R> {
    pub fn new() -> Self {
        Self { pending: BTreeMap::new(), claims: BTreeMap::new(), edits: HashMap::new(), count: 0 }
    }

    pub fn submit(&mut self, model: &str, change: Change) -> Result<Ticket> {
        let is_under_way = matches!(change, Change::Switch | Change::Remove);
        if self.pending.len() >= MAX_PENDING && !is_under_way {
            let message = format!("{MAX_PENDING} loads and unloads wait already");
            return Err(Error::new(Kind::Full, message));
        }
        let is_slow = matches!(change, Change::Load | Change::Unload);
        let track = if is_slow { Track::Model } else { Track::Adapters };
        self.count += 1;
        let ticket = Ticket { model: model.to_owned(), track, number: self.count };
        self.pending.insert(ticket.clone(), change);
        Ok(ticket)
    }

    pub fn has_turn(&self, ticket: &Ticket) -> bool {
        self.first_beside(ticket) == Some(ticket)
    }

    /// Keeps a model and an adapter from getting one name at the same moment.
    pub fn claim(&mut self, ticket: &Ticket, name: &str) -> Result<()> {
        let mut claims = self.claims.iter();
        if claims.any(|(other, claimed)| claimed == name && other.track != ticket.track) {
            let message = format!("{} is being loaded as a model or an adapter", quoted(name));
            return Err(Error::new(Kind::Conflict, message));
        }
        self.claims.insert(ticket.clone(), name.to_owned());
        Ok(())
    }

    pub fn edits(&self, model: &str) -> Edits<R> {
        self.edits.get(model).cloned().unwrap_or_default()
    }

    /// Records an edit that has been made. A removal matters later only if the model's own files
    /// would bring the adapter back.
    pub fn record(&mut self, ticket: &Ticket, registration: Option<R>, comes_with_model: bool) {
        let Some(Change::Edit(adapter)) = self.pending.get(ticket) else { return };
        let edits = self.edits.entry(ticket.model.clone()).or_default();
        if registration.is_some() || comes_with_model {
            edits.insert(adapter.clone(), registration);
        } else {
            edits.remove(adapter);
        }
    }

    /// Ends a change, or withdraws one that waits. Returns the one that has the turn now.
    pub fn finish(&mut self, ticket: &Ticket) -> Option<&Ticket> {
        if self.pending.remove(ticket) == Some(Change::Remove) {
            self.edits.remove(&ticket.model);
        }
        self.claims.remove(ticket);
        self.first_beside(ticket)
    }

    /// The loads and unloads that have their turn.
    pub fn under_way(&self) -> impl Iterator<Item = (&str, &Change)> {
        let slow = self.pending.iter().filter(|(ticket, _)| ticket.track == Track::Model);
        slow.filter(|(ticket, _)| self.has_turn(ticket)).map(|(ticket, it)| (&*ticket.model, it))
    }

    fn first_beside(&self, ticket: &Ticket) -> Option<&Ticket> {
        let (first, _) = self.pending.range(Ticket { number: 0, ..ticket.clone() }..).next()?;
        (first.model == ticket.model && first.track == ticket.track).then_some(first)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MODEL: &str = "model";
    /// The one of the three adapters that the model's folder holds, with its version.
    const OWN: (&str, u8) = ("0", 0);

    type Adapters = BTreeMap<String, u8>;

    #[derive(Debug, Clone, Copy)]
    enum Request {
        Load { fails: bool },
        Unload,
        Register { adapter: u8, version: u8, fails: bool },
        Unregister { adapter: u8 },
    }

    /// One request, as the registry carries it out, with a pause wherever it waits.
    struct Task {
        request: Request,
        tickets: Vec<Ticket>,
        /// The adapters of the model that it works on, and that model's generation.
        seen: Option<(usize, Adapters)>,
    }

    struct World {
        policy: Policy<u8>,
        /// The adapters of each model that was ever loaded, and which of those has the traffic.
        generations: Vec<Adapters>,
        serving: Option<usize>,
        /// What callers have been told, in the order of their answers.
        promised: Option<Adapters>,
    }

    fn from_files() -> Adapters {
        [(OWN.0.to_owned(), OWN.1)].into()
    }

    impl World {
        fn begin(&mut self, request: Request) -> Task {
            let change = match request {
                Request::Load { .. } => Change::Load,
                Request::Unload => Change::Unload,
                Request::Register { adapter, .. } | Request::Unregister { adapter } => {
                    Change::Edit(adapter.to_string())
                }
            };
            Task { request, tickets: vec![self.policy.submit(MODEL, change).unwrap()], seen: None }
        }

        /// True when it has ended.
        fn advance(&mut self, task: &mut Task) -> bool {
            let ticket = task.tickets.last().unwrap().clone();
            if !self.policy.has_turn(&ticket) {
                return false;
            }
            match (task.request, task.tickets.len(), task.seen.take()) {
                (Request::Load { .. }, 1, _) => {
                    task.tickets.push(self.policy.submit(MODEL, Change::Switch).unwrap());
                    return false;
                }
                (Request::Unload, 1, _) => {
                    task.tickets.push(self.policy.submit(MODEL, Change::Remove).unwrap());
                    return false;
                }
                (Request::Load { .. }, _, None) => {
                    let mut adapters = from_files();
                    for (name, edit) in self.policy.edits(MODEL) {
                        adapters.remove(&name);
                        adapters.extend(edit.map(|version| (name, version)));
                    }
                    task.seen = Some((0, adapters));
                    return false;
                }
                (Request::Load { fails: false }, _, Some((_, adapters))) => {
                    self.serving = Some(self.generations.len());
                    self.generations.push(adapters);
                    self.promised.get_or_insert_with(from_files);
                }
                (Request::Unload, ..) => (self.serving, self.promised) = (None, None),
                (_, _, None) => {
                    task.seen = self.serving.map(|generation| (generation, Adapters::new()));
                    return task.seen.is_none();
                }
                (Request::Register { adapter, version, fails: false }, _, Some((seen, _))) => {
                    self.generations[seen].insert(adapter.to_string(), version);
                    self.policy.record(&ticket, Some(version), adapter == 0);
                    self.promised.as_mut().unwrap().insert(adapter.to_string(), version);
                }
                (Request::Unregister { adapter }, _, Some((seen, _))) => {
                    self.generations[seen].remove(&adapter.to_string());
                    self.policy.record(&ticket, None, adapter == 0);
                    self.promised.as_mut().unwrap().remove(&adapter.to_string());
                }
                _ => {}
            }
            true
        }
    }

    fn any_request() -> impl Strategy<Value = Request> {
        let fails = || prop::bool::weighted(0.2);
        prop_oneof![
            3 => fails().prop_map(|fails| Request::Load { fails }),
            1 => Just(Request::Unload),
            4 => (0..3_u8, 1..200_u8, fails())
                .prop_map(|(adapter, version, fails)| Request::Register { adapter, version, fails }),
            3 => (0..3_u8).prop_map(|adapter| Request::Unregister { adapter }),
        ]
    }

    proptest! {
        #[test]
        fn what_was_answered_stays_done_in_any_interleaving(
            mut requests in prop::collection::vec(any_request(), 1..24),
            seed: u64,
        ) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut world = World {
                policy: Policy::new(),
                generations: vec![from_files()],
                serving: Some(0),
                promised: Some(from_files()),
            };
            let mut tasks = Vec::new();
            for step in 0.. {
                prop_assert!(step < 100_000, "no progress");
                if tasks.is_empty() || random.u8(..4) == 0 {
                    tasks.extend(requests.pop().map(|request| world.begin(request)));
                }
                let Some(index) = random.choice(0..tasks.len()) else { break };
                // Only a change to an adapter ends when its caller leaves.
                let is_edit = !matches!(tasks[index].request, Request::Load { .. } | Request::Unload);
                if (is_edit && random.u8(..16) == 0) || world.advance(&mut tasks[index]) {
                    for ticket in tasks.swap_remove(index).tickets.iter().rev() {
                        world.policy.finish(ticket);
                    }
                }
                let serving = world.serving.map(|generation| &world.generations[generation]);
                prop_assert_eq!(serving, world.promised.as_ref());
                prop_assert!(world.policy.under_way().count() <= 1);
            }
            prop_assert!(world.policy.pending.is_empty());
        }
    }

    #[test]
    fn a_model_and_an_adapter_cannot_claim_one_name() {
        let mut policy = Policy::<()>::new();
        let load = policy.submit("x", Change::Load).unwrap();
        let edit = policy.submit(MODEL, Change::Edit("x".into())).unwrap();
        policy.claim(&load, "x").unwrap();
        assert_eq!(policy.claim(&edit, "x").unwrap_err().kind, Kind::Conflict);
        policy.finish(&load);
        policy.claim(&edit, "x").unwrap();
    }
}
