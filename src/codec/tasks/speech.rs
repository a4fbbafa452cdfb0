//! The parameters of speech recognition, under the names that the pipeline and OpenAI give them.

use berth_core::{
    bail,
    error::Result,
    generation::{MAX_BEAMS, SamplingParams},
    speech::Transcription,
};
use serde_json::Value;

use crate::Fields;

/// Asks for OpenAI's `verbose_json`, in place of the pipeline's answer.
pub const VERBOSE: &str = "verbose_json";
/// Only its last few hundred tokens count.
const MAX_PROMPT: usize = 64 << 10;

pub fn read(fields: &mut Fields) -> Result<Transcription> {
    fields.open("generate_kwargs")?;
    if fields.peek("return_timestamps").is_some_and(|unit| unit == "word" || unit == "char") {
        bail!("timestamps are for segments; those of words are not supported");
    }
    let prompt = fields.take::<String>("prompt")?;
    if prompt.as_ref().is_some_and(|prompt| prompt.len() > MAX_PROMPT) {
        bail!("prompt has at most {MAX_PROMPT} bytes");
    }
    let temperature = fields.number("temperature", 0.0..=2.0)?.map(|number| number as f32);
    let is_sampled = temperature.is_some_and(|temperature| temperature > 0.0);
    // Whisper samples by its temperature alone.
    fields.take::<Value>("do_sample")?;
    let beams = fields.count(&["num_beams"], 1, MAX_BEAMS)?;
    Ok(Transcription {
        language: fields.take::<String>("language")?.filter(|language| !language.is_empty()),
        translates: match fields.take::<String>("task")?.as_deref() {
            None => None,
            Some("transcribe") => Some(false),
            Some("translate") => Some(true),
            Some(_) => bail!("task is transcribe or translate"),
        },
        prompt,
        has_timestamps: fields.switch("return_timestamps", false)?,
        names_language: fields.switch("return_language", false)?,
        is_verbose: fields.switch(VERBOSE, false)?,
        sampling: SamplingParams {
            sample: Some(is_sampled),
            temperature,
            beams: beams.filter(|_| !is_sampled),
            max_tokens: fields.count(&["max_new_tokens", "max_completion_tokens"], 1, 1 << 24)?,
            ..SamplingParams::default()
        },
        seed: fields.take("seed")?,
    })
}
