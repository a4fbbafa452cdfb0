//! One answer as it grows: from each row of logits to an event for its caller.

use std::{sync::Arc, time::Instant};

use berth_checkpoint::decoder::DecoderTokenizer;
use berth_core::{
    error::{Error, Result},
    generation::{Event, Finish, Options, Token},
};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{
    sampler::{self, Sampler},
    text_stream::TextStream,
};
use crate::{adapter::Adapter, metrics::GenerationMetrics, schedule::Sequence, scores};

/// What the answers to one request have in common.
pub struct Caller {
    pub options: Arc<Options>,
    pub text: Arc<DecoderTokenizer>,
    pub end_tokens: Vec<u32>,
    pub events: mpsc::UnboundedSender<Result<Event>>,
    pub arrived: Instant,
    pub deadline: Instant,
    /// Start-up probes stay out of the metrics.
    pub is_probe: bool,
    /// Its adapter stays loaded, and its place in the queue taken, until its last answer ends.
    pub _adapter: Option<Arc<Adapter>>,
    pub _permit: OwnedSemaphorePermit,
}

pub struct Answer {
    pub caller: Arc<Caller>,
    pub has_started: bool,
    pub is_over: bool,
    index: usize,
    max_tokens: usize,
    sampler: Sampler,
    stream: TextStream,
    scored_prompt: Vec<Token>,
    first_token_at: Option<Instant>,
}

impl Answer {
    pub fn new(
        caller: Arc<Caller>,
        index: usize,
        prompt: &[u32],
        max_tokens: usize,
        sampler: Sampler,
    ) -> Self {
        let first = prompt.first().filter(|_| caller.options.scores_prompt);
        Self {
            scored_prompt: Vec::from_iter(first.map(|&id| caller.token(id, None))),
            stream: TextStream::after(prompt, &caller.text, &caller.options),
            caller,
            has_started: false,
            is_over: false,
            index,
            max_tokens,
            sampler,
            first_token_at: None,
        }
    }

    pub fn fail(&mut self, error: Error) {
        // The caller may have gone.
        _ = self.caller.events.send(Err(error));
        self.is_over = true;
    }
}

/// Takes the logits at `position`: they score the prompt's next token, or choose a new one.
pub fn take_logits(
    sequence: &mut Sequence<Answer>,
    position: usize,
    logits: &[f32],
    metrics: &GenerationMetrics,
) {
    let answer = &mut sequence.state;
    let caller = &answer.caller;
    let options = &caller.options;
    if let Some(&next) = sequence.tokens.get(position + 1) {
        return answer.scored_prompt.push(caller.describe(next, logits));
    }
    let count = position + 2 - sequence.prompt_length;
    let banned = if count <= options.min_tokens { &caller.end_tokens[..] } else { &[] };
    let Some(id) = answer.sampler.choose(logits, banned) else {
        let message =
            "the logits are not finite; the weights are damaged, or overflow this --dtype";
        return answer.fail(Error::internal(message));
    };
    sequence.tokens.push(id);

    let is_end = caller.end_tokens.contains(&id);
    let is_last = is_end || count == answer.max_tokens;
    let (text, has_stopped) =
        answer.stream.push((!is_end).then_some(id), is_last, &caller.text, options);
    let finish = if has_stopped {
        Some(Finish::Stop)
    } else if is_end {
        Some(Finish::EndToken)
    } else {
        is_last.then_some(Finish::Length)
    };
    let cached_tokens = if count == 1 { sequence.reused } else { 0 };
    let first_token_at = *answer.first_token_at.get_or_insert_with(Instant::now);
    if !caller.is_probe {
        metrics.generated_tokens.inc();
        if count == 1 {
            metrics.first_token.record_since(caller.arrived);
            metrics.prompt_tokens.inc_by(sequence.prompt_length as u64);
            metrics.cached_tokens.inc_by(cached_tokens as u64);
        } else if finish.is_some() {
            metrics.token_rate.observe((count - 1) as f64 / first_token_at.elapsed().as_secs_f64());
        }
    }
    let token = options.logprobs.map(|_| caller.describe(id, logits));
    let scored_prompt = std::mem::take(&mut answer.scored_prompt);
    let event =
        Event { completion: answer.index, text, token, cached_tokens, scored_prompt, finish };
    answer.is_over = caller.events.send(Ok(event)).is_err() || finish.is_some();
}

impl Caller {
    fn token(&self, id: u32, logprob: Option<f32>) -> Token {
        let bytes = self.text.spell(id);
        Token { id, bytes, logprob, is_special: self.text.is_special(id), top_logprobs: Vec::new() }
    }

    fn describe(&self, id: u32, logits: &[f32]) -> Token {
        let normaliser = sampler::log_normaliser(logits);
        let token =
            |id: u32| self.token(id, logits.get(id as usize).map(|logit| logit - normaliser));
        let likeliest = scores::likeliest(logits, self.options.logprobs.unwrap_or(0));
        let top_logprobs = likeliest.into_iter().map(|(id, _)| token(id)).collect();
        Token { top_logprobs, ..token(id) }
    }
}
