//! The memory that requests in flight may hold. Each takes a permit before it uses any. A request
//! waits only for its own parts, so two can never hold each other up.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use berth_core::{
    error::{Error, Kind, Result},
    units::Size,
};
use bytes::Bytes;

use crate::registry::Service;

pub struct RequestMemory {
    limit: usize,
    held: AtomicUsize,
}

/// One request's part, which goes back when it is dropped.
pub struct MemoryPermit {
    memory: Arc<RequestMemory>,
    size: AtomicUsize,
}

/// What a body is read into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Tensors,
    /// A record for each line, whose cells become no JSON values.
    Records,
    /// JSON values, and maybe a record for each line.
    Values,
}

impl RequestMemory {
    pub fn new(limit: Size) -> Arc<Self> {
        Arc::new(Self { limit: limit.0 as usize, held: AtomicUsize::new(0) })
    }

    pub fn permit(self: &Arc<Self>) -> MemoryPermit {
        MemoryPermit { memory: self.clone(), size: AtomicUsize::new(0) }
    }

    /// A reply is never refused, but keeps other requests out until the last of it is dropped.
    pub fn holding(self: &Arc<Self>, reply: Bytes) -> Bytes {
        struct Held {
            reply: Bytes,
            _permit: MemoryPermit,
        }
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.reply
            }
        }
        self.held.fetch_add(reply.len(), Relaxed);
        let _permit = MemoryPermit { memory: self.clone(), size: reply.len().into() };
        Bytes::from_owner(Held { reply, _permit })
    }

    fn refusal(&self, needed: usize) -> Error {
        let limit = format!("{} (--request-memory raises it)", Size(self.limit as u64));
        if needed <= self.limit {
            let message = format!("other requests fill the memory limit of {limit}");
            return Error::new(Kind::Full, message);
        }
        let needed = Size(needed as u64);
        let message =
            format!("reading this request takes about {needed}, and the limit is {limit}");
        Error::new(Kind::TooLarge, message)
    }
}

impl MemoryPermit {
    /// Whether it could grow to this size now. Nothing is taken, since the bytes may never come.
    pub fn check(&self, size: usize) -> Result<()> {
        let fits = self.memory.held.load(Relaxed).saturating_add(size) <= self.memory.limit;
        fits.then_some(()).ok_or_else(|| self.memory.refusal(size))
    }

    pub fn grow_to(&self, size: usize) -> Result<()> {
        self.take_up_to(size).then_some(()).ok_or_else(|| self.memory.refusal(size))
    }

    /// More room for the same request, which goes back sooner.
    pub fn annex(&self, size: usize) -> Result<Self> {
        let annex = self.memory.permit();
        let refusal = || self.memory.refusal(size + self.size.load(Relaxed));
        annex.take_up_to(size).then_some(annex).ok_or_else(refusal)
    }

    fn take_up_to(&self, size: usize) -> bool {
        let more = size.saturating_sub(self.size.load(Relaxed));
        let take = |held: usize| held.checked_add(more).filter(|&sum| sum <= self.memory.limit);
        let is_taken = more == 0 || self.memory.held.fetch_update(Relaxed, Relaxed, take).is_ok();
        self.size.fetch_add(if is_taken { more } else { 0 }, Relaxed);
        is_taken
    }

    pub fn shrink_to(&self, size: usize) {
        let freed = self.size.fetch_min(size, Relaxed).saturating_sub(size);
        self.memory.held.fetch_sub(freed, Relaxed);
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        self.memory.held.fetch_sub(*self.size.get_mut(), Relaxed);
    }
}

impl Reading {
    pub fn for_service(service: Service) -> Self {
        if matches!(service, Service::Infer | Service::Raw) { Self::Tensors } else { Self::Values }
    }

    /// About the most memory that this body takes on its way to the model. Two bytes of JSON can
    /// become hundreds, so its marks count for more than its length.
    pub fn cost(self, body: &[u8]) -> usize {
        const COPIES: usize = 3;
        const COSTS: [[u16; 256]; 3] =
            [Reading::Tensors.by_byte(), Reading::Records.by_byte(), Reading::Values.by_byte()];
        let costs = &COSTS[self as usize];
        let texts = body.chunks(4096).filter(|piece| self == Self::Records || is_text(piece));
        let marks = texts.flatten().map(|&byte| usize::from(costs[usize::from(byte)]));
        COPIES * body.len() + marks.sum::<usize>()
    }

    const fn by_byte(self) -> [u16; 256] {
        let mut costs = [0; 256];
        let mut byte = 0;
        while byte < costs.len() {
            costs[byte] = match (self, byte as u8) {
                (Self::Values, b',') => 200,
                (Self::Values, b'[') => 400,
                (Self::Values, b'{') => 700,
                (Self::Values | Self::Records, b'\n' | b'\r') => 350,
                (_, b',' | b';' | b'|' | b'\t' | b'\n') => 16,
                (_, b'"') => 64,
                _ => 0,
            };
            byte += 1;
        }
        costs
    }
}

/// An image or a binary tensor has marks only by chance. A piece may cut a character at each end.
fn is_text(piece: &[u8]) -> bool {
    piece.is_ascii() || piece.utf8_chunks().nth(4).is_none()
}
