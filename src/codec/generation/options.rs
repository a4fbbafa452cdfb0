//! The parameters of sampling and stopping. Each dialect takes the others' names for them too.

use std::{collections::BTreeMap, time::Duration};

use berth_core::{
    bad_input, bail,
    error::{Error, Result, quoted},
    generation::{Options, SamplingParams, Truncate},
    generation_keys::is_empty,
};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{constraint, search};
use crate::Fields;

pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_N: usize = 128;
const MAX_BIASES: usize = 4096;
const MAX_STOPS: usize = 64;
const MAX_STOP_LENGTH: usize = 1024;
const MAX_COUNT: usize = u32::MAX as usize;

pub fn read(fields: &mut Fields) -> Result<Options> {
    let own_stops = fields.has("stop_strings").then(|| "stop_strings".to_owned());
    let stop_strings: Vec<String> = fields.list("stop_strings")?;
    let mut float =
        |name, range| Ok::<_, Error>(fields.number(name, range)?.map(|number| number as f32));
    let mut options = Options {
        presence_penalty: float("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        frequency_penalty: float("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        asked: SamplingParams {
            temperature: float("temperature", 0.0..=100.0)?,
            top_p: float("top_p", 0.0..=1.0)?,
            min_p: float("min_p", 0.0..=1.0)?,
            repetition_penalty: float("repetition_penalty", 0.01..=100.0)?,
            top_k: float("top_k", -1.0..=MAX_COUNT as f64)?.map(|count| count as usize),
            max_tokens: fields.count(
                &["max_completion_tokens", "max_new_tokens", "max_tokens"],
                1,
                MAX_COUNT,
            )?,
            sample: fields.take("do_sample")?,
            ..SamplingParams::default()
        },
        max_total: fields.count(&["max_length"], 2, MAX_COUNT)?,
        n: fields.count(&["n", "num_return_sequences"], 1, MAX_N)?.unwrap_or(1),
        min_tokens: fields.count(&["min_new_tokens", "min_tokens"], 0, MAX_COUNT)?,
        max_time: fields.number("max_time", 0.0..=1e9)?.map(Duration::from_secs_f64),
        truncate: read_truncate(fields)?,
        keeps_start: match fields.take::<String>("truncation_side")?.as_deref() {
            None | Some("left") => false,
            Some("right") => true,
            Some(_) => bail!("truncation_side is left or right"),
        },
        truncates_source: fields
            .take::<Value>("truncation")?
            .is_some_and(|how| !is_empty(&how) && how != "do_not_truncate"),
        prefix: search::unless_off(fields, "prefix", Fields::take)?.unwrap_or_default(),
        // Its ids take the place of the model's own.
        ignores_end_token: fields.flag("ignore_eos")?
            | fields.flag("ignore_eos_token")?
            | fields.has("eos_token_id"),
        stop_tokens: [fields.list("stop_token_ids")?, fields.list("eos_token_id")?].concat(),
        stop: [fields.list("stop")?, fields.list("stop_sequences")?, stop_strings.clone()].concat(),
        stop_strings,
        switched_off: Vec::from_iter(own_stops),
        keeps_stop: fields.flag("include_stop_str_in_output")?,
        keeps_special_tokens: fields.take("skip_special_tokens")? == Some(false),
        adds_special_tokens: fields.take("add_special_tokens")?,
        ..Options::default()
    };
    search::read(fields, &mut options)?;
    options.guidance.constraint = constraint::read(fields)?;
    if let Some(seed) = fields.take::<serde_json::Number>("seed")? {
        let whole = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        options.seed = Some(whole.ok_or_else(|| bad_input!("seed must be a whole number"))?);
    }
    if let Some(salt) = fields.take::<String>("cache_salt")? {
        options.salt = Sha256::digest(salt).into();
    }
    options.stop.retain(|stop| !stop.is_empty());
    options.stop_strings.retain(|stop| !stop.is_empty());
    if options.stop.len().max(options.stop_tokens.len()) > MAX_STOPS
        || options.stop.iter().any(|stop| stop.len() > MAX_STOP_LENGTH)
    {
        bail!("stop takes at most {MAX_STOPS} sequences of {MAX_STOP_LENGTH} bytes");
    }
    for (id, bias) in fields.take::<BTreeMap<String, f32>>("logit_bias")?.unwrap_or_default() {
        let entry = id.parse().ok().zip(Some(bias).filter(|bias| bias.abs() <= 100.0));
        let Some(entry) = entry else {
            bail!(
                "logit_bias maps token ids to numbers from -100 to 100, but maps {} to {bias}",
                quoted(&id)
            );
        };
        options.logit_bias.push(entry);
    }
    if options.logit_bias.len() > MAX_BIASES {
        bail!("logit_bias takes at most {MAX_BIASES} tokens");
    }
    Ok(options)
}

fn read_truncate(fields: &mut Fields) -> Result<Option<Truncate>> {
    let to_fit = fields.take_if("truncate_prompt_tokens", -1).then_some(Truncate::ToFit);
    let count = fields.count(&["truncate", "truncate_prompt_tokens"], 1, MAX_COUNT)?;
    Ok(count.map(Truncate::To).or(to_fit))
}

/// Whether the request sets something that only sampling uses.
pub fn shapes_sampling(asked: &SamplingParams) -> bool {
    asked.temperature.is_some()
        || asked.top_p.is_some_and(|share| share < 1.0)
        || asked.top_k.is_some_and(|count| count > 0)
        || asked.min_p.is_some_and(|share| share > 0.0)
}
