//! The one ledger of the memory that requests use. Whatever grows with a request is charged to its
//! permit before it is allocated.
//!
//! A request waits only for its own parts, so two can never hold each other up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use crate::{
    error::{Error, Kind, Result},
    units::Size,
};

/// A request within this part of the limit is small.
const SMALL_PART: usize = 256;
/// Small requests may pass the limit by this part of it, so that large ones cannot keep them out.
const OVERDRAFT_PART: usize = 8;
/// Each thread has room for this much scratch, outside the ledger.
const FREE_SCRATCH: usize = 8 << 20;
const RETRY: Duration = Duration::from_millis(5);

pub struct Ledger {
    books: Mutex<Books>,
    next_id: AtomicU64,
    scratch_turns: RwLock<()>,
}

struct Books {
    /// For what requests hold from one step to the next.
    limit: usize,
    /// For that and the scratch together.
    ceiling: usize,
    requests: usize,
    scratch: usize,
}

/// A request's memory, or a part of it. It goes back when the last clone is dropped.
#[derive(Clone)]
pub struct Permit(Arc<Part>);

struct Part {
    account: Arc<Account>,
    parent: Option<Permit>,
    amounts: Mutex<Amounts>,
}

#[derive(Default)]
struct Amounts {
    used: usize,
    /// Taken from the ledger, for charges that are expected.
    reserved: usize,
}

/// What all the parts of one request have in common.
struct Account {
    ledger: Arc<Ledger>,
    id: u64,
    held: AtomicUsize,
    /// Of that, what is held by parts that wait for more.
    waiting: AtomicUsize,
}

/// What a thread uses while it works, such as activations. It goes back when it is dropped.
pub struct Scratch {
    ledger: Arc<Ledger>,
    size: usize,
}

impl Ledger {
    pub fn new(limit: usize, ceiling: usize) -> Arc<Self> {
        let books = Mutex::new(Books { limit, ceiling, requests: 0, scratch: 0 });
        Arc::new(Self { books, next_id: AtomicU64::new(0), scratch_turns: RwLock::new(()) })
    }

    /// Those who hold more than the new limits keep it until they end.
    pub fn set_limits(&self, limit: usize, ceiling: usize) {
        let mut books = self.books.lock();
        books.limit = limit;
        books.ceiling = ceiling;
    }

    pub fn limit(&self) -> usize {
        self.books.lock().limit
    }

    pub fn ceiling(&self) -> usize {
        self.books.lock().ceiling
    }

    pub fn held(&self) -> usize {
        let books = self.books.lock();
        books.requests + books.scratch
    }

    /// For a new request.
    pub fn permit(self: &Arc<Self>) -> Permit {
        let account = Account {
            ledger: self.clone(),
            id: self.next_id.fetch_add(1, Relaxed),
            held: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
        };
        Permit(Arc::new(Part { account: account.into(), parent: None, amounts: Mutex::default() }))
    }

    pub fn scratch(self: &Arc<Self>) -> Scratch {
        Scratch { ledger: self.clone(), size: 0 }
    }

    /// For a reply that was charged as it was made. It counts until the last of it is dropped.
    pub fn holding(self: &Arc<Self>, reply: Bytes) -> Bytes {
        let permit = self.permit();
        self.books.lock().requests += reply.len();
        permit.0.account.held.store(reply.len(), Relaxed);
        permit.0.amounts.lock().used = reply.len();
        permit.attach(reply)
    }
}

impl Books {
    /// Whether a request that would then hold `total` can have `more`.
    fn has_room(&self, more: usize, total: usize) -> bool {
        let requests = self.requests.saturating_add(more);
        if total <= self.limit / SMALL_PART {
            return requests <= self.limit.saturating_add(self.limit / OVERDRAFT_PART);
        }
        requests <= self.limit && requests.saturating_add(self.scratch) <= self.ceiling
    }
}

impl Permit {
    /// For work that no caller has asked for.
    pub fn unlimited() -> Self {
        Ledger::new(usize::MAX, usize::MAX).permit()
    }

    /// The same for all the parts of a request, which take their turns as one.
    pub fn request(&self) -> u64 {
        self.0.account.id
    }

    /// More room for the same request, which can go back sooner.
    pub fn part(&self) -> Self {
        let account = self.0.account.clone();
        Self(Arc::new(Part { account, parent: Some(self.clone()), amounts: Mutex::default() }))
    }

    pub fn scratch(&self, size: usize) -> Result<Scratch> {
        let mut scratch = self.0.account.ledger.scratch();
        scratch.grow_to(size).map(|()| scratch)
    }

    /// For work on a pool's thread. If it does not fit beside other such work, it waits to run alone.
    pub fn with_scratch<T>(&self, size: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if size <= FREE_SCRATCH {
            return work();
        }
        let turns = &self.0.account.ledger.scratch_turns;
        let shared = turns.read();
        if let Ok(_scratch) = self.scratch(size) {
            return work();
        }
        drop(shared);
        let _alone = turns.write();
        let _scratch = self.scratch(size)?;
        work()
    }

    /// Whether it could take this much now. Nothing is taken, since the bytes may never come.
    pub fn check(&self, size: usize) -> Result<()> {
        let account = &self.0.account;
        let total = account.held.load(Relaxed).saturating_add(size);
        let has_room = account.ledger.books.lock().has_room(size, total);
        if has_room { Ok(()) } else { Err(self.refusal(size)) }
    }

    /// Takes room for later charges, so that a refusal comes before the work.
    pub fn reserve(&self, size: usize) -> Result<()> {
        self.take(size)?;
        self.0.amounts.lock().reserved += size;
        Ok(())
    }

    pub fn charge(&self, size: usize) -> Result<()> {
        let mut amounts = self.0.amounts.lock();
        let covered = size.min(amounts.reserved);
        amounts.reserved -= covered;
        amounts.used += covered;
        drop(amounts);
        if covered < size {
            self.take(size - covered)?;
            self.0.amounts.lock().used += size - covered;
        }
        Ok(())
    }

    pub fn grow_to(&self, size: usize) -> Result<()> {
        let used = self.0.amounts.lock().used;
        self.charge(size.saturating_sub(used))
    }

    /// As [`Self::charge`], but it waits while other parts of its request can give room back.
    pub async fn wait_for(&self, size: usize) -> Result<()> {
        struct Waiting<'a>(&'a AtomicUsize, usize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(self.1, Relaxed);
            }
        }
        loop {
            match self.charge(size) {
                Err(error) if error.kind == Kind::Full => {}
                outcome => return outcome,
            }
            let waiting = Waiting(&self.0.account.waiting, self.held());
            waiting.0.fetch_add(waiting.1, Relaxed);
            tokio::time::sleep(RETRY).await;
        }
    }

    /// For what has been freed. The room stays reserved.
    pub fn refund(&self, size: usize) {
        let mut amounts = self.0.amounts.lock();
        let size = size.min(amounts.used);
        amounts.used -= size;
        amounts.reserved += size;
    }

    /// Gives back all but `size`.
    pub fn shrink_to(&self, size: usize) {
        let mut amounts = self.0.amounts.lock();
        let held = amounts.used + amounts.reserved;
        *amounts = Amounts { used: held.min(size), reserved: 0 };
        self.0.account.give_back(held - amounts.used);
    }

    /// Ends a part whose result, of this size, its parent keeps.
    pub fn hand_over(&self, size: usize) -> Result<()> {
        let Some(parent) = &self.0.parent else { return Ok(()) };
        self.shrink_to(size);
        let moved = std::mem::take(&mut self.0.amounts.lock().used);
        parent.0.amounts.lock().used += moved;
        parent.charge(size - moved)
    }

    /// The bytes then hold it.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Held {
            bytes: Bytes,
            _permit: Permit,
        }
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(Held { bytes, _permit: self })
    }

    fn held(&self) -> usize {
        let amounts = self.0.amounts.lock();
        amounts.used + amounts.reserved
    }

    fn take(&self, more: usize) -> Result<()> {
        let account = &self.0.account;
        let mut books = account.ledger.books.lock();
        if !books.has_room(more, account.held.load(Relaxed).saturating_add(more)) {
            drop(books);
            return Err(self.refusal(more));
        }
        books.requests += more;
        account.held.fetch_add(more, Relaxed);
        Ok(())
    }

    #[cold]
    fn refusal(&self, more: usize) -> Error {
        let account = &self.0.account;
        let limit = account.ledger.limit();
        let wording = format!("{} (--request-memory raises it)", Size(limit as u64));
        let lineage = std::iter::successors(Some(self), |permit| permit.0.parent.as_ref());
        let held: usize = lineage.map(Self::held).sum();
        let needed = held.saturating_add(more);
        if needed > limit {
            let is_alone = self.held().saturating_add(more) > limit;
            let needed = Size(needed as u64);
            return Error::new(
                if is_alone { Kind::TooLarge } else { Kind::TooMuch },
                format!(
                    "this request and its reply take over {needed}, and the limit is {wording}"
                ),
            );
        }
        let has_busy_parts = account.held.load(Relaxed) > held + account.waiting.load(Relaxed);
        Error::new(
            if has_busy_parts { Kind::Full } else { Kind::Unavailable },
            format!("other requests fill the memory limit of {wording}"),
        )
    }
}

impl Account {
    fn give_back(&self, size: usize) {
        if size > 0 {
            self.held.fetch_sub(size, Relaxed);
            self.ledger.books.lock().requests -= size;
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let amounts = self.amounts.get_mut();
        self.account.give_back(amounts.used + amounts.reserved);
    }
}

impl Scratch {
    pub fn grow_to(&mut self, size: usize) -> Result<()> {
        let size = size.saturating_sub(FREE_SCRATCH);
        if size <= self.size {
            return Ok(());
        }
        let mut books = self.ledger.books.lock();
        let others = books.requests + books.scratch - self.size;
        if others.saturating_add(size) <= books.ceiling {
            books.scratch += size - std::mem::replace(&mut self.size, size);
            return Ok(());
        }
        let needed = Size(size.saturating_add(FREE_SCRATCH) as u64);
        let spare = Size(books.ceiling as u64);
        Err(if size > books.ceiling {
            let message =
                format!("working on it takes over {needed}, and the models leave {spare}");
            Error::new(Kind::TooLarge, message).advise("send less, or give the server more memory")
        } else {
            let message =
                format!("other requests fill the {spare} of memory that the models leave");
            Error::new(Kind::Unavailable, message)
        })
    }

    /// For memory that is in use already, as a worker process's is.
    pub fn set(&mut self, size: usize) {
        if size != self.size {
            let mut books = self.ledger.books.lock();
            books.scratch = books.scratch - self.size + size;
            self.size = size;
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: usize = 1 << 20;

    fn kind<T>(outcome: Result<T>) -> Option<Kind> {
        outcome.err().map(|error| error.kind)
    }

    #[test]
    fn a_refusal_says_whether_waiting_can_help() {
        let ledger = Ledger::new(100 * MB, 200 * MB);
        let request = ledger.permit();
        assert_eq!(kind(request.charge(101 * MB)), Some(Kind::TooLarge));
        request.charge(40 * MB).unwrap();
        assert_eq!(kind(request.part().charge(61 * MB)), Some(Kind::TooMuch));
        assert_eq!(kind(ledger.permit().charge(61 * MB)), Some(Kind::Unavailable));
        let sibling = request.part();
        sibling.charge(40 * MB).unwrap();
        assert_eq!(kind(request.part().charge(40 * MB)), Some(Kind::Full));
        sibling.hand_over(10 * MB).unwrap();
        assert_eq!(ledger.held(), 50 * MB);
        drop((request, sibling));
        assert_eq!(ledger.held(), 0);
    }

    #[test]
    fn what_is_reserved_cannot_be_taken_by_others() {
        let ledger = Ledger::new(100 * MB, 200 * MB);
        let request = ledger.permit();
        request.reserve(60 * MB).unwrap();
        let other = ledger.permit();
        other.charge(40 * MB).unwrap();
        request.charge(60 * MB).unwrap();
        assert_eq!(kind(request.charge(1)), Some(Kind::Unavailable));
        request.refund(MB);
        request.charge(MB).unwrap();
    }

    #[test]
    fn large_requests_cannot_keep_small_ones_out() {
        let ledger = Ledger::new(256 * MB, 256 * MB);
        let large = ledger.permit();
        large.charge(256 * MB).unwrap();
        let small = std::iter::repeat_with(|| ledger.permit());
        let admitted = Vec::from_iter(small.take_while(|permit| permit.charge(MB).is_ok()));
        assert_eq!(admitted.len(), 32);
    }

    #[test]
    fn scratch_and_requests_share_the_ceiling() {
        let ledger = Ledger::new(100 * MB, 150 * MB);
        let request = ledger.permit();
        assert_eq!(kind(request.scratch(160 * MB)), Some(Kind::TooLarge));
        let scratch = request.scratch(100 * MB + FREE_SCRATCH).unwrap();
        assert_eq!(kind(request.charge(60 * MB)), Some(Kind::Unavailable));
        drop(scratch);
        request.charge(60 * MB).unwrap();
        assert_eq!(kind(request.scratch(120 * MB)), Some(Kind::Unavailable));
    }
}
