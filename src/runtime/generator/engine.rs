//! What computes a generator's steps.

use std::sync::Arc;

use berth_core::{plan::Plan, sampling::Picked};
use berth_engine::{Decoder, Fault, Pending, Step};

use crate::{Context, adapters::Installer};

pub trait Engine: Send {
    /// `before` is the step that has not finished, for an engine that runs ahead.
    fn start(&mut self, plan: &Arc<Plan>, before: Option<&Pending>) -> Result<Pending, Fault>;

    fn finish(&self, pending: Pending) -> Result<Vec<Picked>, Fault>;

    /// Whether a step may start before the one whose tokens it awaits has finished.
    fn runs_ahead(&self) -> bool;

    /// Whether a token has the same bits in any batch, and so as part of a draft.
    fn is_batch_invariant(&self) -> bool;

    /// Does a little of its own work between two steps. `running` are the sequences that go on.
    fn tend(&mut self, running: &mut dyn Iterator<Item = u64>, context: &Context) -> Step;
}

/// berth's own.
pub struct Native {
    pub decoder: Decoder,
    pub installer: Installer,
}

impl Engine for Native {
    fn start(&mut self, plan: &Arc<Plan>, before: Option<&Pending>) -> Result<Pending, Fault> {
        self.decoder.start(plan, before)
    }

    fn finish(&self, pending: Pending) -> Result<Vec<Picked>, Fault> {
        self.decoder.finish(pending)
    }

    fn runs_ahead(&self) -> bool {
        self.decoder.runs_ahead()
    }

    fn is_batch_invariant(&self) -> bool {
        self.decoder.is_batch_invariant()
    }

    fn tend(&mut self, _: &mut dyn Iterator<Item = u64>, context: &Context) -> Step {
        self.installer.step(&mut self.decoder, context)
    }
}
