//! Tokens become text that is safe to send: whole characters, and no part of a stop sequence.

use berth_checkpoint::decoder::DecoderTokenizer;
use berth_core::generation::Options;

/// What a decoder gives for the bytes of a character that has not ended yet.
const UNFINISHED: char = char::REPLACEMENT_CHARACTER;
const PROMPT_CONTEXT: usize = 8;
/// A run of this many tokens that make no whole character is taken as it is.
const MAX_UNFINISHED: usize = 256;

/// tokenizers' `DecodeStream` would hold back all text before an unfinished character, never give
/// it up at the end, and fail when a token changes the text before it.
pub struct TextStream {
    /// The latest tokens. How one reads can depend on those before it.
    window: Vec<u32>,
    /// How many of them are there only for that reason.
    context: usize,
    /// The start of the window's text, which has been taken.
    taken: String,
    /// Text that may turn out to start a stop sequence.
    held: String,
}

impl TextStream {
    pub fn after(
        prompt: &[u32],
        tokenizer: &DecoderTokenizer,
        is_shown: impl Fn(u32) -> bool,
    ) -> Self {
        let last = &prompt[prompt.len().saturating_sub(PROMPT_CONTEXT)..];
        let prompt = Vec::from_iter(last.iter().copied().filter(|&id| is_shown(id)));
        let decode = |ids| tokenizer.decode(ids, true);
        let mut windows = (0..prompt.len()).map(|start| &prompt[start..]);
        let window = windows.find(|ids| !decode(ids).starts_with(UNFINISHED)).unwrap_or_default();
        let taken = decode(window);
        Self { window: window.to_vec(), context: window.len(), taken, held: String::new() }
    }

    /// Returns what can be sent now, and the index of a stop sequence that has ended the text. A token that
    /// is not to be shown is given as `None`.
    pub fn push(
        &mut self,
        id: Option<u32>,
        is_last: bool,
        tokenizer: &DecoderTokenizer,
        options: &Options,
    ) -> (String, Option<u8>) {
        self.window.extend(id);
        let is_last_of_window = is_last || self.window.len() >= self.context + MAX_UNFINISHED;
        let mut text = tokenizer.decode(&self.window, true);
        let is_settled = is_last_of_window || !text.ends_with(UNFINISHED);
        // Byte fallback spoils a whole run of bytes for one bad one, and so also those already taken.
        let taken = self.taken.trim_end_matches(UNFINISHED);
        if is_settled && text.contains(UNFINISHED) && !text.starts_with(taken) {
            self.window.drain(..std::mem::take(&mut self.context));
            self.taken.clear();
            text = tokenizer.decode(&self.window, true);
        }
        let whole = if is_last_of_window { &text } else { text.trim_end_matches(UNFINISHED) };
        if whole.len() > self.taken.len() {
            self.held += &whole[whole.floor_char_boundary(self.taken.len())..];
            whole.clone_into(&mut self.taken);
            if whole.len() == text.len() {
                self.window.drain(..self.context);
                self.context = self.window.len();
                self.taken = tokenizer.decode(&self.window, true);
            }
        }

        let short_enough =
            options.stop.iter().zip(0..=u8::MAX).filter(|(stop, _)| stop.len() <= self.held.len());
        let found = short_enough
            .filter_map(|(stop, index)| Some((self.held.find(stop)?, stop.len(), index)));
        if let Some((start, length, index)) = found.min() {
            self.held.truncate(start + if options.keeps_stop { length } else { 0 });
            return (std::mem::take(&mut self.held), Some(index));
        }
        let may_start_stop = |&at: &usize| {
            !is_last && options.stop.iter().any(|stop| stop.starts_with(&self.held[at..]))
        };
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_start_stop);
        (self.held.drain(..safe.unwrap_or(self.held.len())).collect(), None)
    }
}
