//! What a request asks for, together with what its checkpoint's `generation_config.json` does.

use std::sync::Arc;

use berth_checkpoint::decoder::{DecoderTokenizer, GenerationConfig};
use berth_core::{
    bad_input, bail,
    error::Result,
    generation::{EarlyStopping, MAX_BEAMS, Options, Prompt, RuleChanges, SamplingParams},
    generation_keys::Effect,
};

use super::{rules::TokenRules, sampler, search::SearchSettings};

pub struct Settings {
    pub chosen: SamplingParams,
    /// Of a prompt with its answer, where nothing else limits the answer.
    pub max_total: Option<usize>,
    pub end_tokens: Vec<u32>,
    pub rules: TokenRules,
    pub stop_strings: Vec<String>,
    pub search: Option<SearchSettings>,
}

impl Settings {
    pub fn new(
        options: &Options,
        prompts: &[Prompt],
        config: &GenerationConfig,
        text: &DecoderTokenizer,
        vocabulary: usize,
        has_source: bool,
    ) -> Result<Self> {
        let mut chosen = options.asked.clone();
        if options.uses_checkpoint_defaults {
            chosen = chosen.or(&config.defaults);
        }
        let max_total =
            config.max_total.filter(|_| options.is_as_transformers && chosen.max_tokens.is_none());
        let chosen = chosen.or(&options.dialect_defaults);
        refuse_unmet(options, config, sampler::is_random(&chosen))?;

        let end_tokens = end_tokens(options, prompts, text);
        let rules = if options.switched_off.is_empty() && options.rules == RuleChanges::default() {
            config.rules.clone()
        } else {
            Arc::new(config.rules.changed(&options.rules, &options.switched_off))
        };
        let mut allowed = options.allowed.clone();
        allowed.sort_unstable();
        Ok(Self {
            search: search(options, &chosen, end_tokens.len(), has_source)?,
            chosen,
            max_total,
            stop_strings: [&options.stop_strings[..], &rules.stop_strings].concat(),
            rules: TokenRules {
                min_tokens: options.min_tokens.unwrap_or(rules.min_tokens),
                end_tokens: end_tokens
                    .iter()
                    .copied()
                    .filter(|&id| (id as usize) < vocabulary)
                    .collect(),
                vocabulary,
                rules,
                allowed,
                timestamps: options.timestamps,
            },
            end_tokens,
        })
    }
}

/// Outside transformers' own format, a checkpoint's beams count only for a plain, greedy answer of
/// an encoder-decoder model.
fn search(
    options: &Options,
    chosen: &SamplingParams,
    end_tokens: usize,
    has_source: bool,
) -> Result<Option<SearchSettings>> {
    let conflicts = [
        (options.guidance.has_grammar(), "a schema or tools"),
        (options.scores_prompt, "the prompt's log-probabilities"),
    ];
    let conflict = conflicts.into_iter().find_map(|(has, what)| has.then_some(what));
    let is_asked = options.asked.beams.is_some() || options.is_as_transformers;
    let is_usual =
        has_source && !sampler::is_random(chosen) && conflict.is_none() && options.n == 1;
    let Some(width @ 2..) = chosen.beams.filter(|_| is_asked || is_usual) else { return Ok(None) };
    if let Some(what) = conflict {
        bail!("num_beams is {width}, and beam search cannot be used with {what}");
    }
    if width > MAX_BEAMS || options.n > width {
        bail!(
            "num_beams is {width}, and must be from the number of answers, {}, to {MAX_BEAMS}",
            options.n
        );
    }
    Ok(Some(SearchSettings {
        width,
        length_penalty: chosen.length_penalty.unwrap_or(1.0),
        early_stopping: chosen.early_stopping.unwrap_or(EarlyStopping::Unlikely),
        candidates: width * (1 + end_tokens.max(1)),
    }))
}

fn refuse_unmet(options: &Options, config: &GenerationConfig, is_sampled: bool) -> Result<()> {
    if let Some(key) = options.unmet_if_sampled.as_ref().filter(|_| is_sampled) {
        bail!("{key} is not supported");
    }
    let matters = |(key, effect): &&(String, Effect)| {
        options.is_as_transformers
            && (is_sampled || *effect == Effect::All)
            && !options.switched_off.contains(key)
    };
    let Some((key, _)) = config.unmet.iter().find(matters) else { return Ok(()) };
    Err(bad_input!("{key} in the model's generation_config.json is not supported").advise(
        "switch it off in the request's parameters, take it out of the file, or set --pipeline",
    ))
}

fn end_tokens(options: &Options, prompts: &[Prompt], text: &DecoderTokenizer) -> Vec<u32> {
    let mut ids = options.stop_tokens.clone();
    if !options.ignores_end_token {
        ids.extend(&text.end_tokens);
        // A base model's file often lacks the token that its fine-tune's template ends turns with.
        let has_chat = prompts.iter().any(|prompt| matches!(prompt, Prompt::Chat(_)));
        ids.extend(text.named_end_token().filter(|_| has_chat));
    }
    // The text never has these, so it cannot be searched for them.
    if !options.keeps_special_tokens {
        ids.extend(options.stop.iter().filter_map(|stop| text.special_id(stop)));
    }
    ids
}
