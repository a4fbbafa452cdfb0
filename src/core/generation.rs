//! What crosses the seam when a model generates text, as plain data.

use std::{borrow::Cow, sync::Arc, time::Duration, vec};

use serde_json::{Map, Value};
use tokio::sync::mpsc;

use crate::{
    error::{Error, Result},
    guidance::{Call, Guidance, Part},
    media::Media,
    memory::Permit,
    tensor::HostTensor,
};

pub struct Request {
    pub prompts: Vec<Prompt>,
    pub options: Arc<Options>,
}

#[derive(Clone)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Chat),
    /// One window of a recording, and the tokens that its transcript starts with.
    Speech {
        spectrum: HostTensor,
        tokens: Vec<u32>,
    },
}

#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Value>,
    /// One for each part of a message that is `{"type": "image"}`.
    pub images: Vec<Media>,
    /// For the template, beside the messages.
    pub variables: Arc<Map<String, Value>>,
    pub tools: Option<Arc<Value>>,
    /// The answer goes on with the last message.
    pub continues: bool,
    /// Each is a request's field, with the variables of which the template must read one.
    pub needs: Vec<(&'static str, &'static [&'static str])>,
}

/// The choices that a checkpoint's `generation_config.json` can make too.
#[derive(Debug, Clone, Default)]
pub struct SamplingParams {
    pub sample: Option<bool>,
    pub temperature: Option<f32>,
    /// Zero is no limit.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_tokens: Option<usize>,
    pub beams: Option<usize>,
    /// A finished beam's score is divided by its length to this power.
    pub length_penalty: Option<f32>,
    pub early_stopping: Option<EarlyStopping>,
}

/// When a beam search ends, once it has as many finished answers as beams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EarlyStopping {
    AtOnce,
    /// When no beam would beat them by ending now.
    Unlikely,
    /// When no beam could beat them.
    Impossible,
}

/// What a request sets in place of its checkpoint's rules.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RuleChanges {
    pub ngram_size: Option<usize>,
    pub min_total: Option<usize>,
    pub bad_words: Option<Vec<Vec<u32>>>,
    pub forced_second: Option<u32>,
}

pub const MAX_BEAMS: usize = 32;

impl EarlyStopping {
    /// As transformers writes it.
    pub fn read(value: Value) -> Result<Self> {
        match value {
            Value::Bool(true) => Ok(Self::AtOnce),
            Value::Bool(false) => Ok(Self::Unlikely),
            never if never == "never" => Ok(Self::Impossible),
            _ => Err(Error::bad_input("early_stopping is true, false or \"never\"")),
        }
    }
}

impl SamplingParams {
    pub fn or(&self, weaker: &Self) -> Self {
        Self {
            sample: self.sample.or(weaker.sample),
            temperature: self.temperature.or(weaker.temperature),
            top_k: self.top_k.or(weaker.top_k),
            top_p: self.top_p.or(weaker.top_p),
            min_p: self.min_p.or(weaker.min_p),
            repetition_penalty: self.repetition_penalty.or(weaker.repetition_penalty),
            max_tokens: self.max_tokens.or(weaker.max_tokens),
            beams: self.beams.or(weaker.beams),
            length_penalty: self.length_penalty.or(weaker.length_penalty),
            early_stopping: self.early_stopping.or(weaker.early_stopping),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Strongest first: what the caller asked, the checkpoint's if the dialect uses them, and
    /// the dialect's own.
    pub asked: SamplingParams,
    pub uses_checkpoint_defaults: bool,
    pub dialect_defaults: SamplingParams,
    /// The prompt and the answer together, where no `max_tokens` is asked for.
    pub max_total: Option<usize>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    /// Answers for each prompt.
    pub n: usize,
    pub min_tokens: Option<usize>,
    pub max_time: Option<Duration>,
    pub ignores_end_token: bool,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    /// As transformers finds them: in the special tokens too, and from within the prompt.
    pub stop_strings: Vec<String>,
    pub keeps_stop: bool,
    pub keeps_special_tokens: bool,
    /// Unless it is asked for, a text gets them, and a chat does not.
    pub adds_special_tokens: Option<bool>,
    pub truncate: Option<Truncate>,
    /// Truncation keeps the start of the prompt, and not its end.
    pub keeps_start: bool,
    /// An encoder-decoder model's text is cut where its tokenizer would cut it.
    pub truncates_source: bool,
    /// It goes before that text.
    pub prefix: String,
    pub rules: RuleChanges,
    /// Unless it is empty, the answer has only these tokens.
    pub allowed: Vec<u32>,
    pub timestamps: Option<Timestamps>,
    /// Describe each token, with this many of the likeliest tokens at its position.
    pub logprobs: Option<usize>,
    pub scores_prompt: bool,
    /// The answer is empty, and only the prompt is described.
    pub only_echoes: bool,
    /// Prompts share cached keys only under the same one.
    pub salt: [u8; 32],
    /// Its answer must be the one that transformers' `generate` gives, or an error.
    pub is_as_transformers: bool,
    /// The keys that it has set to a value with no effect, which beats the checkpoint's.
    pub switched_off: Vec<String>,
    /// A key that it has set, which is not implemented and changes only sampled answers.
    pub unmet_if_sampled: Option<String>,
    pub guidance: Guidance,
}

#[derive(Debug, Clone, Copy)]
pub enum Truncate {
    To(usize),
    /// To what leaves room for the answer.
    ToFit,
}

/// Dropping it cancels whatever is left.
pub struct Generation {
    /// One for each prompt and each of its `n` answers, in order.
    pub completions: Vec<Completion>,
    /// Never waits for its reader. It is bounded by the tokens that were asked for.
    steps: mpsc::UnboundedReceiver<Result<Vec<Event>>>,
    unread: vec::IntoIter<Event>,
    memory: Permit,
}

impl Generation {
    pub fn new(
        completions: Vec<Completion>,
        steps: mpsc::UnboundedReceiver<Result<Vec<Event>>>,
        memory: Permit,
    ) -> Self {
        Self { completions, steps, unread: vec::IntoIter::default(), memory }
    }

    /// Whether [`Self::next`] need not wait.
    pub fn is_ready(&self) -> bool {
        self.unread.len() > 0 || !self.steps.is_empty()
    }

    pub async fn next(&mut self) -> Result<Event> {
        // A reader that is far behind must not hold its thread.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(event) = self.unread.next() {
                self.memory.refund(Event::COST);
                return Ok(event);
            }
            let step = self.steps.recv().await.unwrap_or_else(|| Err(Error::dropped()))?;
            self.unread = step.into_iter();
        }
    }

    /// Waits until the model has let go of it.
    pub async fn end(mut self) -> Result<()> {
        while let Some(step) = self.steps.recv().await {
            step?;
        }
        Ok(())
    }
}

/// One more token of one completion.
pub struct Event {
    pub completion: usize,
    pub id: u32,
    /// Whole characters that no stop sequence can take back. There may be none.
    pub parts: Vec<Part>,
    pub is_reasoning: bool,
    pub token: Option<Token>,
    /// With the first token only, as is `scored_prompt`.
    pub cached_tokens: usize,
    pub scored_prompt: Vec<Token>,
    pub finish: Option<Finish>,
}

impl Event {
    /// The memory that one takes until it has been read.
    pub const COST: usize = size_of::<Result<Self>>() + size_of::<Part>() + 32;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Length,
    EndToken,
    /// With its index in [`Options::stop`], if it is there.
    Stop(Option<u8>),
}

#[derive(Debug, Clone)]
pub struct Token {
    pub id: u32,
    /// They may be only part of a character.
    pub bytes: Vec<u8>,
    /// Under the model's own distribution, before penalties and temperature. A prompt's first
    /// token has none.
    pub logprob: Option<f32>,
    pub is_special: bool,
    pub top_logprobs: Vec<Token>,
}

impl Token {
    /// The memory that one takes without its `top_logprobs`.
    pub const COST: usize = size_of::<Self>() + 32;

    pub fn characters_begun(&self) -> usize {
        self.bytes.iter().filter(|&&byte| !self.is_special && byte & 0xc0 != 0x80).count()
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }
}

/// One answer, so far.
#[derive(Debug, Default)]
pub struct Completion {
    /// A prompt of token ids as text; else empty.
    pub decoded_prompt: Arc<str>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub scored_prompt: Vec<Token>,
    pub seed: Option<u64>,
    /// Without its reasoning and its calls.
    pub text: String,
    pub parts: Vec<Part>,
    pub generated_tokens: usize,
    pub reasoning_tokens: usize,
    pub tokens: Vec<Token>,
    /// Those that begin in `scored_prompt` and `tokens`.
    pub characters: usize,
    pub finish: Option<Finish>,
}

/// What one token has added to a completion.
pub struct Delta {
    pub text: String,
    pub parts: Vec<Part>,
}

impl Completion {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.parts.iter().filter_map(Part::call)
    }

    /// About how many bytes encoding it goes through.
    pub fn size(&self) -> usize {
        let top_logprobs = self.tokens.first().map_or(0, |token| token.top_logprobs.len());
        let written: usize = self.parts.iter().map(|part| part.written().len()).sum();
        written + 128 * (1 + top_logprobs) * (self.tokens.len() + self.scored_prompt.len())
    }

    pub fn absorb(&mut self, event: Event) -> Delta {
        let text: String = event.parts.iter().filter_map(Part::text).collect();
        self.text += &text;
        event.parts.iter().for_each(|part| part.add_to(&mut self.parts));
        self.reasoning_tokens += usize::from(event.is_reasoning);
        self.generated_tokens += 1;
        let described = event.scored_prompt.iter().chain(&event.token);
        self.characters += described.map(Token::characters_begun).sum::<usize>();
        self.tokens.extend(event.token);
        self.cached_tokens += event.cached_tokens;
        self.scored_prompt.extend(event.scored_prompt);
        self.finish = event.finish;
        Delta { text, parts: event.parts }
    }
}

/// Which tokens Whisper's timestamps are. They come in pairs, and never go back.
#[derive(Debug, Clone, Copy)]
pub struct Timestamps {
    /// Every later token is one too. The one before says that there are none.
    pub first: u32,
    /// The latest that can open a window, counted from the first.
    pub latest_start: Option<u32>,
    /// Text has only earlier tokens than this.
    pub end_token: u32,
}
