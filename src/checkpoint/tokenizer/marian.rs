//! Marian's vocabulary. `source.spm` cuts a text, and `vocab.json` numbers the pieces of both languages.

use std::collections::HashMap;

use berth_core::error::{Error, Result};
use tokenizers::{AddedToken, ModelWrapper, models::unigram::Unigram};

use super::{config::TokenizerConfig, parts::NumberedToken};
use crate::json_file::read_json;

/// For a piece that only the other language has. It is taken only where no other fits.
const UNLIKELY: f64 = -1e4;

/// In the order of their ids.
fn pieces(config: &TokenizerConfig) -> Result<Vec<String>> {
    config.file.refuse_set(&["separate_vocabs"])?;
    let path = config.folder.join("vocab.json");
    let mut numbered = Vec::from_iter(read_json::<HashMap<String, usize>>(&path)?);
    numbered.sort_by_key(|(_, id)| *id);
    if numbered.iter().enumerate().any(|(place, (_, id))| place != *id) {
        return Err(Error::bad_file(&path, "it must number its pieces from 0, with no gaps"));
    }
    Ok(numbered.into_iter().map(|(piece, _)| piece).collect())
}

pub fn model(
    scores: HashMap<String, f64>,
    config: &TokenizerConfig,
) -> tokenizers::Result<ModelWrapper> {
    let pieces = pieces(config)?;
    let unknown = pieces.iter().position(|piece| piece == "<unk>");
    let scored = pieces.into_iter().map(|piece| {
        let score = scores.get(&piece).copied().unwrap_or(UNLIKELY);
        (piece, score)
    });
    Ok(Unigram::from(scored.collect(), unknown, false)?.into())
}

/// Such as `>>fra<<`, which asks a model of many languages for French.
pub fn language_codes(config: &TokenizerConfig) -> Result<Vec<NumberedToken>> {
    let all = (0..).zip(pieces(config)?);
    let codes = all.filter(|(_, piece)| piece.starts_with(">>") && piece.ends_with("<<"));
    let token =
        |(id, code)| NumberedToken { id, token: AddedToken::from(code, false).normalized(false) };
    Ok(codes.map(token).collect())
}
