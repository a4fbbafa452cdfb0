//! Builds a checkpoint's tokenizer from whichever files it has.

use std::{collections::BTreeMap, path::Path};

use berth_core::error::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper, Tokenizer,
    normalizers::BertNormalizer,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use crate::json_file::{JsonFile, read_text};

/// How Qwen cuts text into words, which its `vocab.json` does not record.
const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "pad_token", "unk_token", "cls_token", "sep_token", "mask_token"];

/// What a model's family says about its tokenizer, and its files may not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Bert,
    Gpt2,
    Llama,
    Plain,
    Qwen,
    Roberta,
}

/// From a role, such as `eos_token`, to its text.
pub type SpecialTokens = BTreeMap<String, String>;

impl Style {
    pub fn special_tokens(self) -> SpecialTokens {
        let usual = match self {
            Self::Bert => ["", "", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
            Self::Roberta => ["<s>", "</s>", "<pad>", "<unk>", "<s>", "</s>", "<mask>"],
            Self::Gpt2 => ["", "<|endoftext|>", "", "", "", "", ""],
            _ => [""; 7],
        };
        let named = SPECIAL_TOKENS.into_iter().zip(usual).filter(|(_, token)| !token.is_empty());
        named.map(|(role, token)| (role.to_owned(), token.to_owned())).collect()
    }
}

/// Reads `tokenizer_config.json`, and notes the special tokens that the folder names.
pub fn read_config(folder: &Path, special_tokens: &mut SpecialTokens) -> Result<JsonFile> {
    let config = JsonFile::read_if_present(&folder.join("tokenizer_config.json"))?;
    let older = JsonFile::read_if_present(&folder.join("special_tokens_map.json"))?;
    for name in SPECIAL_TOKENS {
        let token = [&config, &older].into_iter().find_map(|file| {
            let value = file.fields.get(name)?;
            value.get("content").and_then(Value::as_str).or(value.as_str())
        });
        special_tokens.extend(token.map(|token| (name.to_owned(), token.to_owned())));
    }
    Ok(config)
}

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
    special_tokens: &SpecialTokens,
    style: Style,
) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut tokenizer = if path.exists() {
        read_text(&path)?.parse().map_err(|error| Error::bad_file(&path, error))?
    } else if folder.join("vocab.json").exists() {
        with_added_tokens(from_merges(folder, config, special_tokens, style)?, folder, config)?
    } else if folder.join("vocab.txt").exists() {
        with_added_tokens(from_word_pieces(folder, special_tokens)?, folder, config)?
    } else {
        return Err(Error::bad_file(&path, "it is missing")
            .advise("AutoTokenizer.from_pretrained(…).save_pretrained(FOLDER) writes it"));
    };
    if style == Style::Llama
        && config.or("tokenizer_class", String::new())?.starts_with("LlamaTokenizer")
    {
        mark_spaces_as_llama_2(&mut tokenizer, config)?;
    }
    // In transformers, this file beats the tokenizer's own.
    if let Some(&NormalizerWrapper::BertNormalizer(saved)) = tokenizer.get_normalizer() {
        let normalizer = BertNormalizer::new(
            saved.clean_text,
            config.or("tokenize_chinese_chars", saved.handle_chinese_chars)?,
            config.get("strip_accents")?.or(saved.strip_accents),
            config.or("do_lower_case", saved.lowercase)?,
        );
        tokenizer.with_normalizer(Some(normalizer)).map_err(|error| config.refuse(error))?;
    }
    // transformers keeps these whole too, where the tokenizer's own file does not say so.
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let unmarked = special_tokens.values().filter(|token| !added.contains_key(*token));
    let unmarked = unmarked.filter(|token| tokenizer.token_to_id(token).is_some());
    // RoBERTa's mask stands for a word with the space before it.
    let takes_space =
        |token| style == Style::Roberta && Some(token) == special_tokens.get("mask_token");
    let unmarked: Vec<_> =
        unmarked.map(|token| AddedToken::from(token, true).lstrip(takes_space(token))).collect();
    // Settings left over from training would cut or pad prompts unseen.
    tokenizer
        .add_special_tokens(unmarked)
        .and_then(|_| tokenizer.with_padding(None).with_truncation(None).map(drop))
        .map_err(|error| Error::bad_file(&path, error))?;
    Ok(tokenizer)
}

/// transformers builds this part anew. The older files put a space after each special token.
fn mark_spaces_as_llama_2(tokenizer: &mut Tokenizer, config: &JsonFile) -> Result<()> {
    if !matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback) {
        return Ok(());
    }
    let scheme = match (config.or("add_prefix_space", true)?, config.or("legacy", false)?) {
        (false, _) => PrependScheme::Never,
        (true, true) => PrependScheme::Always,
        (true, false) => PrependScheme::First,
    };
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(|error| config.refuse(error))?;
    Ok(())
}

/// The token that has this role, with its id.
fn special(role: &str, special_tokens: &SpecialTokens, vocabulary: &JsonFile) -> Result<Value> {
    let token = special_tokens.get(role).map_or(role, String::as_str);
    Ok(json!([token, vocabulary.required::<u32>(token)?]))
}

fn from_word_pieces(folder: &Path, special_tokens: &SpecialTokens) -> Result<Tokenizer> {
    let path = folder.join("vocab.txt");
    let text = read_text(&path)?;
    let fields = text.lines().zip(0..).map(|(piece, id)| (piece.to_owned(), id.into())).collect();
    let vocabulary = JsonFile { path, fields };
    let special = |role| special(role, special_tokens, &vocabulary);
    let description = json!({
        "normalizer": BertNormalizer::default(),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": special("sep_token")?, "cls": special("cls_token")?},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary.fields,
            "unk_token": special("unk_token")?[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    });
    description.to_string().parse().map_err(|error| vocabulary.refuse(error))
}

fn from_merges(
    folder: &Path,
    config: &JsonFile,
    special_tokens: &SpecialTokens,
    style: Style,
) -> Result<Tokenizer> {
    let vocabulary = JsonFile::read(&folder.join("vocab.json"))?;
    let merges = read_text(&folder.join("merges.txt"))?;
    let merges: Vec<&str> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let add_space = config.or("add_prefix_space", false)?;
    let bytes = |cuts_words: bool| json!({"type": "ByteLevel", "add_prefix_space": add_space, "trim_offsets": false, "use_regex": cuts_words});
    let mut normalizer = Value::Null;
    let mut pre_tokenizer = bytes(true);
    if style == Style::Qwen {
        let words = json!({"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false});
        normalizer = json!({"type": "NFC"});
        pre_tokenizer = json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]});
    }
    let special = |role| special(role, special_tokens, &vocabulary);
    let post_processor = match style {
        Style::Roberta => json!({
            "type": "RobertaProcessing",
            "sep": special("sep_token")?,
            "cls": special("cls_token")?,
            "trim_offsets": config.or("trim_offsets", true)?,
            "add_prefix_space": add_space,
        }),
        _ => Value::Null,
    };
    let description = json!({
        "post_processor": post_processor,
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": bytes(true),
        "model": {"type": "BPE", "vocab": vocabulary.fields, "merges": merges},
    });
    description.to_string().parse().map_err(|error| vocabulary.refuse(error))
}

fn with_added_tokens(
    mut tokenizer: Tokenizer,
    folder: &Path,
    config: &JsonFile,
) -> Result<Tokenizer> {
    let mut added: BTreeMap<u32, Added> = config.or("added_tokens_decoder", BTreeMap::new())?;
    for (content, id) in JsonFile::read_if_present(&folder.join("added_tokens.json"))?.fields {
        let id = id.as_u64().unwrap_or(0) as u32;
        let token = Added { id, content, special: true, lstrip: false, rstrip: false };
        added.entry(id).or_insert(token);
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
pub fn adds_tokens(folder: &Path, base: &Tokenizer) -> Result<bool> {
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
        serde_json::from_str(&read_text(&path)?).map_err(|error| Error::bad_file(&path, error))?;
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
