//! Everything between callers' text and a model's tokens. An adapter may bring parts of its own.

use std::sync::Arc;

use berth_core::{bail, error::Result, generation::Prompt};

use crate::{
    decoder::DecoderTokenizer,
    encoder::{Piece, TaskConfig},
    spec::Head,
    tokenizer::SpecialTokens,
};

#[derive(Clone)]
pub enum Tokenization {
    Decoder(Arc<DecoderTokenizer>),
    Encoder(Arc<TaskConfig>),
}

impl Tokenization {
    /// Its text, and whether that needs the special tokens, which a chat has from its template.
    pub fn render(&self, prompt: Prompt) -> Result<(String, bool)> {
        match (self, prompt) {
            (_, Prompt::Text(text)) => Ok((text, true)),
            (_, Prompt::Chat(chat)) if !chat.images.is_empty() => {
                bail!("this route takes no images")
            }
            (Self::Decoder(own), Prompt::Chat(chat)) => Ok((own.render(chat)?, false)),
            _ => bail!("this model takes a prompt, and no chat"),
        }
    }

    pub fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let tokenizer = match self {
            Self::Decoder(own) => return own.encode(text, adds_special_tokens),
            Self::Encoder(config) => &config.tokenizer,
        };
        let encoding = tokenizer.encode(text, false)?;
        let ids = |(piece, _): &(Piece, u32)| match piece {
            Piece::Text(_) => encoding.get_ids().to_vec(),
            Piece::Token(id) => Vec::from_iter(adds_special_tokens.then_some(*id)),
        };
        Ok(tokenizer.templates[0].iter().flat_map(ids).collect())
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        match self {
            Self::Decoder(own) => own.decode(ids, true),
            Self::Encoder(config) => config.tokenizer.decode(ids, true),
        }
    }

    /// As the vocabulary writes it. Empty if it has none of that id.
    pub fn token(&self, id: u32) -> String {
        match self {
            Self::Decoder(own) => own.token(id).unwrap_or_default(),
            Self::Encoder(config) => config.tokenizer.token(id),
        }
    }

    /// By role, such as `eos_token`.
    pub fn special_tokens(&self) -> &SpecialTokens {
        match self {
            Self::Decoder(own) => &own.special_tokens,
            Self::Encoder(config) => &config.tokenizer.special_tokens,
        }
    }

    pub fn chat_template(&self) -> Option<String> {
        if let Self::Decoder(own) = self { own.template_source() } else { None }
    }

    pub fn pooling(&self) -> Option<String> {
        let Self::Encoder(config) = self else { return None };
        if config.spec.is_sparse(Head::Pooled) {
            return Some("splade".into());
        }
        Some(format!("{:?}", config.sentence.pooling.first()?).to_lowercase())
    }

    pub fn labels(&self) -> &[String] {
        if let Self::Encoder(config) = self { &config.labels.names } else { &[] }
    }
}
