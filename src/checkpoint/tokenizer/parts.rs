//! The parts of a tokenizer that its vocabulary's files give.

use std::path::{Path, PathBuf};

use berth_core::error::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Tokenizer,
};

use crate::json_file::{JsonFile, read_json, read_text};

pub const HOW_TO_SAVE: &str = "AutoTokenizer.from_pretrained(…).save_pretrained(FOLDER) writes it";

/// In order of preference.
const FILES: [&str; 8] = [
    "tokenizer.json",
    "source.spm",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "spiece.model",
];

#[derive(Deserialize, Clone)]
pub struct NumberedToken {
    pub id: u32,
    #[serde(flatten)]
    pub token: AddedToken,
}

/// As `tokenizer.json` has them. The small ones stay JSON, in which a class describes its own.
#[derive(Deserialize)]
pub struct Parts {
    pub model: ModelWrapper,
    #[serde(default)]
    pub added_tokens: Vec<NumberedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    pub post_processor: Value,
    #[serde(default)]
    pub decoder: Value,
    /// Left over from training. Only its side is used, since it would cut prompts unseen.
    #[serde(default)]
    pub truncation: Value,
    /// It is from `tokenizer.json`.
    #[serde(skip)]
    pub is_complete: bool,
    /// The model is empty until its class is known, since classes read this file differently.
    #[serde(skip)]
    pub sentencepiece: Option<PathBuf>,
    /// What a SentencePiece model keeps whole.
    #[serde(skip)]
    pub control_tokens: Vec<AddedToken>,
}

impl Parts {
    pub fn file_in(folder: &Path) -> Option<PathBuf> {
        FILES.into_iter().map(|name| folder.join(name)).find(|path| path.exists())
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let missing =
            || Error::bad_file(&folder.join(FILES[0]), "it is missing").advise(HOW_TO_SAVE);
        let path = Self::file_in(folder).ok_or_else(missing)?;
        if path.ends_with("tokenizer.json") {
            return Ok(Self { is_complete: true, ..read_json(&path)? });
        }
        let mut sentencepiece = None;
        let model = if path.ends_with("vocab.json") {
            let merges = read_text(&folder.join("merges.txt"))?;
            let merges =
                merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
            json!({"type": "BPE", "vocab": JsonFile::read(&path)?.fields, "merges": Vec::from_iter(merges)})
        } else if path.ends_with("vocab.txt") {
            let text = read_text(&path)?;
            let pieces = text.lines().zip(0..).map(|(piece, id)| (piece.to_owned(), json!(id)));
            json!({
                "type": "WordPiece",
                "vocab": Map::from_iter(pieces),
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            })
        } else {
            sentencepiece = Some(path.clone());
            json!({"type": "BPE", "vocab": {}, "merges": []})
        };
        let parts =
            from_json(&json!({"model": model})).map_err(|error| Error::bad_file(&path, error))?;
        Ok(Self { sentencepiece, ..parts })
    }

    /// The step of its normalizer that is SentencePiece's map of characters.
    pub fn character_table(&self) -> Option<Value> {
        let steps = self.normalizer["normalizers"].as_array().into_iter().flatten();
        steps.chain([&self.normalizer]).find(|step| step["type"] == "Precompiled").cloned()
    }

    pub fn assemble(self) -> tokenizers::Result<Tokenizer> {
        let mut tokenizer = Tokenizer::new(self.model);
        tokenizer
            .with_normalizer(from_json::<Option<NormalizerWrapper>>(&self.normalizer)?)?
            .with_pre_tokenizer(from_json::<Option<PreTokenizerWrapper>>(&self.pre_tokenizer)?)
            .with_post_processor(from_json::<Option<PostProcessorWrapper>>(&self.post_processor)?)
            .with_decoder(from_json::<Option<DecoderWrapper>>(&self.decoder)?);
        Ok(tokenizer)
    }
}

/// Through text, since some of these types borrow from their input.
pub fn from_json<T: serde::de::DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    serde_json::from_str(&value.to_string())
}

pub fn replace(pattern: Value, content: &str) -> Value {
    json!({"type": "Replace", "pattern": pattern, "content": content})
}

pub fn split(pattern: Value, behavior: &str) -> Value {
    json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false})
}

pub fn metaspace(prepend_scheme: &str, splits: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": splits})
}

/// The decoder of pieces that mark a space with `▁`.
pub fn unmark_spaces(has_bytes: bool, strips_first: bool) -> Value {
    let mut steps = vec![replace(json!({"String": "▁"}), " ")];
    steps.extend(has_bytes.then(|| json!({"type": "ByteFallback"})));
    steps.push(json!({"type": "Fuse"}));
    steps.extend(
        strips_first.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})),
    );
    json!({"type": "Sequence", "decoders": steps})
}
