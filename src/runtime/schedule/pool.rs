//! Numbered pieces of a cache. One that has a key outlives its users, until its room is needed.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

/// How many pieces a pool has.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub capacity: usize,
    /// The pool grows only while fewer than this are kept for their keys alone.
    pub idle_limit: usize,
}

struct Piece<K> {
    users: usize,
    key: Option<K>,
    idle_since: u64,
}

pub struct Pool<K, V> {
    pub room: Room,
    all: Vec<Piece<K>>,
    free: Vec<usize>,
    idle: BTreeMap<u64, usize>,
    by_key: HashMap<K, (usize, V)>,
    clock: u64,
}

impl<K: Copy + Eq + Hash, V: Copy> Pool<K, V> {
    pub fn new(room: Room) -> Self {
        Self {
            room,
            all: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.all.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.room.capacity - self.in_use()
    }

    pub fn allocate(&mut self) -> Option<usize> {
        let may_grow =
            self.all.len() < self.room.capacity && self.idle.len() <= self.room.idle_limit;
        let id = match self.free.pop() {
            Some(id) => id,
            None if may_grow => {
                self.all.push(Piece { users: 0, key: None, idle_since: 0 });
                self.all.len() - 1
            }
            None => self.idle.pop_first()?.1,
        };
        if let Some(key) = self.all[id].key.take() {
            self.by_key.remove(&key);
        }
        self.all[id].users = 1;
        Some(id)
    }

    pub fn get(&self, key: &K) -> Option<(usize, V)> {
        self.by_key.get(key).copied()
    }

    pub fn is_idle(&self, id: usize) -> bool {
        self.all[id].users == 0
    }

    pub fn is_shared(&self, id: usize) -> bool {
        self.all[id].users > 1
    }

    pub fn share(&mut self, id: usize) {
        if self.is_idle(id) {
            self.idle.remove(&self.all[id].idle_since);
        }
        self.all[id].users += 1;
    }

    /// Gives a piece that is in use this key, unless another has it. Returns the key's value.
    pub fn publish(&mut self, id: usize, key: K, value: V) -> V {
        let entry = self.by_key.entry(key).or_insert_with(|| {
            self.all[id].key = Some(key);
            (id, value)
        });
        entry.1
    }

    pub fn forget(&mut self, key: &K) {
        let Some((id, _)) = self.by_key.remove(key) else { return };
        self.share(id);
        self.all[id].key = None;
        self.release(&[id]);
    }

    /// The last is released first, so that a prefix outlives what follows it.
    pub fn release(&mut self, ids: &[usize]) {
        for &id in ids.iter().rev() {
            let piece = &mut self.all[id];
            piece.users -= 1;
            if piece.users == 0 && piece.key.is_some() {
                self.clock += 1;
                piece.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if piece.users == 0 {
                self.free.push(id);
            }
        }
    }
}
