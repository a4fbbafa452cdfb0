//! A request on its way through the queue and the model.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    time::Instant,
};

use berth_core::{error::Result, infer::Response, tensor::Datatype};
use berth_engine::Slot;
use tokio::sync::oneshot;

use super::{signature::Column, split::Split};
use crate::{schedule::Waiting, service::Call};

pub struct Job {
    pub columns: Vec<Column>,
    /// `None` when it can be neither merged nor split.
    pub rows: Option<usize>,
    pub arrived: Instant,
    pub call: Call,
    pub is_warm_up: bool,
    /// Its several rows may run together only once the model is known to keep them apart.
    pub has_separate_rows: bool,
    /// Set once it runs some rows at a time.
    pub split: Option<Split>,
    /// Sending consumes it, and dropping it wakes the caller with an error: there is no way to
    /// answer twice, or to leave a caller waiting.
    pub reply: oneshot::Sender<Result<Response>>,
}

/// What jobs in one batch have in common: each input's place, datatype and row shape.
pub type RowSignature = Vec<(Slot, Datatype, Vec<usize>)>;

impl Job {
    pub fn answer(self, result: Result<Response>) {
        let charge = |response: Response| {
            self.call.memory.charge(response.size_in_bytes()).map(|()| response)
        };
        // The caller may have gone.
        _ = self.reply.send(result.and_then(charge));
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Vec<Column> {
        let slice = |Column { slot, values }: &Column| Column {
            slot: slot.clone(),
            values: values.slice_rows(rows.clone()),
        };
        self.columns.iter().map(slice).collect()
    }

    fn row_traits(&self) -> impl Iterator<Item = (&Slot, Datatype, &[usize])> {
        self.columns.iter().map(|Column { slot, values }| {
            (slot, values.tensor.datatype(), values.tensor.row_shape())
        })
    }

    pub fn row_signature(&self) -> RowSignature {
        self.row_traits()
            .map(|(slot, datatype, shape)| (slot.clone(), datatype, shape.to_vec()))
            .collect()
    }
}

impl Waiting for Job {
    fn request(&self) -> u64 {
        self.call.memory.request()
    }

    fn rows(&self) -> usize {
        self.rows.unwrap_or(1)
    }

    fn bytes(&self) -> usize {
        self.columns.iter().map(|column| column.values.tensor.data().len()).sum()
    }

    fn arrived(&self) -> Instant {
        self.arrived
    }

    fn is_wanted(&self, now: Instant) -> bool {
        now < self.call.deadline && !self.reply.is_closed()
    }

    fn class(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        self.row_traits().for_each(|traits| traits.hash(&mut hasher));
        (self.rows.is_some() && !self.is_warm_up && self.split.is_none()).then(|| hasher.finish())
    }

    fn matches(&self, other: &Self) -> bool {
        self.row_traits().eq(other.row_traits())
    }
}
