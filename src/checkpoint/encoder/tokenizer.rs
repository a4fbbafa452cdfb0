//! An encoder's tokenizer, with the special tokens that go around one text or two.

use berth_core::{
    bad_input,
    error::{Error, Result},
    words::close_spaces,
};
use tokenizers::{Decoder, Encoding, ModelWrapper, Tokenizer, models::bpe::BPE};

use crate::tokenizer::{self, Class, Loaded, SpecialTokens, Style, TokenizerConfig};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Piece {
    Token(u32),
    /// The first text's tokens, or the second's.
    Text(usize),
}

/// Each piece with its token type.
pub type Template = Vec<(Piece, u32)>;

pub struct EncoderTokenizer {
    tokenizer: Tokenizer,
    pub(crate) special_tokens: SpecialTokens,
    style: Style,
    /// For one text, and for a pair.
    pub templates: [Template; 2],
    /// Where transformers truncates.
    pub max_length: usize,
    pub truncates_start: bool,
    closes_spaces: bool,
}

impl EncoderTokenizer {
    pub(super) fn read(config: &TokenizerConfig, style: Style) -> Result<Self> {
        Self::with(config, style, &SpecialTokens::new())
    }

    /// For a model that takes no text.
    pub(super) fn empty() -> Self {
        Self {
            tokenizer: Tokenizer::new(BPE::default()),
            special_tokens: SpecialTokens::new(),
            style: Style::Always(Class::Plain),
            templates: [1, 2].map(|texts| (0..texts).map(|text| (Piece::Text(text), 0)).collect()),
            max_length: usize::MAX,
            truncates_start: false,
            closes_spaces: false,
        }
    }

    /// An adapter's own, if it has added tokens.
    pub(super) fn of_adapter(&self, config: &TokenizerConfig) -> Result<Option<Self>> {
        let adds = tokenizer::adds_tokens(config, &self.tokenizer)?;
        adds.then(|| Self::with(config, self.style, &self.special_tokens)).transpose()
    }

    fn with(config: &TokenizerConfig, style: Style, inherited: &SpecialTokens) -> Result<Self> {
        let Loaded { tokenizer, special_tokens, has_token_types, truncates_start, closes_spaces } =
            tokenizer::read(config, style, inherited)?;
        let template = |example: tokenizers::Result<Encoding>, texts| {
            let template =
                example.ok().and_then(|example| template_of(&example, texts, has_token_types));
            template.ok_or_else(|| {
                Error::bad_file(&config.folder, "its tokenizer gives no token for the letter a")
            })
        };
        Ok(Self {
            templates: [
                template(tokenizer.encode("a", true), 1)?,
                template(tokenizer.encode(("a", "a"), true), 2)?,
            ],
            max_length: config.max_length()?.unwrap_or(usize::MAX),
            truncates_start,
            closes_spaces,
            tokenizer,
            special_tokens,
            style,
        })
    }

    /// With no special tokens around it. Its offsets count characters.
    pub fn encode(&self, text: &str, needs_offsets: bool) -> Result<Encoding> {
        let encoding = if needs_offsets {
            self.tokenizer.encode_char_offsets(text, false)
        } else {
            self.tokenizer.encode_fast(text, false)
        };
        encoding.map_err(|error| bad_input!("the text cannot be tokenised: {error}"))
    }

    /// The token with a role such as `mask_token`, and its id.
    pub fn special(&self, role: &str) -> Option<(&str, u32)> {
        let token = self.special_tokens.get(role)?;
        Some((token, self.id_of(token)?))
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    pub fn token(&self, id: u32) -> String {
        self.tokenizer.id_to_token(id).unwrap_or_default()
    }

    /// Whether a token itself shows that it goes on with a word, as BERT's `##` does.
    pub fn marks_subwords(&self) -> bool {
        match self.tokenizer.get_model() {
            ModelWrapper::WordPiece(model) => !model.continuing_subword_prefix.is_empty(),
            ModelWrapper::BPE(model) => {
                model.continuing_subword_prefix.as_ref().is_some_and(|mark| !mark.is_empty())
            }
            _ => false,
        }
    }

    pub fn join(&self, tokens: Vec<String>) -> String {
        match self.tokenizer.get_decoder() {
            Some(decoder) => decoder.decode(tokens).unwrap_or_default(),
            None => tokens.join(" "),
        }
    }

    pub fn decode(&self, ids: &[u32], keep_special_tokens: bool) -> String {
        let text = self.tokenizer.decode(ids, !keep_special_tokens).unwrap_or_default();
        if self.closes_spaces { close_spaces(text) } else { text }
    }
}

/// Read off an example, which works for every kind of post-processor.
fn template_of(example: &Encoding, texts: usize, has_types: bool) -> Option<Template> {
    let tokens =
        example.get_ids().iter().zip(example.get_type_ids()).zip(example.get_sequence_ids());
    let mut template: Template = tokens
        .map(|((&id, &kind), text)| {
            (text.map_or(Piece::Token(id), Piece::Text), if has_types { kind } else { 0 })
        })
        .collect();
    template.dedup_by(|a, b| matches!(a.0, Piece::Text(_)) && a.0 == b.0);
    let has_text = |text| template.iter().any(|(piece, _)| *piece == Piece::Text(text));
    (0..texts).all(has_text).then_some(template)
}
