//! OpenAI's transcriptions and translations.

use berth_core::{
    bad_input, bail,
    error::{Error, Result},
    task::{Answer, Content},
};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::{
    Fields,
    tasks::{Answers, Inputs, Purpose, form, speech::VERBOSE},
};

/// A form has only text, and these stay text.
const TEXTS: [&str; 3] = ["language", "model", "prompt"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplyFormat {
    Json,
    VerboseJson,
    Text,
    Srt,
    Vtt,
    /// The whole text comes in one event.
    Events,
}

pub fn decode(body: Bytes, content_type: &str, translates: bool) -> Result<(Inputs, ReplyFormat)> {
    if !content_type.to_lowercase().starts_with("multipart/form-data") {
        bail!("the body is multipart/form-data, with the recording as its file");
    }
    let form::Form { files: items, others: form } = form::read(body, content_type)?;
    if items.len() != 1 {
        bail!("the form has {} files, and needs one", items.len());
    }
    let mut given = Map::new();
    for (name, text) in form {
        match name.trim_end_matches("[]") {
            "timestamp_granularities" if text == "segment" => {}
            "timestamp_granularities" => {
                bail!("timestamps are for segments; those of words are not supported")
            }
            "include" | "known_speaker_names" => bail!("{name} is not supported"),
            known if TEXTS.contains(&known) => _ = given.insert(name, text.into()),
            _ => _ = given.insert(name, form::as_parameter(&text)),
        }
    }
    let mut fields = Fields::of(given.into())?;
    let is_streamed = fields.switch("stream", false)?;
    let format = match fields.take::<String>("response_format")?.as_deref() {
        None | Some("json" | "text") if is_streamed => ReplyFormat::Events,
        _ if is_streamed => bail!("a stream has the response_format json or text"),
        None | Some("json") => ReplyFormat::Json,
        Some("verbose_json") => ReplyFormat::VerboseJson,
        Some("text") => ReplyFormat::Text,
        Some("srt") => ReplyFormat::Srt,
        Some("vtt") => ReplyFormat::Vtt,
        Some(_) => bail!("response_format is json, verbose_json, text, srt or vtt"),
    };
    let has_timestamps =
        matches!(format, ReplyFormat::VerboseJson | ReplyFormat::Srt | ReplyFormat::Vtt);
    let task = if translates { "translate" } else { "transcribe" };
    fields.add(json!({VERBOSE: true, "return_timestamps": has_timestamps, "task": task}))?;
    Ok((Inputs::new(items, false, fields, Purpose::Transcription)?, format))
}

impl ReplyFormat {
    /// With its media type.
    pub fn encode(self, mut answers: Answers) -> Result<(&'static str, Vec<u8>)> {
        const JSON: &str = "application/json";
        const PLAIN: &str = "text/plain; charset=utf-8";
        let Some((_, Answer { content: Content::Json(mut whole), .. })) = answers.pop() else {
            return Err(Error::dropped());
        };
        let usage = json!({"type": "duration", "seconds": whole["duration"].as_f64().map(|seconds| seconds.ceil() as u64)});
        let text = whole["text"].as_str().ok_or_else(|| bad_input!("the model gave no text"))?;
        let (media_type, body) = match self {
            Self::Json => (JSON, json!({"text": text, "usage": usage}).to_string()),
            Self::VerboseJson => {
                whole["usage"] = usage;
                (JSON, whole.to_string())
            }
            Self::Text => (PLAIN, format!("{text}\n")),
            Self::Srt => (PLAIN, self.subtitles(&whole)),
            Self::Vtt => ("text/vtt; charset=utf-8", self.subtitles(&whole)),
            Self::Events => {
                let delta = json!({"type": "transcript.text.delta", "delta": text});
                let done = json!({"type": "transcript.text.done", "text": text});
                ("text/event-stream", format!("data: {delta}\n\ndata: {done}\n\ndata: [DONE]\n\n"))
            }
        };
        Ok((media_type, body.into_bytes()))
    }

    fn subtitles(self, whole: &Value) -> String {
        let is_vtt = self == Self::Vtt;
        let clock = |seconds: &Value| {
            let all = (1000.0 * seconds.as_f64().unwrap_or(0.0)).round() as u64;
            let point = if is_vtt { '.' } else { ',' };
            format!(
                "{:02}:{:02}:{:02}{point}{:03}",
                all / 3_600_000,
                all / 60_000 % 60,
                all / 1000 % 60,
                all % 1000
            )
        };
        let mut file = String::from(if is_vtt { "WEBVTT\n\n" } else { "" });
        let segments = whole["segments"].as_array().into_iter().flatten();
        let spoken =
            segments.filter_map(|segment| Some((segment, segment["text"].as_str()?.trim())));
        for (number, (segment, text)) in (1..).zip(spoken.filter(|(_, text)| !text.is_empty())) {
            // A blank line or an arrow would end the cue, and WebVTT has markup.
            let mut line = Vec::from_iter(text.split_whitespace()).join(" ").replace("-->", "-- >");
            if is_vtt {
                line = line.replace('&', "&amp;").replace('<', "&lt;");
            } else {
                file += &format!("{number}\n");
            }
            file +=
                &format!("{} --> {}\n{line}\n\n", clock(&segment["start"]), clock(&segment["end"]));
        }
        file
    }
}
