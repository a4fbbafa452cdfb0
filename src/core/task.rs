//! What crosses the seam when a model does a task on text, images or speech, as plain data.

use std::{fmt, sync::Arc};

use serde_json::Value;

use crate::{
    error::{Place, Result},
    infer::Response,
    media::Media,
    speech::Transcription,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    TextGeneration,
    TextClassification,
    TokenClassification,
    QuestionAnswering,
    FillMask,
    ZeroShot,
    FeatureExtraction,
    SentenceEmbedding,
    Ranking,
    ImageClassification,
    ImageFeatures,
    ZeroShotImage,
    SpeechRecognition,
    TextToText,
    Summarization,
    Translation,
}

/// Each task's own name, then those that other servers give it.
pub const TASKS: [(Task, &[&str]); 16] = [
    (Task::TextGeneration, &["text-generation", "text-generation-inference"]),
    (
        Task::TextClassification,
        &["text-classification", "sentiment-analysis", "sequence-classification"],
    ),
    (Task::TokenClassification, &["token-classification", "ner"]),
    (Task::QuestionAnswering, &["question-answering"]),
    (Task::FillMask, &["fill-mask"]),
    (Task::ZeroShot, &["zero-shot-classification"]),
    (Task::FeatureExtraction, &["feature-extraction"]),
    (Task::SentenceEmbedding, &["sentence-embeddings", "text-embedding"]),
    (Task::Ranking, &["text-ranking", "sentence-ranking"]),
    (Task::ImageClassification, &["image-classification"]),
    (Task::ImageFeatures, &["image-feature-extraction"]),
    (Task::ZeroShotImage, &["zero-shot-image-classification"]),
    (Task::SpeechRecognition, &["automatic-speech-recognition", "transcription"]),
    (Task::TextToText, &["text2text-generation"]),
    (Task::Summarization, &["summarization"]),
    (Task::Translation, &["translation"]),
];

impl Task {
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase().replace('_', "-");
        // As in translation_en_to_de.
        let name = if name.starts_with("translation-") { "translation" } else { &name };
        TASKS.iter().find(|(_, names)| names.contains(&name)).map(|(task, _)| *task)
    }

    pub fn takes_images(self) -> bool {
        matches!(self, Self::ImageClassification | Self::ImageFeatures | Self::ZeroShotImage)
    }

    /// Images or recordings.
    pub fn takes_files(self) -> bool {
        self.takes_images() || self == Self::SpeechRecognition
    }

    /// An encoder reads the text, and a decoder writes another.
    pub fn rewrites(self) -> bool {
        matches!(self, Self::TextToText | Self::Summarization | Self::Translation)
    }

    pub fn needs_generator(self) -> bool {
        self.rewrites() || matches!(self, Self::TextGeneration | Self::SpeechRecognition)
    }

    pub fn needs_pairs(self) -> bool {
        matches!(self, Self::QuestionAnswering | Self::Ranking)
    }
}

impl fmt::Display for Task {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = TASKS.iter().find(|(task, _)| task == self);
        formatter.write_str(known.map_or("", |(_, names)| names[0]))
    }
}

pub struct Request {
    pub items: Vec<Item>,
    /// The first item's place in the caller's list, if there is a list.
    pub first_index: Option<usize>,
    pub options: Arc<Options>,
}

impl Request {
    /// Applies `work` to each item, and says which one an error is about.
    pub fn each<T>(
        items: Vec<Item>,
        first_index: Option<usize>,
        mut work: impl FnMut(Item) -> Result<T>,
    ) -> Result<Vec<T>> {
        let one = |(index, item)| {
            work(item).map_err(|error| match first_index {
                Some(first) => error.at(Place::Item("input", first + index)),
                None => error,
            })
        };
        items.into_iter().enumerate().map(one).collect()
    }
}

#[derive(Debug, Clone)]
pub enum Item {
    Text(String),
    /// Two texts to compare, a question and its context, or a query and a document.
    Pair(Arc<str>, Arc<str>),
    /// The model's own ids, with any special tokens.
    Tokens(Vec<u32>),
    /// An image or a recording.
    Media(Media),
}

impl Item {
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Pair(first, second) => first.len() + second.len(),
            Self::Tokens(ids) => 4 * ids.len(),
            Self::Media(media) => media.size(),
        }
    }
}

/// What a model has computed. Making answers of it may take long, so the caller chooses the thread.
pub struct Outputs {
    /// About how many bytes that goes through.
    pub size: usize,
    pub finish: Box<dyn FnOnce() -> Result<Vec<Answer>> + Send>,
}

/// One item's answer.
pub struct Answer {
    pub content: Content,
    pub tokens: usize,
}

impl Answer {
    /// About the memory that it takes, with its place in a reply.
    pub fn cost(&self) -> usize {
        768 + match &self.content {
            Content::Json(value) => 8 * value.to_string().len(),
            Content::Numbers(numbers) => numbers.size_in_bytes(),
        }
    }
}

pub enum Content {
    Json(Value),
    /// Each of its tensors has one row.
    Numbers(Response),
}

#[derive(Debug, Clone)]
pub struct Options {
    pub work: Work,
    pub cut: Cut,
}

/// What to do with text that is too long. `None` leaves it to the model.
#[derive(Debug, Clone, Default)]
pub struct Cut {
    pub truncation: Option<Truncation>,
    pub max_length: Option<usize>,
    pub from_start: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Truncation {
    Never,
    /// The task's own choice of text.
    Usual,
    Longest,
    First,
    Second,
}

/// A task, with its parameters.
#[derive(Debug, Clone)]
pub enum Work {
    Classify {
        top: Top,
        scoring: Option<Scoring>,
    },
    Tag(Tagging),
    Answer(Answering),
    Fill {
        top_k: usize,
        targets: Vec<String>,
    },
    ZeroShot {
        labels: Vec<String>,
        template: String,
        is_multi_label: bool,
    },
    /// The model's own output.
    Features,
    /// Its one vector for an image, which transformers calls the pooler's output.
    PooledFeatures,
    Transcribe(Transcription),
    Embed(Embedding),
    /// The logits of every token's labels.
    TokenLogits,
    Rank {
        /// `None` leaves it to the checkpoint whether a sigmoid follows.
        is_raw: Option<bool>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Top {
    /// The best label, by itself.
    One,
    /// A list of up to this many, best first.
    Best(usize),
    /// Every label, in the model's order.
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    Raw,
}

#[derive(Debug, Clone)]
pub struct Tagging {
    pub aggregation: Aggregation,
    pub ignored: Vec<String>,
    /// Long text is read in windows that share this many tokens.
    pub stride: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Aggregation {
    None,
    Simple,
    First,
    Average,
    Max,
}

#[derive(Debug, Clone)]
pub struct Answering {
    pub top_k: usize,
    pub max_answer: usize,
    pub window: Option<usize>,
    pub stride: Option<usize>,
    pub may_be_impossible: bool,
    pub aligns_to_words: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Embedding {
    pub prompt: Option<String>,
    pub prompt_name: Option<String>,
    pub dimensions: Option<usize>,
    pub normalises: bool,
    /// Whether to list only the values that are not zero. `None` leaves it to the model.
    pub is_sparse: Option<bool>,
}
