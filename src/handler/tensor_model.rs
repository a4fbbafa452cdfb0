//! A TorchScript model as a servable: callers' side of the queue.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use tokio::sync::oneshot;

use super::{
    Context,
    batcher::Batcher,
    inbox::Inbox,
    job::Job,
    signature::{Column, Signature},
    synthetic,
};
use crate::{
    config::Batching,
    engine::{Fault, ScriptModule, Slot},
    error::{Failure, Result, listed},
    servable::{Description, Form, Input, Request, Response, Servable, Values},
    tensor::{Datatype, TensorSpec},
};

/// The most input that is merged into one batch, or taken from a large request at once.
const MAX_BATCH_BYTES: usize = 64 << 20;

/// What callers and the lane both see.
pub(super) struct Shared {
    pub inbox: Inbox<Job>,
    pub learned: RwLock<Learned>,
    unbatched_because: OnceLock<String>,
}

#[derive(Default)]
pub(super) struct Learned {
    /// The datatype in which the model accepted each input's untyped numbers.
    pub datatypes: HashMap<Slot, Datatype>,
    pub outputs: Vec<TensorSpec>,
}

impl Shared {
    fn new(context: Context) -> Self {
        let is_alone = context.settings.batching == Batching::Off;
        let (learned, unbatched_because) = Default::default();
        let shared =
            Self { inbox: Inbox::new(context, MAX_BATCH_BYTES), learned, unbatched_because };
        if is_alone {
            shared.stop_batching("batching is set to off");
        }
        shared
    }

    pub fn context(&self) -> &Context {
        &self.inbox.context
    }

    pub fn is_batching(&self) -> bool {
        self.unbatched_because.get().is_none()
    }

    pub fn stop_batching(&self, reason: &str) {
        self.inbox.stop_merging();
        if self.unbatched_because.set(reason.to_owned()).is_ok()
            && self.context().settings.batching != Batching::Off
        {
            tracing::warn!(
                model = self.context().name,
                "the model is served unbatched, because {reason}"
            );
        }
    }
}

pub struct TensorModel {
    shared: Arc<Shared>,
    signature: Signature,
    warmed_with: Option<Request>,
}

impl TensorModel {
    pub fn context(&self) -> &Context {
        self.shared.context()
    }

    pub async fn load(file: PathBuf, context: Context) -> Result<Self, Failure> {
        let shared = Arc::new(Shared::new(context));
        let on_lane = shared.clone();
        let load = move || {
            let module = ScriptModule::load(
                &file,
                on_lane.context().device,
                on_lane.context().lane.threads,
            )?;
            let facts = module.facts.clone();
            Ok((Box::new(Batcher::new(module, on_lane)) as _, facts))
        };
        let facts = shared.context().lane.start(load).await.map_err(|fault| explain(&fault))?;
        if !facts.fixed_in_training.is_empty() {
            tracing::warn!(
                model = shared.context().name,
                "the model was traced in training mode, which eval mode cannot undo for {}; call eval() and trace it again",
                listed(&facts.fixed_in_training)
            );
        }
        let signature = Signature::new(&facts, shared.context().settings.inputs.as_deref());
        let signature = signature.inspect_err(|_| shared.inbox.close())?;
        Ok(Self { shared, signature, warmed_with: None })
    }

    /// Runs `sample`, or else made-up inputs of the known shapes, and probes the model with them.
    pub async fn warm_up(&mut self, sample: Option<Request>) -> Result<(), Failure> {
        let answered =
            self.find_warm_up(sample).await?.and_then(|request| self.signature.bind(request).ok());
        self.warmed_with = answered.map(|bound| {
            let datatypes = &self.shared.learned.read().datatypes;
            let input = |Column { slot, values }| {
                let fallback = values
                    .fallback
                    .filter(|fallback| datatypes.get(&slot) == Some(&fallback.datatype()));
                Input {
                    name: self.signature.name_of(&slot),
                    values: Values::typed(fallback.unwrap_or(values.tensor)),
                }
            };
            Request { inputs: bound.columns.into_iter().map(input).collect(), form: Form::Shaped }
        });
        Ok(())
    }

    async fn find_warm_up(&self, sample: Option<Request>) -> Result<Option<Request>, Failure> {
        let (model, settings) = (&self.shared.context().name, &self.shared.context().settings);
        let deadline = Instant::now() + settings.load_timeout.value + Duration::from_secs(1);
        if let Some(sample) = sample {
            let answer = self.submit(sample.clone(), deadline, true).await;
            return answer
                .map(|_| Some(sample))
                .map_err(|error| Failure::new("it cannot answer its sample").line(error));
        }
        let mut refusal = None;
        for request in
            [0, 1].into_iter().filter_map(|whole| synthetic::request(&self.signature.known, whole))
        {
            match self.submit(request.clone(), deadline, true).await {
                Ok(_) => return Ok(Some(request)),
                Err(error) => refusal = Some(error),
            }
        }
        self.shared.context().health.live().map_err(|error| Failure::new(error.message))?;
        match refusal {
            Some(error) if self.signature.is_declared => {
                return Err(Failure::new(
                    "it cannot answer made-up inputs of the declared signature",
                )
                .line(error)
                .line("correct the signature, or give a real request as sample"));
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

    async fn submit(
        &self,
        request: Request,
        deadline: Instant,
        is_warm_up: bool,
    ) -> Result<Response> {
        let is_records = request.form == Form::SeparateRecords;
        let rows = request.inputs.first().and_then(|input| input.values.tensor.rows());
        let (has_separate_rows, bound) =
            (is_records && rows > Some(1), self.signature.bind(request)?);
        let (reply, answer) = oneshot::channel();
        let arrived = Instant::now();
        let job = Job {
            columns: bound.columns,
            rows: bound.rows,
            arrived,
            deadline,
            is_warm_up,
            has_separate_rows,
            reply,
        };
        self.shared.inbox.push(job)?;
        let mut response = self.shared.inbox.answer(answer, deadline).await?;
        if bound.added_batch_axis {
            for tensor in response.tensors.iter_mut().filter(|tensor| tensor.rows() == Some(1)) {
                *tensor = tensor.reshaped(tensor.row_shape().to_vec())?;
            }
        }
        Ok(response)
    }
}

impl Servable for TensorModel {
    fn describe(&self) -> Description {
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
        Description {
            platform: "pytorch_torchscript",
            device: self.shared.context().device.to_string(),
            inputs: sample.map_or_else(
                || {
                    self.signature
                        .specs()
                        .into_iter()
                        .enumerate()
                        .map(with_learned_datatype)
                        .collect()
                },
                |sample| sample.inputs.iter().map(spec).collect(),
            ),
            inputs_known: sample.is_some() || !self.signature.known.is_empty(),
            warmed_with: self.warmed_with.clone(),
            outputs: learned.outputs.clone(),
            unbatched_because: self.shared.unbatched_because.get().cloned(),
        }
    }

    fn datatype_of(&self, name: &str, position: usize) -> Option<Datatype> {
        let slot = self.signature.slot_for(name, position).ok()?;
        let known = self.signature.known_input(&slot).map(|input| input.spec.datatype);
        known.or_else(|| self.shared.learned.read().datatypes.get(&slot).copied())
    }

    fn infer(&self, request: Request, deadline: Instant) -> BoxFuture<'_, Result<Response>> {
        Box::pin(self.submit(request, deadline, false))
    }
}

impl Drop for TensorModel {
    fn drop(&mut self) {
        self.shared.inbox.close();
    }
}

fn explain(fault: &Fault) -> Failure {
    let cause = fault.to_string();
    // The rest is libtorch's advice to its own developers.
    let failure = Failure::new(cause.split(". This is an internal").next().unwrap_or(&cause));
    failure.of_kind(fault.kind()).line(match fault {
        Fault::OutOfMemory => "use a device with more memory",
        _ if cause.contains("constants.pkl") => {
            "it holds a state dict or a pickle, not TorchScript; save the model with torch.jit.trace or torch.jit.script"
        }
        _ if cause.contains("open file failed") => "check that it is there, and that this user can read it",
        _ if cause.contains("PytorchStreamReader") || cause.contains("PyTorchStreamReader") => {
            "it is damaged, cut short, a Git LFS pointer or not TorchScript; a model comes from torch.jit.save, and an archive ends in .tar.gz, .tar or .zip"
        }
        _ => "it must be TorchScript with a forward method, using only the operators of PyTorch 2.15 itself",
    })
}
