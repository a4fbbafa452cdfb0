//! What Whisper's files say about its sound, and about the tokens that a transcript starts with.

use std::path::Path;

use berth_core::{
    bad_input, bail,
    error::{Result, quoted},
    generation::Timestamps,
    speech::languages,
};

use super::tokenizer::DecoderTokenizer;
use crate::{json_file::JsonFile, spec::Tower, vision::processor_in};

/// Those of `generation_config.json` that are Whisper's own.
pub const KEYS: &str = "alignment_heads is_multilingual lang_to_id language \
    max_initial_timestamp_index no_timestamps_token_id prev_sot_token_id return_timestamps task \
    task_to_id";

/// The English-only models have fewer.
const MULTILINGUAL_VOCABULARY: usize = 51865;
/// The tower makes one row of this many frames.
pub const FRAMES_PER_ROW: usize = 2;

/// How samples become a log-mel spectrum.
#[derive(Clone, Copy)]
pub struct SpectrumSettings {
    pub rate: usize,
    /// The samples of a frame, and those from one frame to the next.
    pub frame: usize,
    pub hop: usize,
    pub bands: usize,
    /// How many frames the tower takes.
    pub window: usize,
}

pub struct SpeechConfig {
    pub spectrum: SpectrumSettings,
    pub timestamps: Timestamps,
    pub always_has_timestamps: bool,
    /// Each code with its token. An English-only model has none.
    pub languages: Vec<(&'static str, u32)>,
    /// It comes before a prompt.
    pub previous: u32,
    /// The tokens that ask for a transcript, and for a translation.
    tasks: [u32; 2],
    usual: Opening,
    /// Older checkpoints' way to say the same, which counts only if nothing else does.
    forced: Opening,
}

/// The tokens after a transcript's first. A language that is missing has to be detected.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Opening {
    pub language: Option<u32>,
    pub task: Option<u32>,
}

impl SpeechConfig {
    /// Takes `forced_decoder_ids` out of `generation`.
    pub(super) fn read(
        folder: &Path,
        model: &JsonFile,
        generation: &mut JsonFile,
        tower: &Tower,
        text: &DecoderTokenizer,
    ) -> Result<Self> {
        let token = |name: &str| text.id_of(&format!("<|{name}|>"));
        let needed = |name| {
            token(name).ok_or_else(|| model.refuse(format_args!("its tokenizer lacks <|{name}|>")))
        };
        let is_multilingual = generation
            .or("is_multilingual", model.size("vocab_size")? >= MULTILINGUAL_VOCABULARY)?;
        let listed = generation.section(&["lang_to_id"])?.fields;
        let mut known = Vec::new();
        for (code, _) in languages().filter(|_| is_multilingual) {
            let is_listed = listed.is_empty() || listed.contains_key(&format!("<|{code}|>"));
            known.extend(token(code).filter(|_| is_listed).map(|id| (code, id)));
        }
        const FORCED: &str = "forced_decoder_ids";
        let forced: Vec<(usize, Option<u32>)> =
            generation.or(FORCED, model.or(FORCED, Vec::new())?)?;
        let forced_at =
            |place| forced.iter().find(|entry| entry.0 == place).and_then(|entry| entry.1);
        let tasks = [needed("transcribe")?, needed("translate")?];
        let mut config = Self {
            spectrum: read_spectrum(&processor_in(folder, "feature_extractor")?, model, tower)?,
            timestamps: Timestamps {
                first: needed("notimestamps")? + 1,
                latest_start: generation.get("max_initial_timestamp_index")?,
                end_token: needed("endoftext")?,
            },
            always_has_timestamps: generation.or("return_timestamps", false)?,
            forced: Opening {
                language: forced_at(1).filter(|id| known.iter().any(|(_, known)| known == id)),
                task: forced_at(2).filter(|id| tasks.contains(id)),
            },
            languages: known,
            previous: needed("startofprev")?,
            tasks,
            usual: Opening::default(),
        };
        let translates = generation.get::<String>("task")?.map(|task| task == "translate");
        let usual = config.asked(generation.get::<String>("language")?.as_deref(), translates);
        config.usual = usual.map_err(|error| generation.refuse(error))?;
        generation.fields.shift_remove(FORCED);
        Ok(config)
    }

    /// As transformers settles it, between a request and the checkpoint.
    pub fn opening(&self, language: Option<&str>, translates: Option<bool>) -> Result<Opening> {
        let asked = self.asked(language, translates)?;
        let language = asked.language.or(self.usual.language);
        let task = asked.task.or(self.usual.task).or(language.map(|_| self.tasks[0]));
        Ok(if task.is_none() { self.forced } else { Opening { language, task } })
    }

    fn asked(&self, language: Option<&str>, translates: Option<bool>) -> Result<Opening> {
        let code = language.map(code_of).transpose()?;
        if self.languages.is_empty() {
            if translates == Some(true) || code.is_some_and(|code| code != "en") {
                bail!("this model knows only English, and does not translate");
            }
            return Ok(Opening::default());
        }
        let token = |code| {
            let found = self.languages.iter().find(|(known, _)| *known == code);
            found
                .map(|(_, id)| *id)
                .ok_or_else(|| bad_input!("this model does not know the language {code}"))
        };
        let task = translates.map(|translates| self.tasks[usize::from(translates)]);
        Ok(Opening { language: code.map(token).transpose()?, task })
    }

    pub fn translates(&self, opening: Opening) -> bool {
        opening.task == Some(self.tasks[1])
    }

    pub fn language_name(&self, token: Option<u32>) -> &'static str {
        let code =
            self.languages.iter().find(|(_, id)| Some(*id) == token).map_or("en", |found| found.0);
        languages().find(|(known, _)| *known == code).map_or("", |(_, name)| name)
    }
}

/// Of a code, a name or a token.
fn code_of(language: &str) -> Result<&'static str> {
    let plain = language.trim_matches(['<', '|', '>']).to_lowercase();
    let found = languages().find(|&(code, name)| plain == code || plain == name);
    found.map(|(code, _)| code).ok_or_else(|| {
        bad_input!(
            "the language {} is not known; give a code or a name, such as fr or french",
            quoted(language)
        )
    })
}

fn read_spectrum(file: &JsonFile, model: &JsonFile, tower: &Tower) -> Result<SpectrumSettings> {
    file.refuse_other("dither", 0.0)?;
    file.refuse_other("padding_value", 0.0)?;
    file.refuse_other("sampling_rate", 16000)?;
    let settings = SpectrumSettings {
        rate: 16000,
        frame: file.size_or("n_fft", 400)?,
        hop: file.size_or("hop_length", 160)?,
        bands: file.size_or("feature_size", 80)?,
        window: FRAMES_PER_ROW * tower.max_length,
    };
    let samples = file.size_or("chunk_length", 30)? * settings.rate;
    if samples != settings.window * settings.hop
        || settings.bands != model.size_or("num_mel_bins", 80)?
        || !(2..=settings.rate).contains(&settings.frame)
    {
        return Err(file.refuse(
            "its chunk_length, hop_length, n_fft and feature_size do not fit config.json",
        ));
    }
    Ok(settings)
}
