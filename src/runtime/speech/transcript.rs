//! A recording's text, as the pipeline gives it and as OpenAI does.

use std::io::Write;

use berth_checkpoint::decoder::{DecoderTokenizer, SpectrumSettings};
use berth_core::speech::Transcription;
use flate2::{Compression, write::ZlibEncoder};
use serde_json::{Map, Value, json};

use super::segments::Segment;

pub struct Transcript {
    pub windows: Vec<Window>,
    pub language: &'static str,
    pub is_translated: bool,
    pub samples: usize,
    pub settings: SpectrumSettings,
    pub first_timestamp: u32,
}

pub struct Window {
    /// Its first frame.
    pub start: usize,
    pub segments: Vec<Segment>,
    pub mean_logprob: Option<f32>,
}

impl Transcript {
    pub fn tokens(&self) -> usize {
        self.segments().map(|(_, segment)| segment.tokens.len()).sum()
    }

    fn segments(&self) -> impl Iterator<Item = (&Window, &Segment)> {
        self.windows
            .iter()
            .flat_map(|window| window.segments.iter().map(move |segment| (window, segment)))
    }

    fn seconds(&self, frames: usize) -> f64 {
        (frames * self.settings.hop) as f64 / self.settings.rate as f64
    }

    fn text_of(&self, segment: &Segment, tokenizer: &DecoderTokenizer) -> String {
        let words = segment.tokens.iter().copied().filter(|&id| id < self.first_timestamp);
        tokenizer.decode(&Vec::from_iter(words), false)
    }

    pub fn to_json(&self, asked: &Transcription, tokenizer: &DecoderTokenizer) -> Value {
        let texts =
            Vec::from_iter(self.segments().map(|(_, segment)| self.text_of(segment, tokenizer)));
        if asked.is_verbose { self.verbose(asked, &texts) } else { self.as_pipeline(asked, &texts) }
    }

    fn as_pipeline(&self, asked: &Transcription, texts: &[String]) -> Value {
        let whole = texts.concat();
        if !asked.has_timestamps {
            let chunks = json!([{"language": self.language, "text": whole}]);
            return if asked.names_language {
                json!({"text": whole, "chunks": chunks})
            } else {
                json!({"text": whole})
            };
        }
        let chunk = |((window, segment), text): ((&Window, &Segment), &String)| {
            let times =
                [Some(segment.start), segment.end].map(|at| Some(self.seconds(window.start + at?)));
            let language =
                asked.names_language.then(|| ("language".to_owned(), self.language.into()));
            let rest = [("timestamp".to_owned(), json!(times)), ("text".to_owned(), json!(text))];
            Value::from(Map::from_iter(language.into_iter().chain(rest)))
        };
        json!({"text": whole, "chunks": Vec::from_iter(self.segments().zip(texts).map(chunk))})
    }

    fn verbose(&self, asked: &Transcription, texts: &[String]) -> Value {
        let duration = self.samples as f64 / self.settings.rate as f64;
        let mut segments = Vec::new();
        for window in &self.windows {
            let said = texts[segments.len()..][..window.segments.len()].concat();
            let compression_ratio = compression_ratio(said.trim());
            for segment in &window.segments {
                let start = self.seconds(window.start + segment.start);
                let latest =
                    self.seconds(window.start + self.settings.window).min(duration).max(start);
                segments.push(json!({
                    "id": segments.len(),
                    "seek": window.start,
                    "start": start,
                    "end": segment.end.map_or(latest, |end| self.seconds(window.start + end)),
                    "text": texts[segments.len()],
                    "tokens": segment.tokens,
                    "temperature": asked.sampling.temperature.unwrap_or(0.0),
                    "avg_logprob": window.mean_logprob,
                    "compression_ratio": compression_ratio,
                    "no_speech_prob": null,
                }));
            }
        }
        json!({
            "task": if self.is_translated { "translate" } else { "transcribe" },
            "language": self.language,
            "duration": duration,
            "text": texts.concat().trim(),
            "segments": segments,
        })
    }
}

/// A high one shows that the model has repeated itself.
fn compression_ratio(text: &str) -> Option<f64> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).ok()?;
    Some(text.len() as f64 / encoder.finish().ok()?.len() as f64)
}
