//! `generation_config.json`. Each of its keys is honoured, known to be harmless, or reported.

use std::{path::Path, sync::Arc};

use berth_core::{
    error::{Result, listed},
    generation::{EarlyStopping, RuleChanges, SamplingParams},
    generation_keys::{self, Effect},
    words::is_among,
};
use serde::Deserialize;

use super::speech;
use crate::json_file::JsonFile;

const HONOURED: &str = "bad_words_ids begin_suppress_tokens do_sample early_stopping eos_token_id \
    forced_bos_token_id forced_eos_token_id length_penalty max_length max_new_tokens min_length \
    min_new_tokens min_p no_repeat_ngram_size num_beams renormalize_logits repetition_penalty \
    sequence_bias stop_strings suppress_tokens temperature top_k top_p";

pub struct GenerationConfig {
    pub defaults: SamplingParams,
    /// Of a prompt with its answer.
    pub max_total: Option<usize>,
    pub rules: Arc<Rules>,
    /// The keys with which transformers would answer otherwise than berth can.
    pub unmet: Vec<(String, Effect)>,
}

/// Which tokens may follow which, and where an answer ends.
#[derive(Default, Clone)]
pub struct Rules {
    pub min_tokens: usize,
    /// With the prompt.
    pub min_total: usize,
    pub stop_strings: Vec<String>,
    /// Each is for the last of its tokens, after the others.
    pub biases: Vec<(Vec<u32>, f32)>,
    pub bad_words: Vec<Vec<u32>>,
    pub suppressed: Vec<u32>,
    pub suppressed_first: Vec<u32>,
    /// No run of this many tokens comes twice. Zero is off.
    pub ngram_size: usize,
    /// After a prompt of one token.
    pub forced_second: Vec<u32>,
    /// At the limit of an answer's length.
    pub forced_last: Vec<u32>,
    /// A beam's scores are made log-probabilities again, after all of these.
    pub renormalises: bool,
}

fn one_or_many<T: serde::de::DeserializeOwned>(file: &JsonFile, key: &str) -> Result<Vec<T>> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Given<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(match file.or(key, Given::Many(Vec::new()))? {
        Given::One(one) => vec![one],
        Given::Many(many) => many,
    })
}

/// Without the file, transformers looks for the same keys in `model`, its `config.json`.
pub fn file_in(folder: &Path, model: &JsonFile) -> Result<JsonFile> {
    let path = folder.join("generation_config.json");
    if !path.exists() {
        return Ok(model.clone());
    }
    let file = JsonFile::read(&path)?;
    let null = serde_json::Value::Null;
    file.warn_of_others(|key| {
        is_among(key, &[HONOURED, speech::KEYS]) || generation_keys::effect(key, &null).is_some()
    });
    Ok(file)
}

impl GenerationConfig {
    pub(super) fn read(file: &JsonFile, vocabulary: usize) -> Result<Self> {
        let others = file.fields.iter().filter(|(key, _)| !is_among(key, &[HONOURED]));
        let effects = others
            .filter_map(|(key, value)| Some((key.clone(), generation_keys::effect(key, value)?)));
        let unmet = Vec::from_iter(effects.filter(|(_, effect)| *effect != Effect::None));
        if !unmet.is_empty() {
            tracing::warn!(
                "{} in {} has no effect, as in vLLM; in the huggingface format, a request must switch it off",
                listed(unmet.iter().map(|(key, _)| key)),
                file.path.display()
            );
        }
        let early_stopping = file.get("early_stopping")?.map(EarlyStopping::read).transpose();
        Ok(Self {
            defaults: SamplingParams {
                sample: file.get("do_sample")?,
                temperature: file.get("temperature")?,
                top_k: file.get::<i64>("top_k")?.map(|count| count.max(0) as usize),
                top_p: file.get("top_p")?,
                min_p: file.get("min_p")?,
                repetition_penalty: file.get("repetition_penalty")?,
                max_tokens: file.get("max_new_tokens")?,
                beams: file.get("num_beams")?.filter(|&count| count > 1),
                length_penalty: file.get("length_penalty")?,
                early_stopping: early_stopping.map_err(|error| file.refuse(error))?,
            },
            // Older versions wrote their default of 20 into every file.
            max_total: file.get("max_length")?.filter(|&length| length != 20),
            rules: Rules::read(file, vocabulary)?.into(),
            unmet,
        })
    }
}

impl Rules {
    fn read(file: &JsonFile, vocabulary: usize) -> Result<Self> {
        let min_tokens = file.get("min_new_tokens")?;
        let mut rules = Self {
            min_total: if min_tokens.is_some() { 0 } else { file.or("min_length", 0)? },
            min_tokens: min_tokens.unwrap_or(0),
            stop_strings: one_or_many(file, "stop_strings")?,
            biases: file.or("sequence_bias", Vec::new())?,
            bad_words: file.or("bad_words_ids", Vec::new())?,
            suppressed: file.or("suppress_tokens", Vec::new())?,
            suppressed_first: file.or("begin_suppress_tokens", Vec::new())?,
            ngram_size: file.or("no_repeat_ngram_size", 0)?,
            forced_second: one_or_many(file, "forced_bos_token_id")?,
            forced_last: one_or_many(file, "forced_eos_token_id")?,
            renormalises: file.or("renormalize_logits", false)?,
        };
        // A token that the model lacks is never picked, so no rule is needed for it.
        let exists = |id: &u32| (*id as usize) < vocabulary;
        rules.biases.retain(|(ids, _)| ids.last().is_some_and(exists));
        rules.bad_words.retain(|ids| ids.last().is_some_and(exists));
        let Self { suppressed, suppressed_first, forced_second, forced_last, .. } = &mut rules;
        for ids in [suppressed, suppressed_first, forced_second, forced_last] {
            ids.retain(exists);
        }
        rules.stop_strings.retain(|stop| !stop.is_empty());
        Ok(rules)
    }

    /// With a request's changes, and without those that it has switched off by their keys.
    pub fn changed(&self, changes: &RuleChanges, switched_off: &[String]) -> Self {
        let mut rules = self.clone();
        let RuleChanges { ngram_size, min_total, bad_words, forced_second } = changes.clone();
        rules.ngram_size = ngram_size.unwrap_or(rules.ngram_size);
        rules.min_total = min_total.unwrap_or(rules.min_total);
        rules.bad_words = bad_words.unwrap_or(rules.bad_words);
        rules.forced_second = forced_second.map_or(rules.forced_second, |id| vec![id]);
        for key in switched_off {
            match key.as_str() {
                "sequence_bias" => rules.biases.clear(),
                "suppress_tokens" => rules.suppressed.clear(),
                "begin_suppress_tokens" => rules.suppressed_first.clear(),
                "stop_strings" => rules.stop_strings.clear(),
                _ => {}
            }
        }
        rules
    }
}
