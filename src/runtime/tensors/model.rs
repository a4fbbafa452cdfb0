//! Callers' side of a model of tensors.

use std::{sync::Arc, time::Instant};

use berth_core::{
    bad_input,
    error::{Kind, Result, listed},
    infer::{Form, Input, Request, Response, Values},
    tensor::{Datatype, HostTensor, TensorSpec},
};
use berth_engine::{DeviceSlot, Module};
use futures_util::future::{BoxFuture, try_join_all};
use tokio::sync::oneshot;

use super::{
    batcher::Batcher,
    job::Job,
    shared::Shared,
    signature::{Column, KnownInput, Signature},
    synthetic,
};
use crate::{
    Context,
    inbox::Entry,
    service::{Call, InferService, Info, Services, TensorInfo},
};

/// The batch of a job whose rows cost little beside a call.
const CHEAP_ROWS: usize = 4096;

pub struct TensorModel {
    platform: &'static str,
    shared: Arc<Shared>,
    signature: Signature,
    named_outputs: Vec<TensorSpec>,
    warmed_with: Option<Request>,
}

impl TensorModel {
    pub fn context(&self) -> &Context {
        self.shared.context()
    }

    pub fn into_services(self: Arc<Self>) -> Services {
        let unbatched_because = self.shared.unbatched_because.get().cloned();
        let outputs = self.named_outputs.clone();
        let batch_rows = Some(self.shared.inbox.limits().batch_rows);
        let info = Info {
            platform: self.platform,
            batch_rows,
            unbatched_because,
            outputs,
            ..Info::default()
        };
        let shared = self.shared.clone();
        Services {
            info,
            infer: Some(self),
            rehearse_panic: Some(Box::new(move |rehearsal| shared.inbox.rehearse_panic(rehearsal))),
            ..Services::default()
        }
    }

    /// `open` runs on a thread of its own, for each replica.
    pub async fn load(
        platform: &'static str,
        open: impl Fn(&DeviceSlot) -> Result<Box<dyn Module>> + Send + Sync + 'static,
        context: Context,
    ) -> Result<Self> {
        let shared = Arc::new(Shared::new(context));
        let on_lane = shared.clone();
        let load = move |replica, slots: &[DeviceSlot]| {
            let module = open(&slots[0])?;
            let facts = module.facts().clone();
            Ok((Batcher::new(module, on_lane.clone(), replica), facts))
        };
        let facts = shared.context().start(0.., load).await?;
        if !facts.fixed_in_training.is_empty() {
            tracing::warn!(
                model = shared.context().name,
                "the model was traced in training mode, which eval mode cannot undo for {}; call eval() and trace it again",
                listed(&facts.fixed_in_training)
            );
        }
        let declared = shared.context().settings.inputs.as_deref().or(facts.declared.as_deref());
        let by_position = shared.context().settings.has_positional_inputs;
        let signature =
            Signature::new(&facts, declared, by_position).inspect_err(|_| shared.inbox.close())?;
        let has_cheap_rows = |input: &KnownInput| {
            let shape = input.example_shape.as_deref().unwrap_or_default();
            facts.has_cheap_rows(input.spec.datatype, shape)
        };
        let is_cheap = !signature.known.is_empty() && signature.known.iter().all(has_cheap_rows);
        let grows = is_cheap && shared.context().settings.may_grow_batch;
        shared.inbox.change_limits(|limits| {
            let rows = if grows { CHEAP_ROWS } else { limits.batch_rows };
            limits.batch_rows = rows.min(facts.max_rows.unwrap_or(usize::MAX))
        });
        Ok(Self { platform, shared, signature, named_outputs: facts.outputs, warmed_with: None })
    }

    /// Runs `sample`, or else made-up inputs of the known shapes, and probes the model with them.
    pub async fn warm_up(&mut self, sample: Option<Request>) -> Result<()> {
        let answered =
            self.find_warm_up(sample).await?.and_then(|request| self.signature.bind(request).ok());
        self.warmed_with = answered.map(|bound| {
            let datatypes = &self.shared.learned.read().datatypes;
            let input = |Column { slot, values }| {
                let is_needed =
                    |fallback: &HostTensor| datatypes.get(&slot) == Some(&fallback.datatype());
                let tensor = values.fallback.filter(is_needed).unwrap_or(values.tensor);
                Input { name: self.signature.name_of(&slot), values: Values::typed(tensor) }
            };
            Request { inputs: bound.columns.into_iter().map(input).collect(), form: Form::Shaped }
        });
        Ok(())
    }

    async fn find_warm_up(&self, sample: Option<Request>) -> Result<Option<Request>> {
        let model = &self.context().name;
        if let Some(sample) = sample {
            let answer = self.probe(&sample).await;
            return answer
                .map(|_| Some(sample))
                .map_err(|error| bad_input!("it cannot answer its sample").advise(error));
        }
        let mut refusal = None;
        let made_up = |whole| synthetic::request(&self.signature.known, whole);
        for request in [0, 1].into_iter().filter_map(made_up) {
            match self.probe(&request).await {
                Ok(_) => return Ok(Some(request)),
                Err(error) if error.kind == Kind::Unfit => {
                    return Err(bad_input!("it cannot answer any input").advise(error));
                }
                Err(error) => refusal = Some(error),
            }
        }
        self.shared.context().health.live()?;
        match refusal {
            Some(error) if self.signature.is_declared => {
                return Err(bad_input!(
                    "it cannot answer made-up inputs of the declared signature"
                )
                .advise(error)
                .advise("correct the signature, or give a real request as sample"));
            }
            Some(error) => {
                tracing::warn!(model, %error, "loaded, but not warmed or probed: it refuses made-up inputs; set sample")
            }
            None => tracing::warn!(
                model,
                "loaded, but not warmed or probed: no input shape is known; set inputs or sample"
            ),
        }
        Ok(None)
    }

    async fn probe(&self, request: &Request) -> Result<()> {
        let probe = |replica| {
            self.submit(request.clone(), self.context().probe_call(None), Entry::Probe(replica))
        };
        try_join_all((0..self.context().replicas.len()).map(probe)).await.map(drop)
    }

    async fn submit(&self, request: Request, call: Call, entry: Entry) -> Result<Response> {
        let is_records = request.form == Form::SeparateRecords;
        let rows = request.inputs.first().and_then(|input| input.values.tensor.rows());
        let has_separate_rows = is_records && rows > Some(1);
        let bound = self.signature.bind(request)?;
        let (reply, answer) = oneshot::channel();
        let deadline = call.deadline;
        let job = Job {
            columns: bound.columns,
            rows: bound.rows,
            arrived: Instant::now(),
            call,
            split: None,
            is_warm_up: matches!(entry, Entry::Probe(_)),
            has_separate_rows,
            reply,
        };
        let mut response = self.shared.inbox.submit(job, entry, answer, deadline).await?;
        if bound.added_batch_axis {
            for tensor in response.tensors.iter_mut().filter(|tensor| tensor.rows() == Some(1)) {
                *tensor = tensor.reshaped(tensor.row_shape().to_vec())?;
            }
        }
        Ok(response)
    }
}

impl InferService for TensorModel {
    fn info(&self) -> TensorInfo {
        let spec = |Input { name, values }: &Input| {
            TensorSpec::with_any_rows(name, values.tensor.datatype(), values.tensor.shape())
        };
        let learned = self.shared.learned.read();
        let with_learned_datatype = |(position, spec): (usize, TensorSpec)| {
            let slot = self.signature.slot_for(&spec.name, position).ok();
            let datatype = slot.and_then(|slot| learned.datatypes.get(&slot).copied());
            TensorSpec { datatype: datatype.unwrap_or(spec.datatype), ..spec }
        };
        let sample = self.warmed_with.as_ref().filter(|_| self.signature.known.is_empty());
        let inputs = match sample {
            Some(sample) => sample.inputs.iter().map(spec).collect(),
            None => (0..).zip(self.signature.specs()).map(with_learned_datatype).collect(),
        };
        TensorInfo {
            inputs,
            inputs_known: sample.is_some() || !self.signature.known.is_empty(),
            warmed_with: self.warmed_with.clone(),
            outputs: learned.outputs.clone(),
        }
    }

    fn datatype_of(&self, name: &str, position: usize) -> Option<Datatype> {
        let slot = self.signature.slot_for(name, position).ok()?;
        let known = self.signature.known_input(&slot).map(|input| input.spec.datatype);
        known.or_else(|| self.shared.learned.read().datatypes.get(&slot).copied())
    }

    fn infer(&self, request: Request, call: Call) -> BoxFuture<'_, Result<Response>> {
        Box::pin(self.submit(request, call, Entry::New))
    }
}

impl Drop for TensorModel {
    fn drop(&mut self) {
        self.shared.inbox.close();
    }
}
