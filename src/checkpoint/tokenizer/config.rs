//! `tokenizer_config.json`, with the older files that stand in for parts of it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use berth_core::{error::Result, words::is_among};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use crate::json_file::JsonFile;

/// In the order in which those that the vocabulary lacks get their ids.
pub const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub const CLEANS_UP_BPE: &str =
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";

/// Besides the special tokens, whose keys end in `_token`.
const HONOURED: &str = "add_prefix_space added_tokens_decoder additional_special_tokens \
    chat_template clean_up_tokenization_spaces do_lower_case extra_ids \
    separate_vocabs extra_special_tokens legacy max_len \
    model_input_names model_max_length model_specific_special_tokens sanitize_control_tokens \
    split_by_punct split_special_tokens strip_accents tokenize_chinese_chars tokenizer_class \
    trim_offsets truncation_side";

/// They are about padding, saving or training, or transformers 5 does not read them.
const HARMLESS: &str = "_commit_hash _from_auto _spm_precompiled_charsmap backend bos_token_id chat_control_tokens \
    device_map do_basic_tokenize eos_token_id errors files_loaded from_slow full_tokenizer_file init_inputs \
    is_local keep_accents local_files_only max_length merges merges_file name_or_path never_split \
    pad_to_multiple_of pad_token_id pad_token_type_id padding padding_side processor_class \
    response_schema response_template return_tensors sp_model_kwargs \
    spaces_between_special_tokens special_tokens_map_file stride tokenizer_file truncation \
    truncation_strategy trust_remote_code unk_id use_default_system_prompt use_fast verbose vocab \
    vocab_file vocab_size vocab_type language normalizer_file predict_timestamps \
    return_attention_mask source_lang source_spm target_lang target_spm target_vocab_file task";

/// From a role, such as `eos_token`, to its text.
pub type SpecialTokens = BTreeMap<String, String>;

pub struct TokenizerConfig {
    pub folder: PathBuf,
    pub file: JsonFile,
    pub class: Option<String>,
    /// By role, and the later wins. `None` takes away its class's usual one.
    pub named: Vec<(String, Option<AddedToken>)>,
    /// The special tokens that have no role.
    pub extra: Vec<AddedToken>,
    pub has_extra: bool,
    pub added: BTreeMap<u32, AddedToken>,
    /// It has `added_tokens_decoder`, so the older files are not read.
    pub lists_added_tokens: bool,
}

/// A token as Python saves it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a token is a string, or an object with content")]
enum Saved {
    Text(String),
    Described {
        content: String,
        special: Option<bool>,
        normalized: Option<bool>,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
    },
}

impl Saved {
    fn token(self, is_usually_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, is_usually_special),
            Self::Described { content, special, normalized, single_word, lstrip, rstrip } => {
                let special = special.unwrap_or(is_usually_special);
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

pub fn rank_of(role: &str) -> usize {
    ROLES.iter().position(|known| *known == role).unwrap_or(ROLES.len())
}

fn named_in(file: &JsonFile) -> Result<Vec<(String, Option<AddedToken>)>> {
    let mut named = Vec::new();
    let has_roles = |key: &&str| file.fields.get(*key).is_some_and(Value::is_object);
    let lists = ["model_specific_special_tokens", "extra_special_tokens"].into_iter();
    let sections = lists.filter(has_roles).map(|key| file.section(&[key]));
    for (index, section) in [Ok(file.clone())].into_iter().chain(sections).enumerate() {
        let section = section?;
        for (role, value) in &section.fields {
            if (index > 0 || role.ends_with("_token")) && !value.is_boolean() {
                let token = section.get::<Saved>(role)?.map(|saved| saved.token(true));
                named.push((role.clone(), token));
            }
        }
    }
    Ok(named)
}

fn listed_in(file: &JsonFile, key: &str) -> Result<Vec<AddedToken>> {
    let is_list = file.fields.get(key).is_some_and(Value::is_array);
    let saved: Vec<Saved> = if is_list { file.required(key)? } else { Vec::new() };
    Ok(saved.into_iter().map(|saved| saved.token(true)).collect())
}

impl TokenizerConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let file = JsonFile::read_if_present(&folder.join("tokenizer_config.json"))?;
        file.warn_of_others(|key| {
            key.ends_with("_token") || key == CLEANS_UP_BPE || is_among(key, &[HONOURED, HARMLESS])
        });
        let is_newer = file.is_set("extra_special_tokens");
        let key = if is_newer { "extra_special_tokens" } else { "additional_special_tokens" };
        let saved = file.get::<BTreeMap<u32, Saved>>("added_tokens_decoder")?;
        let mut config = Self {
            folder: folder.to_owned(),
            class: file.get("tokenizer_class")?,
            named: named_in(&file)?,
            extra: listed_in(&file, key)?,
            has_extra: file.fields.contains_key(key),
            lists_added_tokens: saved.is_some(),
            added: saved.into_iter().flatten().map(|(id, one)| (id, one.token(false))).collect(),
            file,
        };
        if !config.lists_added_tokens {
            config.read_older_files()?;
        }
        Ok(config)
    }

    /// A model's `config.json` may name the class too.
    pub fn of_model(folder: &Path, model: &JsonFile) -> Result<Self> {
        let config = Self::read(folder)?;
        Ok(Self { class: config.class.or(model.get("tokenizer_class")?), ..config })
    }

    pub fn max_length(&self) -> Result<Option<usize>> {
        // With no limit, it is 1e30.
        let length = self.file.get::<f64>("model_max_length")?.or(self.file.get("max_len")?);
        Ok(length.map(|length| length as usize))
    }

    fn read_older_files(&mut self) -> Result<()> {
        let map = JsonFile::read_if_present(&self.folder.join("special_tokens_map.json"))?;
        self.named.extend(named_in(&map)?);
        self.extra.extend(listed_in(&map, "extra_special_tokens")?);
        let numbered = JsonFile::read_if_present(&self.folder.join("added_tokens.json"))?;
        for content in numbered.fields.keys() {
            let named = self.named.iter().filter_map(|(_, token)| token.as_ref());
            let is_special = named.chain(&self.extra).any(|token| token.content == *content);
            self.added.insert(numbered.required(content)?, AddedToken::from(content, is_special));
        }
        if !self.has_extra {
            self.extra.extend(listed_in(&map, "additional_special_tokens")?);
        }
        Ok(())
    }
}
