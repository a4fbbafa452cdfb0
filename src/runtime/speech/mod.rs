//! Speech to text, with a generator: a recording goes through it one window after another.

mod segments;
mod spectrum;
mod transcript;

use std::sync::Arc;

use berth_checkpoint::decoder::{Opening, SpeechConfig};
use berth_codec::audio;
use berth_core::{
    bail,
    error::Result,
    generation::{self, Finish, Options, Prompt, SamplingParams},
    speech::Transcription,
    task::{Answer, Content, Item, Outputs, Request, Task, Work},
};
use futures_util::future::{BoxFuture, try_join_all};
use serde_json::{Value, json};
use spectrum::Spectrum;
use tokio::sync::OwnedSemaphorePermit;
use transcript::{Transcript, Window};

use crate::{
    Generator,
    service::{Adapter, Call, Services, TaskService},
};

/// A WAV file of two samples.
const EXAMPLE: &str = "UklGRigAAABXQVZFZm10IBAAAAABAAEAgD4AAAB9AAACABAAZGF0YQQAAAAAAAAA";

#[derive(Clone)]
pub struct Transcriber {
    generator: Arc<Generator>,
    config: Arc<SpeechConfig>,
    start_token: u32,
}

/// One recording on its way through the model.
struct Job {
    transcriber: Transcriber,
    call: Call,
    /// It keeps one place in the queue for all of its windows.
    place: Arc<OwnedSemaphorePermit>,
    spectrum: Spectrum,
    samples: usize,
}

impl Transcriber {
    pub fn new(generator: Generator, config: SpeechConfig) -> Self {
        let start_token = generator.start_token().unwrap_or_default();
        Self { generator: Arc::new(generator), config: Arc::new(config), start_token }
    }

    /// Runs a window of silence, under an adapter if one is given.
    pub async fn probe(&self, adapter: Option<Arc<Adapter>>) -> Result<()> {
        let spectrum = Spectrum::new(Vec::new(), self.config.spectrum)?.window(0)?;
        self.generator
            .probe_with(Prompt::Speech { spectrum, tokens: vec![self.start_token] }, adapter)
            .await
    }

    pub fn into_services(self) -> Services {
        let mut services = self.generator.description();
        let longest = &self.generator.context.settings.max_audio_duration;
        for (name, fact) in &mut services.info.facts {
            match *name {
                "input" => *fact = format!("recordings of up to {longest}"),
                "output" => *fact = "text, with timestamps if they are asked for".into(),
                _ => {}
            }
        }
        services.info.generates = None;
        Services { task: Some(Arc::new(self)), ..services }
    }

    /// What comes before a transcript's first token.
    fn context_of(&self, prompt: Option<&str>, adapter: Option<&Adapter>) -> Result<Vec<u32>> {
        let Some(prompt) = prompt.map(str::trim).filter(|prompt| !prompt.is_empty()) else {
            return Ok(Vec::new());
        };
        let (_, vocabulary, tokenizer) = self.generator.text_of(adapter);
        let ids = tokenizer.encode(&format!(" {prompt}"), false)?;
        if ids.iter().any(|&id| id >= self.config.timestamps.end_token || id as usize >= vocabulary)
        {
            bail!("the prompt spells a special token");
        }
        // Half of the model's length is left for the transcript.
        let kept = (self.generator.max_length() / 2).saturating_sub(1).min(ids.len());
        Ok([&[self.config.previous], &ids[ids.len() - kept..]].concat())
    }
}

impl Job {
    async fn run(
        self,
        asked: &Transcription,
        mut opening: Opening,
        mut tokens: Vec<u32>,
    ) -> Result<Transcript> {
        let Transcriber { generator, config, start_token } = &self.transcriber;
        self.call.memory.wait_for(self.spectrum.size_in_bytes()).await?;
        if opening.language.is_none() && !config.languages.is_empty() {
            let allowed = config.languages.iter().map(|(_, id)| *id).collect();
            let mut options = Options { n: 1, allowed, ..Options::default() };
            options.asked.max_tokens = Some(1);
            opening.language =
                self.generate(0, vec![*start_token], Arc::new(options)).await?.0.pop();
        }
        let frames = self.spectrum.frames();
        // Only its timestamps say where a window's last whole sentence has ended.
        let has_timestamps = asked.has_timestamps || frames > config.spectrum.window;
        let no_timestamps = (!has_timestamps).then_some(config.timestamps.first - 1);
        tokens.extend(
            [Some(*start_token), opening.language, opening.task, no_timestamps]
                .into_iter()
                .flatten(),
        );
        // For Whisper alone, transformers leaves the opening tokens out of max_length.
        let max_tokens = generator.default_length();
        let options = Arc::new(Options {
            dialect_defaults: SamplingParams { max_tokens, ..SamplingParams::default() },
            n: 1,
            asked: asked.sampling.clone(),
            seed: asked.seed,
            uses_checkpoint_defaults: true,
            timestamps: has_timestamps.then_some(config.timestamps),
            logprobs: (asked.is_verbose && asked.has_timestamps).then_some(0),
            ..Options::default()
        });
        let mut windows = Vec::new();
        let mut start = 0;
        while start < frames {
            let (said, mean_logprob) =
                self.generate(start, tokens.clone(), options.clone()).await?;
            let (segments, done) = segments::split(&said, config.timestamps.first);
            windows.push(Window { start, segments, mean_logprob });
            start += done.unwrap_or(config.spectrum.window);
        }
        Ok(Transcript {
            windows,
            language: config.language_name(opening.language),
            is_translated: config.translates(opening),
            samples: self.samples,
            settings: config.spectrum,
            first_timestamp: config.timestamps.first,
        })
    }

    /// The tokens of the window from this frame on, less its end token, and their mean log-probability.
    async fn generate(
        &self,
        start: usize,
        tokens: Vec<u32>,
        options: Arc<Options>,
    ) -> Result<(Vec<u32>, Option<f32>)> {
        let prompts = vec![Prompt::Speech { spectrum: self.spectrum.window(start)?, tokens }];
        let request = generation::Request { prompts, options };
        let call = Call { memory: self.call.memory.part(), ..self.call.clone() };
        let mut generation =
            self.transcriber.generator.submit(request, call, self.place.clone(), None)?;
        let mut ids = Vec::new();
        let mut total = Some(0.0);
        loop {
            let event = generation.next().await?;
            ids.push(event.id);
            total = total
                .zip(event.token.and_then(|token| token.logprob))
                .map(|(sum, logprob)| sum + logprob);
            if let Some(finish) = event.finish {
                let mean = total.map(|sum| sum / ids.len() as f32);
                ids.truncate(ids.len() - usize::from(finish == Finish::EndToken));
                return Ok((ids, mean));
            }
        }
    }
}

impl TaskService for Transcriber {
    fn task(&self, _: Option<&Adapter>) -> Task {
        Task::SpeechRecognition
    }

    fn begin(&self, request: Request, call: Call) -> Result<BoxFuture<'static, Result<Outputs>>> {
        let Request { items, first_index, options } = request;
        let Work::Transcribe(mut asked) = options.work.clone() else {
            bail!("this model only transcribes")
        };
        asked.has_timestamps |= self.config.always_has_timestamps;
        let opening = self.config.opening(asked.language.as_deref(), asked.translates)?;
        let context = self.context_of(asked.prompt.as_deref(), call.adapter.as_deref())?;
        let settings = self.config.spectrum;
        let jobs = Request::each(items, first_index, |item| {
            let Item::Media(media) = item else { bail!("this model takes recordings, not text") };
            let place = self.generator.take_place()?;
            let longest = &self.generator.context.settings.max_audio_duration;
            let sound = audio::decode(media.into_file()?, settings.rate, longest, &call.memory)?;
            let samples = sound.len();
            let spectrum = Spectrum::new(sound, settings)?;
            Ok(Job { transcriber: self.clone(), call: call.clone(), place, spectrum, samples })
        })?;
        let (.., tokenizer) = self.generator.text_of(call.adapter.as_deref());
        Ok(Box::pin(async move {
            let running = jobs.into_iter().map(|job| job.run(&asked, opening, context.clone()));
            let transcripts = try_join_all(running).await?;
            let size = 64 * transcripts.iter().map(Transcript::tokens).sum::<usize>();
            let finish = move || {
                let answer = |transcript: &Transcript| Answer {
                    content: Content::Json(transcript.to_json(&asked, &tokenizer)),
                    tokens: transcript.tokens(),
                };
                Ok(transcripts.iter().map(answer).collect())
            };
            Ok(Outputs { size, finish: Box::new(finish) })
        }))
    }

    fn example(&self, _: Option<&Adapter>) -> Option<(Vec<String>, Value)> {
        Some((vec![EXAMPLE.into()], json!({})))
    }
}
