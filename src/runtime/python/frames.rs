//! The headers of the frames that carry requests and replies. `handlers/berth/_worker.py` is the
//! other side.

use std::collections::BTreeMap;

use berth_core::{
    error::{Error, Kind, Result},
    raw::{Message, Route},
    tensor::{Content, Named},
};
use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::metrics::Reading;

#[derive(Serialize)]
pub struct Batch<'a> {
    pub batch: u64,
    pub requests: Vec<Entry<'a>>,
}

#[derive(Serialize, Default)]
pub struct Entry<'a> {
    id: &'a str,
    size: usize,
    #[serde(serialize_with = "as_object")]
    headers: &'a [(String, String)],
    #[serde(serialize_with = "as_object", skip_serializing_if = "<[_]>::is_empty")]
    query: &'a [(String, String)],
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tensors: Option<Vec<Spec>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<&'a Map<String, Value>>,
}

#[derive(Serialize, Deserialize)]
pub struct Spec {
    name: String,
    datatype: String,
    shape: Vec<usize>,
    size: usize,
}

#[derive(Deserialize)]
pub struct Replies {
    pub replies: Vec<Outcome>,
    #[serde(default)]
    pub metrics: Vec<Reading>,
}

/// A reply, a piece of one, or an error.
#[derive(Deserialize)]
pub struct Outcome {
    pub index: usize,
    pub status: u16,
    error: Option<String>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    #[serde(default)]
    size: usize,
    #[serde(default)]
    pub goes_on: bool,
    #[serde(default)]
    tensors: Vec<Spec>,
    #[serde(default)]
    pub layout: Value,
}

fn as_object<S: Serializer>(pairs: &&[(String, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

/// A frame's two lengths, and its header.
pub fn start(header: &impl Serialize, parts: &[Bytes]) -> Vec<u8> {
    let header = serde_json::to_vec(header).unwrap_or_default();
    let size: usize = parts.iter().map(Bytes::len).sum();
    [&(header.len() as u32).to_le_bytes()[..], &(size as u64).to_le_bytes(), &header].concat()
}

impl Spec {
    /// Its tensor, from the front of `parts`.
    pub fn take(&self, parts: &mut Bytes) -> Result<Named> {
        let data = parts.split_to(self.size.min(parts.len()));
        let content = Content::from_raw(&self.datatype, self.shape.clone(), data)?;
        Ok(Named { name: self.name.clone(), content })
    }
}

pub fn specs(tensors: &[Named], parts: &mut Vec<Bytes>) -> Vec<Spec> {
    let spec = |Named { name, content }: &Named| Spec {
        name: name.clone(),
        datatype: content.datatype_name().to_owned(),
        shape: content.shape().to_vec(),
        size: parts.push_mut(content.to_raw()).len(),
    };
    tensors.iter().map(spec).collect()
}

impl<'a> Entry<'a> {
    pub fn of_step(parameters: Option<&'a Map<String, Value>>) -> Self {
        Self { route: Some("step"), parameters, ..Self::default() }
    }

    /// Its bytes are added to `parts`.
    pub fn of(message: &'a Message, parts: &mut Vec<Bytes>) -> Self {
        let Message { id, headers, query, body, route, session } = message;
        let session = session.as_ref().map(|session| session.id.as_str());
        parts.push(body.clone());
        let plain = Self { id, size: body.len(), headers, query, session, ..Self::default() };
        match route {
            Route::Plain => plain,
            Route::Record => Self { route: Some("record"), ..plain },
            Route::Path(path) => Self { route: Some(path), ..plain },
            Route::V1 => Self { route: Some("v1"), ..plain },
            Route::V2(tensors, parameters) => Self {
                route: Some("v2"),
                tensors: Some(specs(tensors, parts)),
                parameters: Some(parameters),
                ..plain
            },
        }
    }

    /// One forward call of an exported program.
    pub fn of_call(tensors: &[Named], parts: &mut Vec<Bytes>) -> Self {
        Self { route: Some("forward"), tensors: Some(specs(tensors, parts)), ..Self::default() }
    }
}

impl Outcome {
    pub fn size(&self) -> usize {
        self.size + self.tensors.iter().map(|spec| spec.size).sum::<usize>()
    }

    /// Its body and its tensors, from the front of its frame's `parts`.
    pub fn take(&mut self, parts: &mut Result<Bytes>) -> Result<(Bytes, Vec<Named>)> {
        let parts = match parts {
            Ok(parts) => parts,
            Err(_) if self.size() == 0 => &mut Bytes::new(),
            Err(refusal) => return Err(refusal.clone()),
        };
        let body = parts.split_to(self.size.min(parts.len()));
        let tensors = Vec::from_iter(self.tensors.iter().map(|spec| spec.take(parts)));
        match (self.error.take(), self.status) {
            (Some(message), status @ 400..600) => Err(Error::new(Kind::Handler(status), message)),
            (Some(message), _) => Err(Error::new(Kind::Handler(500), message)),
            (None, 200..600) => Ok((body, tensors.into_iter().collect::<Result<_>>()?)),
            (None, status) => Err(Error::new(
                Kind::Handler(500),
                format!("the handler chose the status {status}"),
            )),
        }
    }
}
