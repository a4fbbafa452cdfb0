//! Builds a checkpoint's tokenizer as transformers' `AutoTokenizer` does, from whichever files it has.

mod class;
mod config;
pub mod gguf;
mod marian;
mod parts;
mod sentencepiece;
mod spelling;

use berth_core::error::{Error, Result};
pub use class::{Class, Style};
pub use config::{SpecialTokens, TokenizerConfig};
use parts::{NumberedToken, Parts};
use sentencepiece::Proto;
use serde::Deserialize;
pub use spelling::{is_special, spell};
use tokenizers::{AddedToken, ModelWrapper, Tokenizer};

use crate::json_file::read_json;

/// A tokenizer, with what its class and its files say about using it.
pub struct Loaded {
    pub tokenizer: Tokenizer,
    pub special_tokens: SpecialTokens,
    pub has_token_types: bool,
    pub truncates_start: bool,
    /// Whether decoding takes out the spaces before punctuation.
    pub closes_spaces: bool,
}

/// `inherited` are the special tokens of an adapter's base.
pub fn read(config: &TokenizerConfig, style: Style, inherited: &SpecialTokens) -> Result<Loaded> {
    let file = &config.file;
    let mut parts = Parts::read(&config.folder)?;
    let class = style.choose(config.class.as_deref(), &parts);
    let mut named = class.special_tokens();
    if let Some(proto) = parts.sentencepiece.as_deref().map(Proto::read).transpose()? {
        if class == Class::Plain {
            named = proto.special_tokens();
        }
        parts.finish_sentencepiece(&proto, class, config)?;
    }
    let of_base =
        inherited.iter().map(|(role, text)| (role.clone(), Some(AddedToken::from(text, true))));
    for (role, token) in of_base.chain(config.named.clone()) {
        named.retain(|(known, _)| *known != role);
        named.extend(token.map(|token| (role, token)));
    }
    named.sort_by_key(|(role, _)| config::rank_of(role));
    let special_tokens: SpecialTokens =
        named.iter().map(|(role, token)| (role.clone(), token.content.clone())).collect();
    let saved_side = parts.truncation["direction"].as_str().unwrap_or_default().to_lowercase();
    let is_complete = parts.is_complete;

    let mut added = config.added.clone();
    let mut first = parts.added_tokens.clone();
    if class != Class::Plain || !config.lists_added_tokens {
        // The config's own list is the stronger.
        for NumberedToken { id, token } in std::mem::take(&mut first) {
            if !config.lists_added_tokens || !added.contains_key(&id) {
                added.insert(id, token);
            }
        }
    }
    let extra = if parts.control_tokens.is_empty() || config.has_extra {
        config.extra.clone()
    } else {
        std::mem::take(&mut parts.control_tokens)
    };
    class.rebuild(&mut parts, file, &special_tokens)?;
    let mut tokenizer = parts.assemble().map_err(|error| file.refuse(error))?;

    let mut tokens = Vec::from_iter(first.into_iter().map(|numbered| numbered.token));
    tokens.extend(added.values().cloned());
    for token in named.iter().map(|(_, token)| token).chain(&extra) {
        if !tokens.iter().any(|known| known.content == token.content) {
            tokens.push(token.clone());
        }
    }
    for token in &mut tokens {
        token.special |= special_tokens.values().any(|text| *text == token.content);
    }
    if class == Class::Qwen {
        let all = special_tokens.values().chain(extra.iter().map(|token| &token.content));
        tokens.extend(all.map(|text| AddedToken::from(text, true)));
    }
    tokenizer.add_tokens(tokens).map_err(|error| file.refuse(error))?;
    for (id, AddedToken { content, .. }) in added.iter().filter(|_| !is_complete) {
        if tokenizer.token_to_id(content) != Some(*id) {
            return Err(file.refuse(format_args!("the token {content} cannot have the id {id}")));
        }
    }
    class.surround(&mut tokenizer, file, &special_tokens, is_complete)?;
    tokenizer.set_encode_special_tokens(file.or("split_special_tokens", false)?);

    let inputs = file.get::<Vec<String>>("model_input_names")?;
    let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
    Ok(Loaded {
        has_token_types: inputs.map_or(matches!(class, Class::Bert | Class::Deberta), |names| {
            names.iter().any(|name| name == "token_type_ids")
        }),
        truncates_start: file.or("truncation_side", saved_side)? == "left",
        closes_spaces: file.or("clean_up_tokenization_spaces", false)?
            && (!is_bpe || file.or(config::CLEANS_UP_BPE, false)?),
        tokenizer,
        special_tokens,
    })
}

/// Whether this folder has a tokenizer with tokens that `base` lacks. Most adapters come with a
/// copy of their base's, which is not worth its memory.
pub fn adds_tokens(config: &TokenizerConfig, base: &Tokenizer) -> Result<bool> {
    #[derive(Deserialize, Default)]
    struct File {
        #[serde(default)]
        added_tokens: Vec<NumberedToken>,
    }
    let path = config.folder.join("tokenizer.json");
    let file: File = if path.exists() { read_json(&path)? } else { File::default() };
    let saved = file.added_tokens.iter().map(|NumberedToken { id, token }| (id, token));
    let mut all = saved.chain(&config.added);
    let new = all.find(|(id, token)| base.token_to_id(&token.content) != Some(**id));
    match new {
        Some((_, token)) if Parts::file_in(&config.folder).is_none() => {
            let cause = format!("it is missing, and the adapter adds the token {}", token.content);
            Err(Error::bad_file(&path, cause).advise(parts::HOW_TO_SAVE))
        }
        new => Ok(new.is_some()),
    }
}

/// About the memory that tokenising takes. Each word or mark is kept as a string of its own.
pub fn tokenising_cost(text: &str) -> usize {
    let marks = text.chars().filter(|character| !character.is_ascii_alphabetic()).count();
    128 * text.len() + 512 * marks
}
