//! What attention learns from the distance between a query and a key.

use std::sync::Arc;

use crate::modules::ModuleId;

pub struct RelativePositions {
    /// It has a row for each bucket.
    pub table: ModuleId,
    pub buckets: Buckets,
    pub usage: TableUsage,
}

#[derive(Clone, Copy)]
pub enum TableUsage {
    /// MPNet's and T5's: a row has a number for each head, which is added to the scaled score.
    Bias,
    /// DeBERTa's: a row is a state. Its key meets the token's query, and its query the token's key.
    Disentangled { norm: Option<ModuleId>, keys: Option<ModuleId>, queries: Option<ModuleId> },
}

/// The bucket for each position of a key, from far before its query to as far after it. Keys
/// beyond those are in the bucket of the last.
#[derive(Clone)]
pub struct Buckets(Arc<[u32]>);

impl Buckets {
    /// `bucket` gets how far the key is ahead of its query.
    pub(crate) fn new(reach: usize, bucket: impl Fn(i64) -> u32) -> Self {
        let reach = reach as i64;
        Self((-reach..=reach).map(bucket).collect())
    }

    pub fn all(&self) -> &[u32] {
        &self.0
    }

    /// The distance from which all keys on one side share a bucket.
    pub fn reach(&self) -> usize {
        self.0.len() / 2
    }

    pub fn of(&self, ahead: i64) -> usize {
        let reach = self.reach() as i64;
        self.0[(ahead.clamp(-reach, reach) + reach) as usize] as usize
    }
}
