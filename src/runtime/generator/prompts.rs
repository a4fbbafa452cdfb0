//! Turns a prompt into tokens, and holds it to the model's limits.

use std::sync::Arc;

use berth_checkpoint::{decoder::DecoderTokenizer, tokenising_cost};
use berth_core::{
    bad_input, bail,
    error::Result,
    generation::{Options, Prompt, Truncate},
    media::{PromptImage, Source, TowerInput},
    memory::Permit,
};

use super::images::Sight;

/// No real text has this many bytes to a token. It spares the tokenizer a hopeless prompt.
const MAX_BYTES_PER_TOKEN: usize = 32;
const BYTES_ALWAYS_READ: usize = 1 << 20;

pub struct Limits<'a> {
    pub memory: &'a Permit,
    pub vocabulary: usize,
    pub max_length: usize,
    /// The flag that decided it.
    pub length_flag: &'static str,
    pub source: Option<SourceLimits>,
    pub sight: &'a Result<Sight>,
}

/// For a model with cross-attention.
#[derive(Clone, Copy)]
pub struct SourceLimits {
    pub start_token: u32,
    pub max_length: usize,
}

/// A prompt as the model takes it.
#[derive(Default)]
pub struct Prepared {
    pub tokens: Vec<u32>,
    pub source: Option<Arc<Source>>,
    pub images: Arc<[PromptImage]>,
}

/// transformers' own truncation does, and that of other servers does not.
fn keeps_start(options: &Options) -> bool {
    options.keeps_start || options.truncate.is_none()
}

impl Limits<'_> {
    pub fn check_ids(&self, what: &str, mut ids: impl Iterator<Item = u32>) -> Result<()> {
        match ids.find(|&id| id as usize >= self.vocabulary) {
            Some(id) => Err(bad_input!(
                "{what} has the token id `{id}`, but the vocabulary has {} tokens",
                self.vocabulary
            )),
            None => Ok(()),
        }
    }

    pub fn prepare(
        &self,
        prompt: Prompt,
        tokenizer: &DecoderTokenizer,
        options: &Options,
    ) -> Result<Prepared> {
        let mut pictures = None;
        let (text, adds_special_tokens) = match prompt {
            Prompt::Speech { spectrum, tokens } => {
                return Ok(self.with_source(tokens, TowerInput::Values(spectrum)));
            }
            Prompt::Tokens(ids) => return self.of_tokens(ids, false, options, tokenizer),
            Prompt::Text(text) => (text, true),
            // The template puts in the special tokens.
            Prompt::Chat(mut chat) => {
                let images = std::mem::take(&mut chat.images);
                match self.sight {
                    Ok(sight) => sight.shape_messages(&mut chat.messages),
                    Err(reason) if !images.is_empty() => return Err(reason.clone()),
                    Err(_) => {}
                }
                let mut text = tokenizer.render(chat)?;
                if let (Ok(sight), [_, ..]) = (self.sight, &images[..]) {
                    pictures = Some(sight.plan(&mut text, images)?);
                }
                (text, false)
            }
        };
        if text.is_empty() && self.source.is_none() {
            bail!("the prompt is empty");
        }
        if !options.prefix.is_empty() && self.source.is_none() {
            bail!("prefix is not supported");
        }
        let text =
            if options.prefix.is_empty() { text } else { [&options.prefix[..], &text].concat() };
        let text = self.readable(&text, options)?;
        let adds_special_tokens = options.adds_special_tokens.unwrap_or(adds_special_tokens);
        let ids = self
            .memory
            .with_scratch(tokenising_cost(text), || tokenizer.encode(text, adds_special_tokens))?;
        let mut prepared = self.of_tokens(ids, adds_special_tokens, options, tokenizer)?;
        // No pixels are decoded for a prompt that is too long.
        if let Some(pictures) = pictures.filter(|_| prepared.tokens.len() <= self.max_length) {
            prepared.images = pictures.prepare(&prepared.tokens, self.memory)?.into();
        }
        Ok(prepared)
    }

    fn with_source(&self, tokens: Vec<u32>, input: TowerInput) -> Prepared {
        let length = match &input {
            TowerInput::Tokens(ids) => ids.len(),
            TowerInput::Values(_) => self.source.map_or(0, |source| source.max_length),
        };
        Prepared { tokens, source: Some(Arc::new(Source { input, length })), ..Prepared::default() }
    }

    /// `is_enclosed` says that the tokenizer has put its special tokens around them.
    fn of_tokens(
        &self,
        mut ids: Vec<u32>,
        is_enclosed: bool,
        options: &Options,
        tokenizer: &DecoderTokenizer,
    ) -> Result<Prepared> {
        let Some(SourceLimits { start_token, max_length }) = self.source else {
            return Ok(Prepared { tokens: self.truncated(ids, options)?, ..Prepared::default() });
        };
        let most = match options.truncate {
            Some(Truncate::To(count)) => count,
            Some(Truncate::ToFit) => max_length,
            None if options.truncates_source => tokenizer.max_length.min(max_length),
            None => usize::MAX,
        };
        if ids.len() > most {
            // These families close a text with one token, and may open it with another.
            let added = if is_enclosed { tokenizer.encode("", true)?.len() } else { 0 };
            let text = added.saturating_sub(1)..ids.len() - added.min(1);
            let excess = (ids.len() - most).min(text.len());
            let start = if keeps_start(options) { text.end - excess } else { text.start };
            ids.drain(start..start + excess);
        }
        if ids.len() > max_length {
            let flag = self.length_flag;
            return Err(bad_input!(
                "the text has {} tokens, and the limit is {max_length} ({flag})",
                ids.len()
            )
            .advise("shorten it, or set the parameter truncation"));
        }
        self.check_prompt(&ids)?;
        Ok(self.with_source(vec![start_token], TowerInput::Tokens(ids)))
    }

    fn truncated(&self, mut tokens: Vec<u32>, options: &Options) -> Result<Vec<u32>> {
        let most = match options.truncate {
            None => usize::MAX,
            Some(Truncate::To(count)) => count,
            Some(Truncate::ToFit) => {
                self.max_length.saturating_sub(options.asked.max_tokens.unwrap_or(1)).max(1)
            }
        };
        if options.keeps_start {
            tokens.truncate(most);
        }
        tokens.drain(..tokens.len().saturating_sub(most));
        self.check_prompt(&tokens).map(|()| tokens)
    }

    fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            bail!("the prompt is empty");
        }
        self.check_ids("the prompt", tokens.iter().copied())
    }

    fn readable<'a>(&self, text: &'a str, options: &Options) -> Result<&'a str> {
        let most = (self.max_length * MAX_BYTES_PER_TOKEN).max(BYTES_ALWAYS_READ);
        let cuts_source = self.source.is_some() && options.truncates_source;
        if text.len() > most && options.truncate.is_none() && !cuts_source {
            bail!(
                "the prompt has {} bytes, far more than the model's {} tokens can hold",
                text.len(),
                self.max_length
            );
        }
        if keeps_start(options) {
            return Ok(&text[..text.floor_char_boundary(most)]);
        }
        Ok(&text[text.ceil_char_boundary(text.len().saturating_sub(most))..])
    }

    /// A default gives way to the room that is left. What the caller asked for does not.
    pub fn max_tokens(
        &self,
        prompt: usize,
        options: &Options,
        default: Option<usize>,
    ) -> Result<usize> {
        let left = options.max_total.map(|total| total.saturating_sub(prompt));
        let limit = self.max_length;
        let flag = self.length_flag;
        let room = limit.saturating_sub(prompt);
        match options.asked.max_tokens.or(left) {
            // The token that is picked after it is neither computed nor shown.
            _ if options.only_echoes && prompt == limit => Ok(1),
            _ if room == 0 => Err(bad_input!(
                "the prompt has {prompt} tokens, but the model holds {limit} with its answer ({flag})"
            )),
            Some(asked) if asked > room => Err(bad_input!(
                "the prompt has {prompt} tokens and asks for {asked} more, but the model holds {limit} in all ({flag})"
            )),
            Some(0) => {
                Err(bad_input!("the prompt has {prompt} tokens, so max_length leaves no room"))
            }
            Some(asked) => Ok(asked),
            None => Ok(default.unwrap_or(room).clamp(1, room)),
        }
    }
}
