//! The memory that requests in flight may hold. Each takes its room before it uses it, and none
//! waits for room, so two requests can never hold each other up.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    config::Size,
    error::{Error, Kind, Result},
};

pub struct Memory {
    limit: usize,
    held: AtomicUsize,
}

/// One request's part, which goes back when it is dropped.
pub struct Room {
    memory: Arc<Memory>,
    size: AtomicUsize,
}

/// What a body is read into.
#[derive(Clone, Copy)]
pub enum Reading {
    Tensors,
    /// Tensors, with a record for each line.
    Records,
    /// JSON values, or records of text.
    Values,
}

impl Memory {
    pub fn new(limit: Size) -> Arc<Self> {
        Arc::new(Self { limit: limit.0 as usize, held: AtomicUsize::new(0) })
    }

    pub fn room(self: &Arc<Self>) -> Room {
        Room { memory: self.clone(), size: AtomicUsize::new(0) }
    }

    fn refusal(&self, needed: usize) -> Error {
        let limit = format!("{} (--request-memory raises it)", Size(self.limit as u64));
        if needed <= self.limit {
            return Error::new(
                Kind::Full,
                format!("other requests fill the memory limit of {limit}"),
            );
        }
        let needed = Size(needed as u64);
        Error::new(
            Kind::TooLarge,
            format!("reading this request takes about {needed}, and the limit is {limit}"),
        )
    }
}

impl Room {
    /// Whether it could grow to this size now. Nothing is taken, since the bytes may never come.
    pub fn check(&self, size: usize) -> Result<()> {
        let fits = self.memory.held.load(Relaxed).saturating_add(size) <= self.memory.limit;
        fits.then_some(()).ok_or_else(|| self.memory.refusal(size))
    }

    pub fn grow_to(&self, size: usize) -> Result<()> {
        let (more, memory) = (size.saturating_sub(self.size.load(Relaxed)), &self.memory);
        if more > 0 {
            let take = |held: usize| held.checked_add(more).filter(|&sum| sum <= memory.limit);
            memory.held.fetch_update(Relaxed, Relaxed, take).map_err(|_| memory.refusal(size))?;
            self.size.fetch_add(more, Relaxed);
        }
        Ok(())
    }

    pub fn shrink_to(&self, size: usize) {
        self.memory
            .held
            .fetch_sub(self.size.fetch_min(size, Relaxed).saturating_sub(size), Relaxed);
    }

    /// For a reply, which is never refused, but keeps other requests out.
    pub fn occupying(self, size: usize) -> Self {
        self.memory.held.fetch_add(size, Relaxed);
        self.size.fetch_add(size, Relaxed);
        self
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.memory.held.fetch_sub(*self.size.get_mut(), Relaxed);
    }
}

impl Reading {
    /// About the most memory that this body takes on its way to the model. Two bytes of JSON can
    /// become hundreds, so its marks count for more than its length.
    pub fn cost(self, body: &[u8]) -> usize {
        const COPIES: usize = 3;
        let marks: &[(u8, usize)] = match self {
            Self::Tensors => &[(b',', 16), (b'\n', 16), (b'"', 50)],
            Self::Records => &[(b',', 32), (b'\n', 350), (b'\r', 350), (b'"', 50)],
            Self::Values => {
                &[(b',', 200), (b'\n', 350), (b'\r', 350), (b'"', 80), (b'[', 400), (b'{', 700)]
            }
        };
        let of_mark = |&(mark, cost)| cost * memchr::memchr_iter(mark, body).count();
        COPIES * body.len() + marks.iter().map(of_mark).sum::<usize>()
    }
}
