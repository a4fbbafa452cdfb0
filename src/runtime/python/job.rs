//! A request on its way to a worker, and its reply on the way back.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_core::{
    error::{Error, Kind, Result},
    raw::{Message, Reply},
    tensor::Named,
    units::{Limit, Size},
};
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::frames::Outcome;
use crate::{schedule::Waiting, service::Call};

/// How far a stream may run ahead of its reader, which never holds up the worker.
const MAX_BACKLOG: Size = Size(64 << 20);
/// What a piece costs to hold, besides its bytes.
const PIECE_OVERHEAD: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    /// Its batch lost a worker. Alone, it shows whether it was the cause.
    Alone,
    /// It was slow alone too, and gets what is left of its time after the others of its batch.
    Last,
}

pub struct Job {
    pub message: Message,
    pub arrived: Instant,
    pub call: Call,
    pub attempt: Attempt,
    /// Its stream has lost its reader, or its time.
    pub is_abandoned: bool,
    /// Until the reply has begun.
    reply: Option<oneshot::Sender<Result<Reply>>>,
    stream: Option<(mpsc::UnboundedSender<Result<Bytes>>, Arc<Semaphore>)>,
}

/// A piece that holds its part of the backlog until it has been written.
struct Counted {
    piece: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.piece
    }
}

impl Job {
    pub fn new(message: Message, call: Call, reply: oneshot::Sender<Result<Reply>>) -> Self {
        Self {
            message,
            arrived: Instant::now(),
            call,
            attempt: Attempt::First,
            is_abandoned: false,
            reply: Some(reply),
            stream: None,
        }
    }

    pub fn has_begun(&self) -> bool {
        self.reply.is_none()
    }

    /// Whether its reply, or the rest of its stream, still has a reader and time.
    pub fn is_awaited(&self, now: Instant) -> bool {
        let is_read = self.stream.as_ref().is_some_and(|(stream, _)| !stream.is_closed());
        self.is_wanted(now) || (is_read && now < self.call.deadline)
    }

    pub fn fail(&mut self, error: Error) {
        // The caller may have gone.
        match (self.reply.take(), self.stream.take()) {
            (Some(reply), _) => _ = reply.send(Err(error)),
            (None, Some((stream, _))) => _ = stream.send(Err(error)),
            (None, None) => {}
        }
        self.is_abandoned = true;
    }

    pub fn deliver(
        &mut self,
        outcome: Outcome,
        content: Result<(Bytes, Vec<Named>)>,
        timeout: &Limit<Duration>,
    ) {
        let (body, tensors) = match content {
            Ok(content) => content,
            Err(error) => return self.fail(error),
        };
        let memory =
            if self.has_begun() { self.call.memory.part() } else { self.call.memory.clone() };
        if let Err(error) = memory.charge(outcome.size() + PIECE_OVERHEAD) {
            return self.fail(error);
        }
        if let Some(reply) = self.reply.take() {
            let (stream, rest) = outcome.goes_on.then(mpsc::unbounded_channel).unzip();
            self.stream =
                stream.map(|stream| (stream, Arc::new(Semaphore::new(MAX_BACKLOG.0 as usize))));
            let headers = outcome.headers.into_iter().collect();
            let first = Reply { status: outcome.status, headers, body, rest, tensors };
            self.is_abandoned = reply.send(Ok(first)).is_err();
        } else if let Some((stream, backlog)) = &self.stream {
            let cost = (body.len() + PIECE_OVERHEAD).min(MAX_BACKLOG.0 as usize);
            match backlog.clone().try_acquire_many_owned(cost as u32) {
                _ if Instant::now() >= self.call.deadline => self.fail(Error::deadline(timeout)),
                Ok(_permit) => {
                    let piece = Bytes::from_owner(Counted { piece: body, _permit });
                    self.is_abandoned = stream.send(Ok(memory.attach(piece))).is_err();
                }
                Err(_) => self.fail(Error::new(
                    Kind::TooLarge,
                    format!("the stream's reader is over {MAX_BACKLOG} behind"),
                )),
            }
        }
    }
}

impl Waiting for Job {
    fn request(&self) -> u64 {
        self.call.memory.request()
    }

    fn rows(&self) -> usize {
        1
    }

    fn bytes(&self) -> usize {
        self.message.body.len()
    }

    fn arrived(&self) -> Instant {
        self.arrived
    }

    fn is_wanted(&self, now: Instant) -> bool {
        now < self.call.deadline && self.reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    fn class(&self) -> Option<u64> {
        (self.attempt == Attempt::First).then_some(0)
    }
}
