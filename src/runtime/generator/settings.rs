//! What a request asks for, together with what its checkpoint's `generation_config.json` does.

use std::sync::Arc;

use berth_checkpoint::decoder::{DecoderTokenizer, GenerationConfig, Rules};
use berth_core::{
    bad_input, bail,
    error::Result,
    generation::{Options, Prompt, SamplingParams},
    generation_keys::Effect,
};

use super::{rules::TokenRules, sampler};

pub struct Settings {
    pub chosen: SamplingParams,
    /// Of a prompt with its answer, where nothing else limits the answer.
    pub max_total: Option<usize>,
    pub end_tokens: Vec<u32>,
    pub rules: TokenRules,
    pub stop_strings: Vec<String>,
}

impl Settings {
    pub fn new(
        options: &Options,
        prompts: &[Prompt],
        config: &GenerationConfig,
        text: &DecoderTokenizer,
        vocabulary: usize,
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
        let rules = if options.switched_off.is_empty() {
            config.rules.clone()
        } else {
            Arc::new(Rules::without(&config.rules, &options.switched_off))
        };
        Ok(Self {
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
            },
            end_tokens,
        })
    }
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
