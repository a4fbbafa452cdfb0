//! A causal model that transformers runs in a worker, one sequence at a time. Only its logits come
//! from there.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use berth_core::{
    error::{Error, Result},
    plan::{Chunk, Plan},
    sampling::Picked,
    units::Limit,
};
use berth_engine::{Fault, Pending, Step};
use serde::Deserialize;
use serde_json::json;

use super::{frames::Entry, launch::Launch, worker::Worker};
use crate::{Context, generator::Engine};

#[derive(Deserialize)]
pub struct Facts {
    pub class: String,
    pub vocabulary: usize,
    pub max_length: usize,
}

pub struct CausalModel {
    worker: Worker,
    /// By sequence.
    histories: HashMap<u64, History>,
}

#[derive(Default)]
struct History {
    tokens: Vec<u32>,
    /// How many of them the worker has been given.
    sent: usize,
}

impl CausalModel {
    /// This blocks, as each step does, so the model needs a lane of its own.
    pub fn load(launch: Launch, timeout: Limit<Duration>) -> Result<(Self, Facts)> {
        let (worker, facts) = Worker::start(launch, timeout)?;
        let facts =
            serde_json::from_value(facts).map_err(|error| Error::internal(error.to_string()))?;
        Ok((Self { worker, histories: HashMap::new() }, facts))
    }

    /// A row for each that the chunk needs. Tokens that need none wait for those that do.
    fn logits(&mut self, chunk: &Chunk) -> Result<Vec<f32>, Fault> {
        let running = Vec::from_iter(self.histories.keys().copied());
        let history = self.histories.entry(chunk.sequence).or_default();
        history.tokens.truncate(chunk.start);
        history.tokens.extend(&chunk.tokens);
        if chunk.logits == 0 {
            return Ok(Vec::new());
        }
        // After a step that was tried before, none is new, and the worker starts again.
        let new = chunk.end().saturating_sub(std::mem::replace(&mut history.sent, chunk.end()));
        let parameters = json!({
            "sequence": chunk.sequence, "running": running, "tokens": history.tokens, "new": new, "logits": chunk.logits,
        });
        let (_, outputs) = self.worker.call(Entry::of_step(parameters.as_object()), &[])?;
        let bytes = outputs.first().map(|output| output.content.to_raw()).unwrap_or_default();
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }
}

impl Engine for CausalModel {
    fn start(&mut self, plan: &Arc<Plan>, _: Option<&Pending>) -> Result<Pending, Fault> {
        let mut logits = Vec::new();
        for chunk in &plan.chunks {
            logits.extend(self.logits(chunk)?);
        }
        Pending::of_logits(plan, &logits)
    }

    fn finish(&self, pending: Pending) -> Result<Vec<Picked>, Fault> {
        pending.finish()
    }

    fn runs_ahead(&self) -> bool {
        false
    }

    fn is_batch_invariant(&self) -> bool {
        false
    }

    fn tend(&mut self, running: &mut dyn Iterator<Item = u64>, _: &Context) -> Step {
        let running = HashSet::<u64>::from_iter(running);
        self.histories.retain(|sequence, _| running.contains(sequence));
        Step::Finished
    }
}
