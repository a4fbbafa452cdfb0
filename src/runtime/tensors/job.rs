//! A request on its way through the queue and the model.

use std::{ops::Range, time::Instant};

use berth_core::{error::Result, infer::Response, tensor::Datatype};
use berth_engine::Slot;
use tokio::sync::oneshot;

use super::signature::Column;
use crate::schedule::Waiting;

pub struct Job {
    pub columns: Vec<Column>,
    /// `None` when it can be neither merged nor split.
    pub rows: Option<usize>,
    pub arrived: Instant,
    pub deadline: Instant,
    pub is_warm_up: bool,
    /// Its several rows may run together only once the model is known to keep them apart.
    pub has_separate_rows: bool,
    /// Sending consumes it, and dropping it wakes the caller with an error: there is no way to
    /// answer twice, or to leave a caller waiting.
    pub reply: oneshot::Sender<Result<Response>>,
}

/// What jobs in one batch have in common: each input's place, datatype and row shape.
pub type RowSignature = Vec<(Slot, Datatype, Vec<usize>)>;

impl Job {
    pub fn answer(self, result: Result<Response>) {
        // The caller may have gone.
        _ = self.reply.send(result);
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
        now < self.deadline && !self.reply.is_closed()
    }

    fn is_mergeable(&self) -> bool {
        self.rows.is_some() && !self.is_warm_up
    }

    fn matches(&self, other: &Self) -> bool {
        self.row_traits().eq(other.row_traits())
    }
}
