//! transformers' `stop_strings`. One ends an answer with the token that completes it, and may begin
//! in the prompt or in a special token.

use berth_checkpoint::decoder::DecoderTokenizer;

/// As many of the latest bytes as could begin one.
#[derive(Default)]
pub struct StopStrings(Vec<u8>);

fn longest(stops: &[String]) -> usize {
    stops.iter().map(String::len).max().unwrap_or(0)
}

impl StopStrings {
    pub fn after(prompt: &[u32], stops: &[String], tokenizer: &DecoderTokenizer) -> Self {
        let mut tail = Vec::new();
        for &id in prompt.iter().rev().take(longest(stops)) {
            if tail.len() < longest(stops) {
                tail.splice(..0, tokenizer.spell(id));
            }
        }
        Self(tail)
    }

    pub fn is_completed_by(
        &mut self,
        id: u32,
        stops: &[String],
        tokenizer: &DecoderTokenizer,
    ) -> bool {
        if stops.is_empty() {
            return false;
        }
        let tail = &mut self.0;
        tail.drain(..tail.len().saturating_sub(longest(stops)));
        let before = tail.len();
        tail.extend(tokenizer.spell(id));
        let mut ends = (before + 1..=tail.len()).map(|end| &tail[..end]);
        ends.any(|text| stops.iter().any(|stop| text.ends_with(stop.as_bytes())))
    }
}
