//! What a task makes of one item, and the forms that its answer can take.

use berth_core::{
    error::{Error, Result},
    infer::Response,
    task::Content,
    tensor::HostTensor,
};
use berth_engine::{Matrix, Sequence};
use serde_json::Value;

/// The sequences of one item, and how their outputs become its answer.
pub struct Prepared {
    pub sequences: Vec<Sequence>,
    pub finish: Box<dyn FnOnce(Vec<Matrix>) -> Result<Content> + Send>,
}

impl Prepared {
    pub fn of_one(
        sequence: Sequence,
        finish: impl FnOnce(&Matrix) -> Result<Content> + Send + 'static,
    ) -> Self {
        let finish = |outputs: Vec<Matrix>| finish(outputs.first().ok_or_else(Error::dropped)?);
        Self { sequences: vec![sequence], finish: Box::new(finish) }
    }
}

pub fn numbers(shape: Vec<usize>, values: &[f32]) -> Result<Content> {
    Ok(Content::Numbers(Response::of(HostTensor::from_floats(shape, values)?)))
}

/// The pipelines give a sole entry without its list.
pub fn one_or_list(mut entries: Vec<Value>) -> Content {
    Content::Json(if entries.len() == 1 { entries.remove(0) } else { entries.into() })
}
