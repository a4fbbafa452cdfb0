//! One answer as it grows: from each token that is picked to an event for its caller.

use std::{borrow::Cow, sync::Arc, time::Instant};

use berth_checkpoint::{
    decoder::DecoderTokenizer,
    reply::{Parser, Reader},
};
use berth_core::{
    error::{Error, Result},
    generation::{Event, Finish, Options, Token},
    guidance::Part,
    plan::Chunk,
    sampling::{Choice, Pick, Picked, Ranking},
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    cost,
    guide::{Guide, Origin, Script},
    outbox::Outbox,
    rules::{Position, TokenRules},
    sampler::Sampler,
    search::{Progress, Search},
    stop_strings::StopStrings,
    text_stream::TextStream,
};
use crate::{metrics::GenerationMetrics, schedule::Sequence, service::Call};

/// What the answers to one request have in common.
pub struct Caller {
    pub options: Arc<Options>,
    pub text: Arc<DecoderTokenizer>,
    pub end_tokens: Vec<u32>,
    pub rules: TokenRules,
    pub stop_strings: Vec<String>,
    pub reader: Option<Arc<Reader>>,
    pub script: Option<Arc<Script>>,
    pub events: Outbox,
    pub arrived: Instant,
    /// Its adapter stays loaded, and its memory taken, until its last answer ends.
    pub call: Call,
    /// Start-up probes stay out of the metrics.
    pub is_probe: bool,
    /// With beams, so that its tokens all come at once.
    pub searches: bool,
    /// Its place in the queue.
    pub _permit: Arc<OwnedSemaphorePermit>,
}

pub struct Answer {
    pub caller: Arc<Caller>,
    pub has_started: bool,
    pub is_over: bool,
    pub guide: Option<Guide>,
    /// With the answers after this one that it gives. Their tokens are known only when it is over.
    pub search: Option<(Search, Vec<Self>)>,
    index: usize,
    parser: Option<Parser>,
    sampler: Sampler,
    stream: TextStream,
    stops: StopStrings,
    scored_prompt: Vec<Token>,
    first_token_at: Option<Instant>,
}

impl Answer {
    pub fn new(
        caller: Arc<Caller>,
        index: usize,
        prompt: &[u32],
        sampler: Sampler,
        parser: Option<Parser>,
    ) -> Self {
        let first = prompt.first().filter(|_| caller.options.scores_prompt);
        Self {
            scored_prompt: Vec::from_iter(first.map(|&id| caller.token(id, None))),
            stream: TextStream::after(prompt, &caller.text, |id| caller.shows(id)),
            guide: caller.script.clone().map(|script| Guide::new(script, parser.as_ref())),
            parser,
            stops: StopStrings::after(prompt, &caller.stop_strings, &caller.text),
            caller,
            has_started: false,
            is_over: false,
            search: None,
            index,
            sampler,
            first_token_at: None,
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.caller.events.fail(error);
        self.is_over = true;
    }

    fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_reasoning)
    }

    /// What a token adds, and how the answer ends if it does. `is_cut` says that it may have no more.
    fn read(&mut self, id: u32, is_cut: bool) -> Result<(Vec<Part>, Option<Finish>)> {
        let Caller { options, text, end_tokens, stop_strings, .. } = &*self.caller;
        let origin = self.guide.as_mut().map_or(Ok(Origin::Free), |guide| guide.accept(id))?;
        let is_end = origin == Origin::Free && end_tokens.contains(&id);
        let is_stop = self.stops.is_completed_by(id, stop_strings, text);
        let shows_end = (options.is_as_transformers || options.keeps_stop) && self.guide.is_none();
        let is_shown = (!is_end || shows_end) && origin != Origin::Hidden && !options.only_echoes;
        let shown = (is_shown && self.caller.shows(id)).then_some(id);
        let is_complete = self.guide.as_ref().is_some_and(Guide::is_complete);
        let is_last = is_end || is_stop || is_cut || is_complete;
        let (piece, stop) = self.stream.push(shown, is_last, text, options);

        let mut parts = match &mut self.parser {
            Some(parser) => parser.push(&piece, is_last || stop.is_some()),
            None => Vec::from_iter((!piece.is_empty()).then_some(Part::Text(piece))),
        };
        // The token that ends the thinking may bring text that the grammar has not seen.
        let drops_text = self.guide.as_ref().is_some_and(Guide::awaits_grammar);
        parts.retain(|part| match part {
            Part::Reasoning(_) => !options.guidance.hides_reasoning,
            _ => !drops_text,
        });
        let finish = if options.only_echoes {
            Some(Finish::Length)
        } else if stop.is_some() || is_stop {
            Some(if options.guidance.must_be_whole() { Finish::Length } else { Finish::Stop(stop) })
        } else if is_end || is_complete || self.parser.as_ref().is_some_and(Parser::is_complete) {
            Some(Finish::EndToken)
        } else {
            is_cut.then_some(Finish::Length)
        };
        let is_reasoning = self.is_reasoning();
        if let Some(guide) = self.guide.as_mut().filter(|_| finish.is_none()) {
            guide.look_ahead(is_reasoning);
        }
        Ok((parts, finish))
    }
}

/// What a chunk's logits are for: each row scores the prompt's next token, or chooses a new one.
pub fn picks(sequence: &Sequence<Answer>, chunk: &Chunk) -> impl Iterator<Item = Pick> {
    let Answer { caller, sampler, guide, search, .. } = &sequence.state;
    let options = &caller.options;
    let tokens = sequence.tokens_of(chunk.beam);
    let mut sampler = Cow::Borrowed(sampler);
    if let Some((search, _)) = search {
        let ranking = Ranking {
            count: search.settings.candidates,
            renormalises: caller.rules.rules.renormalises,
        };
        sampler =
            Cow::Owned(sampler.for_beam(chunk.beam, &tokens[sequence.prompt_length..], ranking));
    }
    (chunk.end() - chunk.logits..chunk.end()).map(move |position| {
        if position >= chunk.end() - chunk.drafted {
            sampler.to_mut().accept(chunk.tokens[position - chunk.start]);
        }
        if let Some(&next) = tokens.get(position + 1) {
            return Pick { choice: Choice::Given(next), logprobs: options.logprobs.or(Some(0)) };
        }
        let Sequence { prompt_length, max_length, .. } = *sequence;
        if let Some(next) =
            guide.as_ref().and_then(|guide| guide.forced(position + 1 - tokens.len()))
        {
            return Pick { choice: Choice::Given(next), logprobs: options.logprobs };
        }
        let drafted = chunk.tokens.get(tokens.len() - chunk.start..=position - chunk.start);
        let tokens = &match drafted.filter(|_| caller.rules.need_last_token()) {
            Some(drafted @ [_, ..]) => Cow::Owned([tokens, drafted].concat()),
            _ => Cow::Borrowed(tokens),
        };
        let position = &Position { tokens, index: position + 1, prompt_length, max_length };
        if let Some(forced) = caller.rules.forced(position).filter(|_| search.is_some()) {
            return Pick { choice: Choice::Given(forced), logprobs: options.logprobs };
        }
        let banned = caller.rules.banned(position);
        let banned = match guide {
            Some(guide) => guide.banned(banned),
            None => banned.into(),
        };
        let sampling = sampler.sampling(banned, caller.rules.biases(tokens), chunk.awaited);
        Pick { choice: Choice::Sampled(sampling), logprobs: options.logprobs }
    })
}

/// Takes what was picked from the logits at `position`.
pub fn accept(
    sequence: &mut Sequence<Answer>,
    position: usize,
    picked: &Picked,
    metrics: &GenerationMetrics,
) {
    let answer = &mut sequence.state;
    let caller = &answer.caller;
    let options = &caller.options;
    if let Some(&next) = sequence.tokens.get(position + 1) {
        return match caller.call.memory.charge(cost::of_description(options)) {
            Ok(()) => answer.scored_prompt.push(caller.describe(next, picked)),
            Err(error) => answer.fail(error),
        };
    }
    sequence.tokens.extend(picked.id);
    let is_cut = caller.is_late() || sequence.tokens.len() == sequence.max_length;
    let place = Place::in_sequence(sequence, position + 2 - sequence.prompt_length, is_cut);
    sequence.state.push(picked, place, metrics);
}

/// Takes what was picked for each beam, and returns the next beams. With none, it has sent its answers.
pub fn accept_beams(
    sequence: &mut Sequence<Answer>,
    picked: &[Picked],
    metrics: &GenerationMetrics,
) -> Vec<(usize, u32)> {
    let Some((mut search, mut others)) = sequence.state.search.take() else { return Vec::new() };
    let caller = sequence.state.caller.clone();
    if let Err(error) =
        caller.call.memory.charge(search.settings.width * cost::of_beam_token(&caller.options))
    {
        sequence.state.fail(error);
        return Vec::new();
    }
    let tokens = sequence.tokens.len() + 1 - sequence.prompt_length;
    let max_tokens =
        if caller.is_late() { tokens } else { sequence.max_length - sequence.prompt_length };
    let next = search.advance(picked, &caller.end_tokens, Progress { tokens, max_tokens });
    if !next.is_empty() {
        sequence.state.search = Some((search, others));
        return next;
    }
    let place = Place::in_sequence(sequence, 0, false);
    for (rank, answer) in [&mut sequence.state].into_iter().chain(&mut others).enumerate() {
        let found = search.answer(rank);
        for (count, picked) in (1..).zip(&found) {
            if !answer.is_over {
                answer.push(
                    picked,
                    Place { count, is_cut: count == found.len(), ..place },
                    metrics,
                );
            }
        }
        if !answer.is_over {
            answer.fail(not_finite());
        }
    }
    next
}

fn not_finite() -> Error {
    Error::internal(
        "the logits are not finite; the weights are damaged, or overflow this --dtype or --quantize",
    )
}

/// Where in its answer a token is.
#[derive(Clone, Copy)]
struct Place {
    /// From 1.
    count: usize,
    /// The answer may have no more.
    is_cut: bool,
    prompt_tokens: usize,
    cached_tokens: usize,
}

impl Place {
    fn in_sequence(sequence: &Sequence<Answer>, count: usize, is_cut: bool) -> Self {
        let prompt_tokens = sequence.source_length().unwrap_or(sequence.prompt_length);
        Self {
            count,
            is_cut,
            prompt_tokens,
            cached_tokens: sequence.reused.min(sequence.prompt_length),
        }
    }
}

impl Answer {
    /// Adds one more token for the caller.
    fn push(&mut self, picked: &Picked, place: Place, metrics: &GenerationMetrics) {
        let Place { count, is_cut, .. } = place;
        let Some(id) = picked.id else { return self.fail(not_finite()) };
        let Caller { call, options, .. } = &*self.caller;
        if let Err(error) = call.memory.charge(Event::COST + cost::of_token(options)) {
            return self.fail(error);
        }
        self.sampler.accept(id);
        let was_reasoning = self.is_reasoning();
        let (parts, finish) = match self.read(id, is_cut) {
            Ok(read) => read,
            Err(error) => return self.fail(error),
        };
        let is_reasoning = was_reasoning || self.is_reasoning();
        let caller = &self.caller;
        let options = &caller.options;
        let cached_tokens = if count == 1 { place.cached_tokens } else { 0 };
        let first_token_at = *self.first_token_at.get_or_insert_with(Instant::now);
        if !caller.is_probe {
            metrics.generated_tokens.inc();
            if count == 1 {
                metrics.first_token.record_since(caller.arrived);
                metrics.prompt_tokens.inc_by(place.prompt_tokens as u64);
                metrics.cached_tokens.inc_by(cached_tokens as u64);
            } else if finish.is_some() && !caller.searches {
                metrics
                    .token_rate
                    .observe((count - 1) as f64 / first_token_at.elapsed().as_secs_f64());
            }
        }
        let token =
            options.logprobs.filter(|_| !options.only_echoes).map(|_| caller.describe(id, picked));
        let scored_prompt = std::mem::take(&mut self.scored_prompt);
        let event = Event {
            completion: self.index,
            id,
            parts,
            is_reasoning,
            token,
            cached_tokens,
            scored_prompt,
            finish,
        };
        caller.events.push(event);
        self.is_over = finish.is_some();
    }
}

impl Caller {
    fn is_late(&self) -> bool {
        self.options.max_time.is_some_and(|most| self.arrived.elapsed() > most)
    }

    pub fn parser_after(&self, prompt: &[u32]) -> Option<Parser> {
        let reader = self.reader.clone()?;
        Some(Parser::after(&self.text.decode(prompt, true), &self.text.format, reader))
    }

    /// Whether a token is part of the text, or of what the parser looks for in it.
    fn shows(&self, id: u32) -> bool {
        if self.options.keeps_special_tokens || !self.text.is_special(id) {
            return self.text.has_token(id);
        }
        self.reader.as_ref().is_some_and(|reader| reader.mentions(&self.text.decode(&[id], true)))
    }

    fn token(&self, id: u32, logprob: Option<f32>) -> Token {
        let bytes = self.text.spell(id);
        Token { id, bytes, logprob, is_special: self.text.is_special(id), top_logprobs: Vec::new() }
    }

    fn describe(&self, id: u32, picked: &Picked) -> Token {
        let likeliest = picked.likeliest.iter().map(|&(id, logprob)| self.token(id, Some(logprob)));
        Token { top_logprobs: likeliest.collect(), ..self.token(id, picked.logprob) }
    }
}
