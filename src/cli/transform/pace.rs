//! How many records make a piece, and how many are in flight: enough to keep the model busy, and
//! no more than it answers in a few seconds, since a killed job loses those.

use std::time::{Duration, Instant};

use berth_serve::registry::Model;

use super::source::PieceSize;

const PIECE_SECONDS: f64 = 0.25;
/// A whole batch is worth a longer wait.
const BATCH_SECONDS: f64 = 5.0;
const FLIGHT_SECONDS: f64 = 15.0;
/// What was answered before this long ago counts half.
const MEMORY: Duration = Duration::from_secs(10);
const MOST_ROWS: usize = 1 << 14;
const MOST_REQUESTS: usize = 256;
/// Fewer would not fill a batch.
const LEAST_REQUESTS: usize = 16;
const MOST_ANSWER_BYTES: usize = 8 << 20;

pub struct Pace {
    /// For a model that gets a piece as one request, the rows of its batch.
    batch: Option<usize>,
    /// The batch has grown because its rows cost little, which timing one row cannot show.
    is_cheap: bool,
    /// How many records were answered in how long a time, of late.
    records: f64,
    time: Duration,
    counted_until: Instant,
    answer_size: usize,
}

impl Pace {
    pub fn new(model: &Model) -> Self {
        let has_rows = model.takes_tensors() && !model.service().takes_images();
        let rows = model.services.info.batch_rows.unwrap_or(model.settings.max_batch_size);
        Self {
            batch: has_rows.then_some(rows),
            is_cheap: rows > model.settings.max_batch_size,
            records: 0.0,
            time: Duration::ZERO,
            counted_until: Instant::now(),
            answer_size: 1,
        }
    }

    /// The last bits of an answer depend on its batch. So a model of tensors is timed apart, where
    /// others start with small pieces.
    pub fn needs_trial(&self) -> bool {
        self.batch.is_some() && self.records == 0.0
    }

    /// The time so far was not the model's.
    pub fn resume(&mut self) {
        self.counted_until = Instant::now();
    }

    pub fn count(&mut self, records: usize, answer_bytes: usize) {
        self.time += std::mem::replace(&mut self.counted_until, Instant::now()).elapsed();
        self.records += records as f64;
        while self.time > MEMORY {
            self.time /= 2;
            self.records /= 2.0;
        }
        self.answer_size = answer_bytes.div_ceil(records.max(1)).max(1);
    }

    /// In records a second.
    pub fn rate(&self) -> f64 {
        self.records / self.time.as_secs_f64().max(1e-6)
    }

    fn answered_in(&self, seconds: f64) -> usize {
        (seconds * self.rate()) as usize
    }

    pub fn piece_size(&self) -> PieceSize {
        let most = if self.batch.is_some() { MOST_ROWS } else { MOST_REQUESTS / 4 };
        let most = most.min(MOST_ANSWER_BYTES / self.answer_size).max(1);
        let batch = self.batch.unwrap_or(1);
        let is_timely = self.is_cheap || self.answered_in(BATCH_SECONDS) >= batch;
        let least = if is_timely { batch } else { 1 };
        let records = self.answered_in(PIECE_SECONDS).max(least).min(most);
        PieceSize {
            records: if records > batch { records / batch * batch } else { records },
            batch,
        }
    }

    /// How many pieces to keep in flight, and how many records however small the pieces are.
    pub fn in_flight(&self, threads: usize) -> (usize, usize) {
        let timely = self.answered_in(FLIGHT_SECONDS);
        // Besides those on threads, one is being read, one is in the model and one waits for it.
        let pieces = (timely / self.piece_size().records).clamp(2, threads + 3);
        match self.batch {
            Some(_) => (pieces, 0),
            None => (pieces, timely.clamp(LEAST_REQUESTS, MOST_REQUESTS)),
        }
    }
}
