//! What the dialects' requests for a task on text, images or speech have in common.

pub mod form;
pub mod images;
pub mod labels;
pub mod options;
pub(crate) mod speech;

use berth_core::{
    bad_input, bail,
    error::Result,
    infer::Response,
    memory::Permit,
    task::{Answer, Content, Item, Task},
};

use crate::{Fields, Group, Heading, adapters, workflow::Datum};

const MAX_ITEMS: usize = 100_000;

/// A body's inputs, and the way to answer it.
pub type Decoded = (Inputs, Reply);
pub type Reply = Box<dyn FnOnce(&Heading, Answers) -> Result<Datum> + Send>;

/// The parameters are read later, since each adapter can have its own task.
pub struct Inputs {
    /// The name in the body's `model`.
    pub model: Option<String>,
    /// Their answers, in order, make the reply.
    pub groups: Vec<Group<Item>>,
    pub is_list: bool,
    pub parameters: Fields,
    pub purpose: Purpose,
}

/// What a request wants of the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its own task.
    Default,
    /// Its own task, with each token's state in place of a pooled vector.
    Unpooled,
    Embedding,
    /// Only the values that are not zero, with their places.
    SparseEmbedding,
    /// Whichever of those two suits the model.
    AnyEmbedding,
    Ranking,
    Classification,
    Transcription,
}

/// Each item's answer, with the task that gave it.
pub type Answers = Vec<(Task, Answer)>;

impl Inputs {
    pub(crate) fn new(
        items: Vec<Item>,
        is_list: bool,
        mut fields: Fields,
        purpose: Purpose,
    ) -> Result<Self> {
        // A search with no hits has nothing to rank.
        let least = usize::from(purpose != Purpose::Ranking);
        if !(least..=MAX_ITEMS).contains(&items.len()) {
            bail!("the request has {} inputs, and needs 1 to {MAX_ITEMS}", items.len());
        }
        let model = fields.take("model")?;
        let groups = adapters::group(items, &mut fields)?;
        Ok(Self { model, groups, is_list, parameters: fields, purpose })
    }
}

impl Purpose {
    /// The task that serves it, on a model that does `task`.
    pub fn task(self, task: Task) -> Result<Task> {
        match (self, task) {
            (Self::Unpooled, Task::SentenceEmbedding) => Ok(Task::FeatureExtraction),
            (Self::Default | Self::Unpooled, _) => Ok(task),
            (
                Self::Embedding | Self::SparseEmbedding | Self::AnyEmbedding,
                Task::SentenceEmbedding | Task::FeatureExtraction | Task::FillMask,
            ) => Ok(Task::SentenceEmbedding),
            (Self::Embedding | Self::AnyEmbedding, _) if task.takes_images() => {
                Ok(Task::SentenceEmbedding)
            }
            (Self::Transcription, Task::SpeechRecognition) => Ok(task),
            (Self::Transcription, _) => {
                Err(bad_input!("this model does {task}, and takes no recordings"))
            }
            (Self::Ranking, Task::Ranking | Task::TextClassification) => Ok(Task::Ranking),
            (Self::Classification, Task::TextClassification | Task::Ranking | Task::ZeroShot) => {
                Ok(Task::TextClassification)
            }
            (Self::Classification, _) => {
                Err(bad_input!("this model does {task}, and does not classify texts"))
            }
            (Self::Embedding | Self::SparseEmbedding | Self::AnyEmbedding, _) => {
                Err(bad_input!("this model does {task}, and gives no embeddings"))
            }
            (Self::Ranking, _) => {
                Err(bad_input!("this model does {task}; ranking needs a cross-encoder"))
            }
        }
    }
}

/// One tensor for all the answers, if they are numbers of one shape.
pub(crate) fn joined(answers: &Answers, memory: &Permit) -> Result<Option<Response>> {
    let numbers = answers.iter().map(|(_, answer)| match &answer.content {
        Content::Numbers(response) => Some(response.clone()),
        Content::Json(_) => None,
    });
    let Some(numbers) = numbers.collect::<Option<Vec<_>>>() else { return Ok(None) };
    memory.charge(numbers.iter().map(Response::size_in_bytes).sum())?;
    Ok(Response::join(&numbers))
}

/// The keys of an input that is two texts.
pub const PAIRS: [[&str; 2]; 2] = [["text", "text_pair"], ["question", "context"]];

/// `None` unless there are one or two.
pub fn item_of(mut texts: Vec<String>) -> Option<Item> {
    match (texts.pop(), texts.pop(), texts.pop()) {
        (Some(text), None, _) => Some(Item::Text(text)),
        (Some(second), Some(first), None) => Some(Item::Pair(first.into(), second.into())),
        _ => None,
    }
}

pub(crate) fn datum_of(answer: Answer) -> Datum {
    match answer.content {
        Content::Json(value) => Datum::json(value),
        Content::Numbers(response) => Datum::of_row(&response),
    }
}

pub fn each_answer(answers: Answers) -> Vec<Datum> {
    answers.into_iter().map(|(_, answer)| datum_of(answer)).collect()
}
