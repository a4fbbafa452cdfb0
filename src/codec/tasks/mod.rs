//! Requests for a task on text or images, in each dialect's schema, and their replies.

pub mod images;
pub mod kserve;
pub mod openai;
pub mod options;
pub mod pipeline;

use super::{Fields, Group, Heading, Whole, adapters, write::Writer};
use crate::{
    error::{Error, Result},
    servable::Response,
    task::{Answer, Content, Item, Task},
};

const MAX_ITEMS: usize = 100_000;

/// One body, decoded. Its parameters are read later, since each adapter can have its own task.
pub struct Exchange {
    /// The name in the body's `model`.
    pub model: Option<String>,
    /// Their answers, in order, make the reply.
    pub groups: Vec<Group<Item>>,
    pub is_list: bool,
    pub parameters: Fields,
    pub purpose: Purpose,
    pub reply: Box<dyn Reply>,
}

/// What a request wants of the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its own task.
    Own,
    /// The same, but each token's state in place of a pooled vector.
    Unpooled,
    Embedding,
    Ranking,
}

/// Each item's answer, with the task that gave it.
pub type Answers = Vec<(Task, Answer)>;

pub trait Reply: Send {
    /// Also returns how many numbers were sent as `null`.
    fn whole(&self, heading: &Heading, answers: Answers) -> Result<(Whole, u64)>;
}

impl Exchange {
    fn new(
        items: Vec<Item>,
        is_list: bool,
        mut fields: Fields,
        purpose: Purpose,
        reply: impl Reply + 'static,
    ) -> Result<Self> {
        // A search with no hits has nothing to rank.
        let least = usize::from(purpose != Purpose::Ranking);
        if !(least..=MAX_ITEMS).contains(&items.len()) {
            return Err(Error::bad_input(format!(
                "the request has {} inputs, and needs 1 to {MAX_ITEMS}",
                items.len()
            )));
        }
        let (model, groups) = (fields.take("model")?, adapters::group(items, &mut fields)?);
        Ok(Self { model, groups, is_list, parameters: fields, purpose, reply: Box::new(reply) })
    }
}

impl Purpose {
    /// The task that serves it, on a model whose own is `own`.
    pub fn task(self, own: Task) -> Result<Task> {
        match (self, own) {
            (Self::Unpooled, Task::SentenceEmbedding) => Ok(Task::FeatureExtraction),
            (Self::Own | Self::Unpooled, _) => Ok(own),
            (
                Self::Embedding,
                Task::SentenceEmbedding | Task::FeatureExtraction | Task::FillMask,
            ) => Ok(Task::SentenceEmbedding),
            (Self::Ranking, Task::Ranking | Task::TextClassification) => Ok(Task::Ranking),
            (Self::Embedding, _) => {
                Err(Error::bad_input(format!("this model does {own}, and gives no embeddings")))
            }
            (Self::Ranking, _) => Err(Error::bad_input(format!(
                "this model does {own}; ranking needs a cross-encoder"
            ))),
        }
    }
}

fn write_answer(writer: &mut Writer, answer: &Answer) {
    match &answer.content {
        Content::Json(value) => writer.json(value),
        Content::Numbers(response) => writer.row(response, 0),
    }
}

fn finish(writer: Writer) -> (Whole, u64) {
    let encoded = writer.finish();
    (Whole { body: encoded.body, json_length: None }, encoded.non_finite)
}

/// One tensor for all the answers, if they are numbers of one shape.
fn joined(answers: &Answers) -> Option<Response> {
    let numbers = answers.iter().map(|(_, answer)| match &answer.content {
        Content::Numbers(response) => Some(response.clone()),
        Content::Json(_) => None,
    });
    Response::join(&numbers.collect::<Option<Vec<_>>>()?)
}
