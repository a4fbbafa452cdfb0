//! A lone SentencePiece model, such as `tokenizer.model`, converted as transformers converts it.

use std::{collections::HashSet, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use berth_core::{
    error::{Error, Result},
    units::Size,
};
use prost::Message;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, ModelWrapper,
    models::{
        bpe::{BPE, Vocab},
        unigram::Unigram,
    },
};

use super::{
    class::Class,
    config::TokenizerConfig,
    marian,
    parts::{HOW_TO_SAVE, Parts, metaspace, replace, split, unmark_spaces},
};
use crate::json_file::read_up_to;

const MAX_FILE: Size = Size(64 << 20);
const UNIGRAM: i32 = 1;
/// The kinds of piece, which GGUF files number in the same way.
pub const NORMAL: i32 = 1;
pub const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
pub const UNUSED: i32 = 5;

/// The fields of `sentencepiece_model.proto` that encoding depends on.
#[derive(Message)]
pub struct Proto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, required, tag = "1")]
    text: String,
    #[prost(float, required, tag = "2")]
    score: f32,
    #[prost(int32, required, tag = "3", default = "1")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, required, tag = "3", default = "1")]
    model_type: i32,
    #[prost(bool, required, tag = "35")]
    byte_fallback: bool,
    #[prost(int32, required, tag = "40")]
    unk_id: i32,
    #[prost(int32, required, tag = "41", default = "1")]
    bos_id: i32,
    #[prost(int32, required, tag = "42", default = "2")]
    eos_id: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", required, tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    add_dummy_prefix: bool,
    #[prost(bool, required, tag = "4", default = "true")]
    remove_extra_whitespaces: bool,
    #[prost(bool, required, tag = "5", default = "true")]
    escape_whitespaces: bool,
}

/// Each way of making a piece of two others, in the order of the pieces or else of their scores.
pub fn merges_of(pieces: &[(&str, f32)], is_by_score: bool) -> Vec<(String, String)> {
    let known = HashSet::<&str>::from_iter(pieces.iter().map(|piece| piece.0));
    let mut merges = Vec::new();
    for &(text, score) in pieces {
        let halves = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        let halves = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
        merges.extend(halves.map(|(left, right)| (score, left, right)));
    }
    if is_by_score {
        merges.sort_by(|(first, ..), (second, ..)| second.total_cmp(first));
    }
    merges.into_iter().map(|(_, left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// What T5 has after its pieces, in the other order.
fn sentinels(
    class: Class,
    config: &TokenizerConfig,
) -> Result<impl DoubleEndedIterator<Item = String>> {
    let count: u16 = if class == Class::T5 { config.file.or("extra_ids", 100)? } else { 0 };
    Ok((0..count).map(|index| format!("<extra_id_{index}>")))
}

impl Proto {
    pub fn read(path: &Path) -> Result<Self> {
        let proto = Self::decode(&read_up_to(path, MAX_FILE)?[..]).ok();
        proto.filter(|proto| proto.pieces.len() > 3).ok_or_else(|| {
            Error::bad_file(path, "it is not a SentencePiece model, and there is no tokenizer.json")
                .advise(HOW_TO_SAVE)
        })
    }

    /// By role.
    pub fn special_tokens(&self) -> Vec<(String, AddedToken)> {
        let Trainer { bos_id, eos_id, unk_id, .. } = self.trainer;
        let named = [("bos_token", bos_id), ("eos_token", eos_id), ("unk_token", unk_id)];
        let token = |(role, id): (&str, i32)| {
            Some((role.to_owned(), AddedToken::from(&self.pieces.get(id as usize)?.text, true)))
        };
        named.into_iter().filter_map(token).collect()
    }

    fn of_kind(&self, kind: i32) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter(move |piece| piece.kind == kind).map(|piece| &piece.text[..])
    }

    /// Each way to make a piece of two others. A class ranks them by id, and the plain one by score.
    fn merges(&self, is_plain: bool) -> Vec<(String, String)> {
        let pieces = self.pieces.iter().filter(|piece| !is_plain || piece.kind == NORMAL);
        merges_of(&Vec::from_iter(pieces.map(|piece| (&piece.text[..], piece.score))), is_plain)
    }

    fn model(&self, class: Class, config: &TokenizerConfig) -> tokenizers::Result<ModelWrapper> {
        let Trainer { model_type, byte_fallback, unk_id, .. } = self.trainer;
        let scored = self.pieces.iter().map(|piece| (piece.text.clone(), f64::from(piece.score)));
        if class == Class::XlmRoberta {
            // fairseq has its own first four, and the mask at the end.
            let own = |text: &str| (text.to_owned(), 0.0);
            let first = ["<s>", "<pad>", "</s>", "<unk>"].map(own);
            let all = first.into_iter().chain(scored.skip(3)).chain([own("<mask>")]);
            return Ok(Unigram::from(all.collect(), Some(3), false)?.into());
        }
        if class == Class::Marian {
            return marian::model(scored.collect(), config);
        }
        if let Class::Deberta | Class::Siglip | Class::T5 = class {
            let sentinels = sentinels(class, config)?.rev().map(|text| (text, 0.0));
            return Ok(Unigram::from(
                scored.chain(sentinels).collect(),
                Some(unk_id as usize),
                false,
            )?
            .into());
        }
        let is_plain = class == Class::Plain;
        if is_plain && model_type == UNIGRAM {
            return Ok(
                Unigram::from(scored.collect(), Some(unk_id as usize), byte_fallback)?.into()
            );
        }
        let merges = self.merges(is_plain);
        let mut vocabulary: Vocab = scored.map(|(text, _)| text).zip(0..).collect();
        // A checkpoint may have renamed the pieces that were kept for that.
        for (&id, token) in config.added.iter().filter(|_| is_plain) {
            let old = self.pieces.get(id as usize).filter(|piece| piece.kind != NORMAL);
            if let Some(old) = old.filter(|_| !vocabulary.contains_key(&token.content)) {
                vocabulary.remove(&old.text);
                vocabulary.insert(token.content.clone(), id);
            }
        }
        let mut builder = BPE::builder().vocab_and_merges(vocabulary, merges);
        if let Some(unknown) = self.pieces.get(unk_id as usize) {
            builder = builder.unk_token(unknown.text.clone());
        }
        let keeps_words = self.of_kind(USER_DEFINED).next().is_some();
        Ok(builder
            .fuse_unk(true)
            .byte_fallback(byte_fallback)
            .ignore_merges(keeps_words)
            .build()?
            .into())
    }

    fn table(&self) -> Option<Value> {
        let table =
            Some(&self.normalizer.precompiled_charsmap).filter(|table| !table.is_empty())?;
        Some(json!({"type": "Precompiled", "precompiled_charsmap": STANDARD.encode(table)}))
    }

    fn normalizer(&self, is_legacy: bool) -> Value {
        let mut steps = Vec::from_iter(self.table());
        if self.normalizer.remove_extra_whitespaces {
            steps.push(replace(json!({"Regex": r"\A +| +\z"}), ""));
            steps.push(replace(json!({"Regex": " {2,}"}), " "));
        }
        if self.normalizer.escape_whitespaces {
            steps.push(replace(json!({"String": " "}), "▁"));
        }
        if self.normalizer.add_dummy_prefix && is_legacy {
            steps.push(replace(json!({"Regex": r"\A▁"}), "▁▁"));
        }
        json!({"type": "Sequence", "normalizers": steps})
    }

    fn pre_tokenizer(&self, is_legacy: bool) -> Value {
        let scheme = if is_legacy { "always" } else { "first" };
        let mut steps =
            Vec::from_iter(self.normalizer.add_dummy_prefix.then(|| metaspace(scheme, false)));
        let mut words = Vec::from_iter(self.of_kind(USER_DEFINED));
        words.sort_by_key(|word| std::cmp::Reverse(word.chars().count()));
        let escaped = |word: &&str| {
            String::from_iter(word.chars().map(|letter| format!(r"\x{{{:x}}}", letter as u32)))
        };
        let pattern = Vec::from_iter(words.iter().map(escaped)).join("|");
        steps.extend((!words.is_empty()).then(|| split(json!({"Regex": pattern}), "Isolated")));
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

impl Parts {
    pub fn finish_sentencepiece(
        &mut self,
        proto: &Proto,
        class: Class,
        config: &TokenizerConfig,
    ) -> Result<()> {
        let path = self.sentencepiece.take().unwrap_or_default();
        self.model = proto.model(class, config).map_err(|error| Error::bad_file(&path, error))?;
        let is_legacy = config.file.or("legacy", true)?;
        self.normalizer = proto.normalizer(is_legacy);
        self.pre_tokenizer = proto.pre_tokenizer(is_legacy);
        self.decoder =
            unmark_spaces(proto.trainer.byte_fallback, proto.normalizer.add_dummy_prefix);
        let has_words = matches!(class, Class::Gemma | Class::Llama);
        let is_whole =
            |piece: &&Piece| piece.kind == CONTROL || (has_words && piece.kind == USER_DEFINED);
        let token =
            |piece: &Piece| AddedToken::from(&piece.text, piece.kind == CONTROL).normalized(false);
        self.control_tokens = proto.pieces.iter().filter(is_whole).map(token).collect();
        self.control_tokens
            .extend(sentinels(class, config)?.map(|text| AddedToken::from(text, true)));
        if class == Class::Marian {
            self.control_tokens.clear();
            self.added_tokens = marian::language_codes(config)?;
        }
        Ok(())
    }
}
