//! The memory that a sequence takes, besides its KV blocks.

use berth_core::generation::{Event, Options, SamplingParams, Token};

/// Room for this many tokens is taken before any work. An answer that may end sooner takes the rest
/// as it grows.
const RESERVED_TOKENS: usize = 512;
/// A sequence, its answer and its part of a reply, before any tokens.
const SEQUENCE: usize = 2048;
/// A token's bias or count, in its sampler and in a plan.
const ADJUSTMENT: usize = 64;
/// A token's id, its text and its count.
const TOKEN: usize = 64;
/// A token's description, as JSON.
const ENCODED: usize = 96;

fn descriptions(options: &Options) -> usize {
    options.logprobs.map_or(0, |top| 1 + top)
}

pub fn of_description(options: &Options) -> usize {
    descriptions(options) * Token::COST
}

pub fn of_token(options: &Options) -> usize {
    TOKEN + of_description(options)
}

/// For one beam of a search.
pub fn of_beam_token(options: &Options) -> usize {
    2 * TOKEN + of_token(options)
}

pub fn of_prompt(prompt: usize, options: &Options, chosen: &SamplingParams) -> usize {
    let counted = chosen.repetition_penalty.filter(|&penalty| penalty != 1.0).map_or(0, |_| prompt);
    let stops =
        4 * options.stop.iter().chain(&options.stop_strings).map(String::len).max().unwrap_or(0);
    SEQUENCE + 8 * prompt + stops + ADJUSTMENT * (options.logit_bias.len() + counted)
}

/// What its tokens, and their part of the reply, are expected to take.
pub fn to_reserve(prompt: usize, max_tokens: usize, options: &Options) -> usize {
    let cannot_stop =
        options.ignores_end_token && options.stop.is_empty() && options.stop_tokens.is_empty();
    let certain = if cannot_stop { max_tokens } else { options.min_tokens.unwrap_or(0) };
    let tokens = max_tokens.min(certain.max(RESERVED_TOKENS));
    let described = tokens + if options.scores_prompt { prompt } else { 0 };
    Event::COST + tokens * TOKEN + described * descriptions(options) * (Token::COST + ENCODED)
}
