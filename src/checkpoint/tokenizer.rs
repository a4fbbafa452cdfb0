//! Builds a checkpoint's tokenizer from whichever files it has.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper, Tokenizer,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use super::{JsonFile, architecture::Family, json_file::read_text};
use crate::error::Failure;

/// How Qwen cuts text into words, which its `vocab.json` does not record.
const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
struct Added {
    #[serde(default)]
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

pub fn read(
    folder: &Path,
    config: &JsonFile,
    special_tokens: &BTreeMap<String, String>,
    family: Family,
) -> Result<Tokenizer, Failure> {
    let path = folder.join("tokenizer.json");
    let mut tokenizer = if path.exists() {
        read_text(&path)?.parse().map_err(|error| Failure::io(&path, error))?
    } else if folder.join("vocab.json").exists() {
        from_vocabulary(folder, config, family)?
    } else {
        return Err(Failure::io(&path, "it is missing")
            .line("AutoTokenizer.from_pretrained(…).save_pretrained(FOLDER) writes it"));
    };
    if family == Family::Llama
        && config.or("tokenizer_class", String::new())?.starts_with("LlamaTokenizer")
    {
        mark_spaces_as_llama_2(&mut tokenizer, config)?;
    }
    // transformers keeps these whole too, where the tokenizer's own file does not say so.
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let unmarked = special_tokens.values().filter(|token| !added.contains_key(*token));
    let unmarked = unmarked.filter(|token| tokenizer.token_to_id(token).is_some());
    let unmarked: Vec<_> = unmarked.map(|token| AddedToken::from(token, true)).collect();
    // Settings left over from training would cut or pad prompts unseen.
    (tokenizer.add_special_tokens(unmarked))
        .and_then(|_| tokenizer.with_padding(None).with_truncation(None).map(drop))
        .map_err(|error| Failure::io(&path, error))?;
    Ok(tokenizer)
}

/// transformers builds this part anew. The older files put a space after each special token.
fn mark_spaces_as_llama_2(tokenizer: &mut Tokenizer, config: &JsonFile) -> Result<(), Failure> {
    if !matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback) {
        return Ok(());
    }
    let scheme = match (config.or("add_prefix_space", true)?, config.or("legacy", false)?) {
        (false, _) => PrependScheme::Never,
        (true, true) => PrependScheme::Always,
        (true, false) => PrependScheme::First,
    };
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    tokenizer
        .with_normalizer(None::<NormalizerWrapper>)
        .map(drop)
        .map_err(|error| config.refuse(error))
}

fn from_vocabulary(folder: &Path, config: &JsonFile, family: Family) -> Result<Tokenizer, Failure> {
    let vocabulary = JsonFile::read(&folder.join("vocab.json"))?;
    let merges = read_text(&folder.join("merges.txt"))?;
    let merges: Vec<&str> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let add_space = config.or("add_prefix_space", false)?;
    let bytes = |cuts_words: bool| json!({"type": "ByteLevel", "add_prefix_space": add_space, "trim_offsets": false, "use_regex": cuts_words});
    let (normalizer, pre_tokenizer) = match family {
        Family::Qwen2 | Family::Qwen3 => {
            let words = json!({"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false});
            (
                json!({"type": "NFC"}),
                json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]}),
            )
        }
        _ => (Value::Null, bytes(true)),
    };
    let description = json!({
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": bytes(true),
        "model": {"type": "BPE", "vocab": vocabulary.fields, "merges": merges},
    });
    let mut tokenizer: Tokenizer =
        description.to_string().parse().map_err(|error| vocabulary.refuse(error))?;
    let mut added: BTreeMap<u32, Added> = config.or("added_tokens_decoder", BTreeMap::new())?;
    for (content, id) in JsonFile::read_if_present(&folder.join("added_tokens.json"))?.fields {
        let (id, lstrip, rstrip) = (id.as_u64().unwrap_or(0) as u32, false, false);
        added.entry(id).or_insert(Added { id, content, special: true, lstrip, rstrip });
    }
    for (id, Added { content, special, lstrip, rstrip, .. }) in added {
        let token = AddedToken::from(&content, special).lstrip(lstrip).rstrip(rstrip);
        tokenizer.add_tokens([token]).map_err(|error| config.refuse(error))?;
        if tokenizer.token_to_id(&content) != Some(id) {
            return Err(config.refuse(format_args!("the token {content} cannot have the id {id}")));
        }
    }
    Ok(tokenizer)
}

/// Whether this folder has a tokenizer with tokens that `base` lacks. Most adapters come with a
/// copy of their base's, which is not worth its memory.
pub fn adds_tokens(folder: &Path, base: &Tokenizer) -> Result<bool, Failure> {
    #[derive(Deserialize)]
    struct File {
        #[serde(default)]
        added_tokens: Vec<Added>,
    }
    let path = folder.join("tokenizer.json");
    if !path.exists() {
        return Ok(false);
    }
    let file: File =
        serde_json::from_str(&read_text(&path)?).map_err(|error| Failure::io(&path, error))?;
    Ok(file.added_tokens.iter().any(|token| base.token_to_id(&token.content) != Some(token.id)))
}

/// The bytes behind a piece that is written as `<0xF0>`, or in GPT-2's printable alphabet.
pub fn raw_bytes(piece: &str) -> Option<Vec<u8>> {
    if let Some(digits) = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(digits, 16).ok()?]);
    }
    // The bytes that cannot be printed follow one another from U+0100.
    let hidden = || (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    let byte =
        |letter: char| u8::try_from(letter).ok().or_else(|| hidden().nth(letter as usize - 0x100));
    piece.chars().map(byte).collect()
}
