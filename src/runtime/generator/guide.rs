//! Holds one answer to its grammar, which starts where its thinking ends, and its thinking to its
//! budget.

use std::{collections::VecDeque, sync::Arc};

use berth_checkpoint::{
    decoder::DecoderTokenizer,
    grammar::{Grammar, Matcher, refusal},
    reply::Parser,
};
use berth_core::{
    bail,
    error::Result,
    guidance::Guidance,
    sampling::{Banned, token_mask},
};
use parking_lot::Mutex;

/// Each forced token of a step costs a row of logits.
const MAX_DRAFT: usize = 64;

/// What the guides of one request share.
pub struct Script {
    grammar: Option<Arc<Grammar>>,
    /// Empty unless its first token could start nothing else.
    opens_thinking: Vec<u32>,
    closes_thinking: Vec<u32>,
    after_thinking: Vec<u32>,
    budget: usize,
    end_tokens: Vec<u32>,
    vocabulary: usize,
}

pub struct Guide {
    script: Arc<Script>,
    phase: Phase,
    /// It has been given the forced tokens already.
    matcher: Option<Arc<Mutex<Matcher>>>,
    forced: VecDeque<u32>,
    /// How many of the first of those are no part of the text.
    hidden: usize,
    thought: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The first token decides between the others.
    Undecided,
    Thinking,
    Answering,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Free,
    /// It is part of the answer, even if it is an end token.
    Grammar,
    /// Forced, between the thinking and the answer.
    Hidden,
}

impl Script {
    /// `None` for answers that are free. It may compile a grammar, and so must not run on a lane.
    pub fn new(
        guidance: &Guidance,
        text: &DecoderTokenizer,
        end_tokens: &[u32],
        vocabulary: usize,
    ) -> Result<Option<Self>> {
        let format = &text.format;
        let budget = guidance.thinking_budget.filter(|_| format.has_reasoning());
        if !guidance.has_grammar() && budget.is_none() {
            return Ok(None);
        }
        let [open, close] = format.reasoning_marks();
        if budget.is_some() && close.is_none() {
            bail!("a budget for thinking needs a model that ends its thinking with fixed text");
        }
        let mut opens_thinking = text.encode_within(open.unwrap_or_default())?;
        if opens_thinking.first().is_some_and(|&id| !text.is_added(id)) {
            opens_thinking.clear();
        }
        Ok(Some(Self {
            grammar: guidance.has_grammar().then(|| text.grammar(guidance)).transpose()?,
            opens_thinking,
            closes_thinking: text.encode_within(close.unwrap_or_default())?,
            after_thinking: text.encode_within(&format.after_reasoning)?,
            budget: budget.unwrap_or(usize::MAX),
            end_tokens: end_tokens.to_vec(),
            vocabulary,
        }))
    }

    /// The memory that each guide takes.
    pub fn cost(&self) -> usize {
        self.grammar.as_ref().map_or(0, |grammar| grammar.cost())
    }

    /// A bit for each token that a matcher does not allow. If it has failed, so will its next token.
    fn banned_by(&self, matcher: &mut Matcher, opening: Option<u32>) -> Vec<u32> {
        let Ok(allowed) = matcher.compute_mask_or_eos() else { return Vec::new() };
        let mut banned = Vec::from_iter(allowed.as_slice().iter().map(|word| !word));
        banned.resize(self.vocabulary.div_ceil(32), u32::MAX);
        // The grammar's own end is its last token, which is none of the model's.
        let own_end = allowed.len() - 1;
        if let Some(word) = banned.get_mut(own_end / 32) {
            *word |= 1 << (own_end % 32);
        }
        let may_end = matcher.is_accepting().unwrap_or(false);
        for id in self.end_tokens.iter().copied().filter(|_| may_end).chain(opening) {
            if let Some(word) = banned.get_mut(id as usize / 32) {
                *word &= !(1 << (id % 32));
            }
        }
        banned
    }
}

impl Guide {
    pub fn new(script: Arc<Script>, parser: Option<&Parser>) -> Self {
        let phase = match parser {
            Some(parser) if parser.is_reasoning() => Phase::Thinking,
            Some(parser) if !parser.has_reasoned && !script.opens_thinking.is_empty() => {
                Phase::Undecided
            }
            _ => Phase::Answering,
        };
        let matcher =
            script.grammar.as_ref().map(|grammar| Arc::new(Mutex::new(grammar.matcher())));
        let mut guide =
            Self { script, phase, matcher, forced: VecDeque::new(), hidden: 0, thought: 0 };
        guide.look_ahead(phase == Phase::Thinking);
        guide
    }

    /// The token that must come after so many more.
    pub fn forced(&self, ahead: usize) -> Option<u32> {
        self.forced.get(ahead).copied()
    }

    /// Forced tokens that one step can take together. It must also know what may follow them.
    pub fn draft(&self) -> Vec<u32> {
        let knows_next = self.phase == Phase::Answering && !self.has_stopped();
        let count = self.forced.len().saturating_sub(usize::from(!knows_next));
        self.forced.iter().copied().take(count.min(MAX_DRAFT)).collect()
    }

    /// Adds to `others` what may not follow the forced tokens. Those give way if they leave nothing.
    pub fn banned(&self, others: Arc<[u32]>) -> Banned {
        let Some(matcher) = self.matcher.clone() else { return others.into() };
        let script = self.script.clone();
        let phase = self.phase;
        Banned::later(move || {
            let opening =
                script.opens_thinking.first().copied().filter(|_| phase == Phase::Undecided);
            let mut own = match phase {
                Phase::Thinking => token_mask(
                    script
                        .end_tokens
                        .iter()
                        .copied()
                        .filter(|&id| (id as usize) < script.vocabulary),
                )
                .to_vec(),
                _ => script.banned_by(&mut matcher.lock(), opening),
            };
            own.resize(script.vocabulary.div_ceil(32), 0);
            let others = others.iter().chain(std::iter::repeat(&0));
            let both = Vec::from_iter(own.iter().zip(others).map(|(own, other)| own | other));
            // If the grammar itself leaves nothing, it refuses whatever is picked.
            let leaves_some = |words: &Vec<u32>| words.iter().any(|&word| word != u32::MAX);
            [both, own].into_iter().find(leaves_some).unwrap_or_default().into()
        })
    }

    pub fn accept(&mut self, id: u32) -> Result<Origin> {
        if self.forced.pop_front().is_some() {
            let is_hidden = self.hidden > 0;
            self.hidden -= usize::from(is_hidden);
            return Ok(if is_hidden { Origin::Hidden } else { Origin::Grammar });
        }
        if self.phase == Phase::Undecided {
            self.phase = Phase::Answering;
            if let Some(rest) = self.script.opens_thinking.strip_prefix(&[id]) {
                self.forced.extend(rest);
                self.phase = Phase::Thinking;
            }
        }
        if let Some(matcher) = self.matcher.as_ref().filter(|_| self.phase == Phase::Answering) {
            let mut matcher = matcher.lock();
            if !(self.script.end_tokens.contains(&id) && matcher.is_accepting().unwrap_or(false)) {
                matcher.consume_token(id).map_err(|error| refusal(&error.to_string()))?;
                return Ok(Origin::Grammar);
            }
        }
        Ok(Origin::Free)
    }

    /// Finds the tokens that are forced next, once the parser has read the last.
    pub fn look_ahead(&mut self, is_reasoning: bool) {
        if !self.forced.is_empty() {
            return;
        }
        if is_reasoning {
            if self.thought >= self.script.budget {
                self.forced.extend(&self.script.closes_thinking);
            }
            self.thought += 1;
            return;
        }
        let Some(matcher) = self.matcher.as_ref().filter(|_| self.phase != Phase::Undecided) else {
            return;
        };
        if std::mem::replace(&mut self.phase, Phase::Answering) == Phase::Thinking {
            self.forced.extend(&self.script.after_thinking);
            self.hidden = self.forced.len();
        }
        self.forced.extend(matcher.lock().consume_ff_tokens());
    }

    /// Whether text that comes now would come before the grammar's.
    pub fn awaits_grammar(&self) -> bool {
        self.matcher.is_some() && self.phase == Phase::Thinking
    }

    fn has_stopped(&self) -> bool {
        self.matcher.as_ref().is_some_and(|matcher| {
            let matcher = matcher.lock();
            matcher.is_stopped() && !matcher.is_error()
        })
    }

    /// Whether its grammar allows nothing more.
    pub fn is_complete(&self) -> bool {
        self.forced.is_empty() && self.phase == Phase::Answering && self.has_stopped()
    }
}
