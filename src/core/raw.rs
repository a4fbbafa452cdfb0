//! What crosses the seam when users' own code answers, as plain data.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Map, Value};
use tokio::sync::mpsc;

use crate::{error::Result, session::Session, tensor::Named};

/// A request as it came, since only the handler knows how to read it.
#[derive(Clone, Default)]
pub struct Message {
    pub id: String,
    /// Their names are in lower case.
    pub headers: Vec<(String, String)>,
    pub query: Vec<(String, String)>,
    pub body: Bytes,
    pub route: Route,
    pub session: Option<Arc<Session>>,
}

#[derive(Clone, Default)]
pub enum Route {
    #[default]
    Plain,
    /// The body is one line of a batch job.
    Record,
    /// One that only hooks are given, other than `/invocations`.
    Path(&'static str),
    /// The body is KServe v1's.
    V1,
    /// There is no body, but tensors and parameters.
    V2(Vec<Named>, Map<String, Value>),
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Bytes,
    /// What follows the body, if it is a stream. Dropping it cancels the stream.
    pub rest: Option<mpsc::UnboundedReceiver<Result<Bytes>>>,
    /// For a v2 request.
    pub tensors: Vec<Named>,
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn set_header(&mut self, name: &str, value: &str) {
        self.headers.retain(|(known, _)| known != name);
        self.headers.push((name.to_owned(), value.to_owned()));
    }
}

impl Reply {
    /// About how many bytes encoding it goes through.
    pub fn size(&self) -> usize {
        let values =
            self.tensors.iter().map(|output| output.content.shape().iter().product::<usize>());
        self.body.len() + 8 * values.sum::<usize>()
    }
}
