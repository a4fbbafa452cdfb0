//! The tokenizer in a GGUF file. It has the vocabulary, and only a name for how text is cut.

use berth_core::error::{Result, listed};
use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer, models::bpe::BPE};

use super::{
    class::{QWEN_WORDS, QWEN3_5_WORDS, between},
    config::SpecialTokens,
    parts::{Parts, from_json, replace, split, unmark_spaces},
    sentencepiece::{CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, merges_of},
};
use crate::json_file::JsonFile;

const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// One way of cutting text before its bytes are merged.
struct Cutting {
    names: &'static [&'static str],
    patterns: &'static [&'static str],
    /// A word that is in the vocabulary is taken whole, and a text starts with the first token.
    is_like_llama3: bool,
    composes_accents: bool,
}

const fn cutting(names: &'static [&'static str], patterns: &'static [&'static str]) -> Cutting {
    Cutting { names, patterns, is_like_llama3: false, composes_accents: false }
}

const CUTTINGS: [Cutting; 10] = [
    Cutting {
        is_like_llama3: true,
        ..cutting(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3_WORDS])
    },
    Cutting { is_like_llama3: true, ..cutting(&["tekken"], &[TEKKEN_WORDS]) },
    Cutting { composes_accents: true, ..cutting(&["qwen2", "deepseek-r1-qwen"], &[QWEN_WORDS]) },
    Cutting { composes_accents: true, ..cutting(&["olmo"], &[GPT2_WORDS]) },
    Cutting { composes_accents: true, ..cutting(&["qwen35"], &[QWEN3_5_WORDS]) },
    cutting(&["bloom"], &[r" ?[^(\s|.,!?…。，、।۔،)]+"]),
    cutting(&["dbrx", "smaug-bpe"], &[LLAMA3_WORDS]),
    cutting(&["gpt-2"], &[GPT2_WORDS]),
    cutting(&["gpt-4o"], &[GPT4O_WORDS]),
    cutting(&["smollm", "refact", "starcoder"], &[r"\p{N}", GPT2_WORDS]),
];

/// A file names only one or two of the tokens that end an answer, so llama.cpp also knows these.
const ENDS: [&str; 8] = [
    "<end_of_turn>",
    "<turn|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
];

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

/// With its special tokens, and those that end an answer.
pub fn read(metadata: &JsonFile) -> Result<(Tokenizer, SpecialTokens, Vec<u32>)> {
    let texts: Vec<String> = metadata.required(&key("tokens"))?;
    let kinds: Vec<i32> = metadata.required(&key("token_type"))?;
    if kinds.len() != texts.len() {
        return Err(metadata.refuse("its tokens and their types differ in number"));
    }
    for role in ["bos", "eos", "eot", "eom"].map(|role| key(&format!("{role}_token_id"))) {
        if let Some(id) = metadata.get::<usize>(&role)?.filter(|&id| id >= texts.len()) {
            let count = texts.len();
            return Err(metadata.refuse(format_args!("{role} is {id}, and it has {count} tokens")));
        }
    }
    let tokens =
        || texts.iter().zip(&kinds).zip(0_u32..).map(|((text, &kind), id)| (text, kind, id));
    let numbered = |role: &str| {
        let id = metadata.fields.get(&key(&format!("{role}_token_id")))?.as_u64()?;
        Some((texts.get(id as usize)?.clone(), id as u32))
    };
    let vocabulary =
        tokens().filter(|token| token.1 != UNUSED).map(|(text, _, id)| (text.clone(), id));
    let model = BPE::builder();
    let (model, merges, parts, adds_start) = match &metadata.required::<String>(&key("model"))?[..]
    {
        "gpt2" => {
            let cutting = cutting_of(metadata)?;
            (
                model.ignore_merges(cutting.is_like_llama3),
                listed_merges(metadata)?,
                cutting.parts(),
                cutting.is_like_llama3,
            )
        }
        "llama" => {
            let scores: Vec<f32> = metadata.required(&key("scores"))?;
            let normal = tokens().zip(scores).filter(|(token, _)| token.1 == NORMAL);
            let pieces = Vec::from_iter(normal.map(|(token, score)| (&token.0[..], score)));
            let parts = marked_spaces(metadata.or(&key("add_space_prefix"), true)?);
            (model.byte_fallback(true), merges_of(&pieces, true), parts, true)
        }
        "gemma4" => {
            (model.byte_fallback(true), listed_merges(metadata)?, marked_spaces(false), true)
        }
        other => {
            return Err(metadata.refuse(format_args!("the tokenizer {other} is not implemented")));
        }
    };
    let ends = [("bos", adds_start), ("eos", false)].map(|(role, default)| {
        let is_added = metadata.or(&key(&format!("add_{role}_token")), default);
        numbered(role).filter(|_| matches!(is_added, Ok(true)))
    });
    let added = tokens().filter(|token| [UNKNOWN, CONTROL, USER_DEFINED].contains(&token.1));
    let build = || -> tokenizers::Result<Tokenizer> {
        let mut parts: Parts = from_json(&parts)?;
        parts.model = model
            .vocab_and_merges(vocabulary.collect::<tokenizers::models::bpe::Vocab>(), merges)
            .build()?
            .into();
        let mut tokenizer = parts.assemble()?;
        tokenizer.add_tokens(added.map(|(text, kind, _)| {
            AddedToken::from(text, kind != USER_DEFINED).normalized(false)
        }))?;
        tokenizer.with_post_processor(Some(between(ends)?));
        Ok(tokenizer)
    };
    let tokenizer =
        build().map_err(|error| metadata.refuse(format_args!("its tokenizer: {error}")))?;

    let roles = [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")];
    let named = roles
        .iter()
        .filter_map(|(saved, role)| Some((format!("{role}_token"), numbered(saved)?.0)));
    let known =
        tokens().filter(|(text, kind, _)| *kind == CONTROL && ENDS.contains(&text.as_str()));
    let listed = ["eos", "eot", "eom"].into_iter().filter_map(numbered).map(|(_, id)| id);
    Ok((tokenizer, named.collect(), listed.chain(known.map(|token| token.2)).collect()))
}

fn listed_merges(metadata: &JsonFile) -> Result<Vec<(String, String)>> {
    let merges: Vec<String> = metadata.or(&key("merges"), Vec::new())?;
    let halves = merges.iter().filter_map(|merge| merge.split_once(' '));
    Ok(halves.map(|(left, right)| (left.to_owned(), right.to_owned())).collect())
}

fn cutting_of(metadata: &JsonFile) -> Result<&'static Cutting> {
    let name: String = metadata.required(&key("pre"))?;
    CUTTINGS.iter().find(|cutting| cutting.names.contains(&name.as_str())).ok_or_else(|| {
        let known = listed(CUTTINGS.iter().flat_map(|cutting| cutting.names));
        metadata
            .refuse(format_args!("{} = {name} is not implemented", key("pre")))
            .advise(format!("berth has {known}"))
    })
}

fn parts([normalizer, pre_tokenizer, decoder]: [Value; 3]) -> Value {
    let model = json!({"type": "BPE", "vocab": {}, "merges": []});
    json!({"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder})
}

impl Cutting {
    fn parts(&self) -> Value {
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let cuts = self.patterns.iter().map(|pattern| split(json!({"Regex": pattern}), "Isolated"));
        let steps = Vec::from_iter(cuts.chain([bytes.clone()]));
        let normalizer = self.composes_accents.then(|| json!({"type": "NFC"}));
        parts([json!(normalizer), json!({"type": "Sequence", "pretokenizers": steps}), bytes])
    }
}

fn marked_spaces(adds_space: bool) -> Value {
    let first = adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let steps = Vec::from_iter(first.into_iter().chain([replace(json!({"String": " "}), "▁")]));
    parts([
        json!({"type": "Sequence", "normalizers": steps}),
        Value::Null,
        unmark_spaces(true, adds_space),
    ])
}
