//! What the dispatcher needs of a protocol: a translation to each service, and back.

use berth_codec::{
    Heading,
    generation::Prompts,
    records::Records,
    tasks::{Answers, Inputs},
    workflow::Datum,
};
use berth_core::{
    error::Result,
    format::Format,
    generation::Completion,
    infer::{self, Form},
    raw,
    task::Task,
};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::{generate::TokenStream, target::Target};
use crate::registry::Service;

/// Turns what a service gives into a dialect's reply.
pub type Encoder<T, R> = Box<dyn FnOnce(&Heading, T) -> Result<R> + Send>;

/// A decoded request, with the way to encode its answer as an `R`.
pub enum Exchange<R> {
    Infer(infer::Request, Encoder<infer::Response, R>),
    Generate(Prompts, Encoder<Vec<Completion>, R>),
    /// The encoder is called once the first token is there.
    Stream(Prompts, Encoder<TokenStream, R>),
    Task(Inputs, Encoder<Answers, R>),
    /// The handler's stream is joined, and a bad status is an error.
    Raw(raw::Message, Encoder<raw::Reply, R>),
    /// The handler's reply is passed on as it is.
    RawStream(raw::Message, Encoder<raw::Reply, R>),
    Workflow(Datum, Form, Encoder<Datum, R>),
    /// A run for each input, with these parameters.
    WorkflowEach(Vec<Datum>, Map<String, Value>, Encoder<Vec<Datum>, R>),
    /// The answer has a line in this format for each record.
    Records(Records, Format, Encoder<Vec<u8>, R>),
}

/// One request, still in its protocol's terms. The dispatcher calls the method for the service
/// that the model has, off the I/O threads if the request is large.
pub trait Dialect: Sized + Send + 'static {
    type Reply: Send + 'static;

    /// The memory that decoding it for this service takes, if that has yet to be charged.
    fn cost(&self, _: Service) -> usize {
        0
    }

    /// A body that may name an adapter, for a model that may have hooks.
    fn json(&self) -> Option<Bytes> {
        None
    }

    /// Asked only for a model that takes both images and tensors.
    fn holds_images(&self) -> bool;

    fn tensors(self, target: &Target) -> Result<Exchange<Self::Reply>>;

    fn prompts(self, target: &Target) -> Result<Exchange<Self::Reply>>;

    fn task(self, target: &Target, task: Task) -> Result<Exchange<Self::Reply>>;

    fn raw(self, target: &Target) -> Result<Exchange<Self::Reply>>;

    fn workflow(self, target: &Target) -> Result<Exchange<Self::Reply>>;
}
