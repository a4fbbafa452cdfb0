//! What a model's callers and its lanes both see.

use std::{collections::HashMap, sync::OnceLock};

use berth_core::tensor::{Datatype, TensorSpec};
use berth_engine::Slot;
use parking_lot::RwLock;

use super::job::Job;
use crate::{Context, inbox::Inbox};

/// The most input that is merged into one batch, or taken from a large request at once.
const MAX_BATCH_BYTES: usize = 64 << 20;

pub struct Shared {
    pub inbox: Inbox<Job>,
    pub learned: RwLock<Learned>,
    pub unbatched_because: OnceLock<String>,
}

#[derive(Default)]
pub struct Learned {
    /// The datatype in which the model accepted each input's untyped numbers.
    pub datatypes: HashMap<Slot, Datatype>,
    pub outputs: Vec<TensorSpec>,
}

impl Shared {
    pub fn new(context: Context) -> Self {
        let unbatched_because =
            context.unbatched_because().map_or_else(OnceLock::new, OnceLock::from);
        let inbox = Inbox::new(context, MAX_BATCH_BYTES);
        Self { inbox, learned: RwLock::default(), unbatched_because }
    }

    pub fn context(&self) -> &Context {
        &self.inbox.context
    }

    pub fn is_batching(&self) -> bool {
        self.unbatched_because.get().is_none()
    }

    pub fn stop_batching(&self, reason: &str) {
        self.inbox.change_limits(|limits| limits.batch_requests = 1);
        if self.unbatched_because.set(reason.to_owned()).is_ok() {
            let model = &self.context().name;
            tracing::warn!(model, "the model is served unbatched, because {reason}");
        }
    }
}
