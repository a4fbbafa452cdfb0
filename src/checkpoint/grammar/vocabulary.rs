//! A tokenizer as llguidance needs it.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use tokenizers::Tokenizer;

use crate::tokenizer::{is_special, spell};

/// Put before a text, so that the tokenizer adds no space of its own.
const ANCHOR: &str = "\u{2}";
/// llguidance's own limit. No published token comes near it but for runs of one character.
const MAX_TOKEN_BYTES: usize = 255;

pub struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

impl Vocabulary {
    /// Its end token is one past the real ones, since each request has its own.
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let count = tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last + 1);
        let marked = |bytes: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat();
        let bytes_of = |id| match spell(&tokenizer, id) {
            bytes if is_special(&tokenizer, id) => marked(&bytes),
            // No text has the marker's byte.
            bytes
                if bytes.len() > MAX_TOKEN_BYTES
                    || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) =>
            {
                Vec::new()
            }
            bytes => bytes,
        };
        let all = Vec::from_iter((0..count).map(bytes_of).chain([marked(b"<end of the grammar>")]));
        Self { trie: TokTrie::from(&TokRxInfo::new(count + 1, count), &all), tokenizer }
    }

    /// `None` if the tokens would not spell this text, as when it looks like a special token.
    fn usual_tokens(&self, text: &str) -> Option<Vec<TokenId>> {
        let attempt = |anchor: &str| {
            let encode = |text: String| self.tokenizer.encode_fast(text, false).ok();
            let all = encode([anchor, text].concat())?;
            let own = all.get_ids().strip_prefix(encode(anchor.into())?.get_ids())?;
            let spelt = own.iter().flat_map(|&id| self.trie.token(id));
            spelt.eq(text.as_bytes()).then(|| own.to_vec())
        };
        attempt("").or_else(|| attempt(ANCHOR))
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            self.usual_tokens(text).unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
