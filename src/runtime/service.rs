//! What a model can be asked to do. It has the services that it has, and nothing asks for its kind.

use std::{sync::Arc, time::Instant};

use berth_checkpoint::Tokenization;
use berth_core::{
    error::Result,
    generation::{self, Generation},
    infer,
    memory::Permit,
    raw,
    task::{self, Outputs, Task},
    tensor::{Datatype, TensorSpec},
};
use bytes::Bytes;
use futures_util::{future::BoxFuture, stream::BoxStream};
use serde_json::{Map, Value};

use crate::{Rehearsal, metrics::ModelMetrics, trace::Stages};

#[derive(Default)]
pub struct Services {
    pub info: Info,
    pub infer: Option<Arc<dyn InferService>>,
    pub generate: Option<Arc<dyn GenerateService>>,
    pub task: Option<Arc<dyn TaskService>>,
    pub raw: Option<Arc<dyn RawService>>,
    /// Orders the model's lanes to panic in the next step that has requests.
    pub rehearse_panic: Option<Box<dyn Fn(Rehearsal) + Send + Sync>>,
}

#[derive(Default)]
pub struct Info {
    /// As v2's model metadata names it.
    pub platform: &'static str,
    /// For `berth check`, each with its name.
    pub facts: Vec<(&'static str, String)>,
    /// Why every request runs alone, if that is known once it has loaded.
    pub unbatched_because: Option<String>,
    /// For a model of tensors, the most in one call.
    pub batch_rows: Option<usize>,
    /// For a model of text.
    pub text: Option<TextInfo>,
    /// For a generator, its task.
    pub generates: Option<Task>,
    /// For an encoder, whether it has a tower for images.
    pub embeds_images: bool,
    /// Its files' defaults for a request's parameters.
    pub parameters: Map<String, Value>,
    /// Where the model's file names them.
    pub outputs: Vec<TensorSpec>,
}

pub struct TextInfo {
    pub tokenization: Tokenization,
    /// In tokens.
    pub max_length: usize,
}

/// What goes with a request, whatever it asks for. Dropping a service's answer cancels the work.
#[derive(Clone)]
pub struct Call {
    pub deadline: Instant,
    pub adapter: Option<Arc<Adapter>>,
    pub memory: Permit,
    pub stages: Option<Stages>,
}

impl Call {
    /// Records that the model takes it up now.
    pub(crate) fn leave_queue(&self, arrived: Instant, metrics: &ModelMetrics) {
        metrics.queue.record_since(arrived);
        self.stages.iter().for_each(|stages| stages.begin(arrived));
    }
}

/// An adapter that is ready on its model's lane. It stays there for as long as this lives.
pub struct Adapter {
    /// Never used twice, even for the same files, so that nothing cached can outlast a reload.
    pub id: u64,
    pub vocabulary: usize,
    pub tokenization: Tokenization,
    /// In place of its model's.
    pub hooks: Option<Arc<dyn HookService>>,
    /// Dropping it frees the adapter's tensors and its memory permit.
    pub _holds: Box<dyn Send + Sync>,
}

/// Tensors to tensors.
pub trait InferService: Send + Sync {
    fn info(&self) -> TensorInfo;

    /// The datatype for untyped numbers sent under this name, at this position, if it is known.
    fn datatype_of(&self, name: &str, position: usize) -> Option<Datatype>;

    fn infer(&self, request: infer::Request, call: Call) -> BoxFuture<'_, Result<infer::Response>>;
}

/// What is known so far of a model's tensors.
#[derive(Debug, Clone, Default)]
pub struct TensorInfo {
    pub inputs: Vec<TensorSpec>,
    /// False when only the names of the inputs are known.
    pub inputs_known: bool,
    /// Empty until the model has answered once.
    pub outputs: Vec<TensorSpec>,
    /// A request that the model has answered, with each input's full name and real datatype.
    pub warmed_with: Option<infer::Request>,
}

/// Prompts to tokens.
pub trait GenerateService: Send + Sync {
    /// Tokenises on the caller's thread, and then queues the work.
    fn generate(&self, request: generation::Request, call: Call) -> Result<Generation>;
}

/// Texts, images or recordings to labels, spans, vectors or transcripts.
pub trait TaskService: Send + Sync {
    /// What it does under this adapter, or with none.
    fn task(&self, adapter: Option<&Adapter>) -> Task;

    /// Tokenises or decodes on the caller's thread, and then queues the work.
    fn begin(
        &self,
        request: task::Request,
        call: Call,
    ) -> Result<BoxFuture<'static, Result<Outputs>>>;

    /// The answer for each row of tensors that the model has given, if callers expect no tensors.
    fn describe(&self, _: &infer::Response) -> Option<Vec<Value>> {
        None
    }

    /// The one or two texts, and the parameters, of a request that it answers, if it takes text.
    fn example(&self, _: Option<&Adapter>) -> Option<(Vec<String>, Value)> {
        None
    }
}

/// A body as it came, to users' own code.
pub trait RawService: Send + Sync {
    /// Fails while it has no worker, and cannot start one.
    fn ready(&self) -> Result<()>;

    fn call(&self, message: raw::Message, call: Call) -> BoxFuture<'_, Result<raw::Reply>>;
}

/// From a JSON request, and whether it wants LMI's format, to the JSON pieces of its answer.
pub type Generate = Box<dyn Fn(Bytes, bool) -> BoxStream<'static, Result<Bytes>> + Send>;

/// A body as it came, to users' code around a generator.
pub trait HookService: Send + Sync {
    /// Fails while it has no worker, and cannot start one.
    fn ready(&self) -> Result<()>;

    fn has_ping(&self) -> bool;

    fn call(
        &self,
        message: raw::Message,
        call: Call,
        generate: Generate,
    ) -> BoxFuture<'_, Result<raw::Reply>>;
}
