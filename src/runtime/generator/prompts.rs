//! Turns a prompt into tokens, and holds it to the model's limits.

use berth_checkpoint::{decoder::DecoderTokenizer, tokenising_cost};
use berth_core::{
    bad_input, bail,
    error::Result,
    generation::{Options, Prompt, Truncate},
    memory::Permit,
};

/// No real text has this many bytes to a token. It spares the tokenizer a hopeless prompt.
const MAX_BYTES_PER_TOKEN: usize = 32;
const BYTES_ALWAYS_READ: usize = 1 << 20;

pub struct Limits<'a> {
    pub memory: &'a Permit,
    pub vocabulary: usize,
    pub max_length: usize,
    /// The flag that decided it.
    pub length_flag: &'static str,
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

    pub fn tokenise(
        &self,
        prompt: Prompt,
        tokenizer: &DecoderTokenizer,
        options: &Options,
    ) -> Result<Vec<u32>> {
        let encode = |text: &str, adds_special_tokens| {
            let text = self.readable(text, options)?;
            self.memory
                .with_scratch(tokenising_cost(text), || tokenizer.encode(text, adds_special_tokens))
        };
        let mut tokens = match prompt {
            Prompt::Tokens(ids) => ids,
            Prompt::Text(text) if text.is_empty() => Vec::new(),
            Prompt::Text(text) => encode(&text, options.adds_special_tokens.unwrap_or(true))?,
            // The template has put in the special tokens.
            Prompt::Chat(chat) => {
                encode(&tokenizer.render(chat)?, options.adds_special_tokens.unwrap_or(false))?
            }
        };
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
        if tokens.is_empty() {
            bail!("the prompt is empty");
        }
        self.check_ids("the prompt", tokens.iter().copied())?;
        Ok(tokens)
    }

    fn readable<'a>(&self, text: &'a str, options: &Options) -> Result<&'a str> {
        let most = (self.max_length * MAX_BYTES_PER_TOKEN).max(BYTES_ALWAYS_READ);
        if text.len() > most && options.truncate.is_none() {
            bail!(
                "the prompt has {} bytes, far more than the model's {} tokens can hold",
                text.len(),
                self.max_length
            );
        }
        if options.keeps_start {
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
