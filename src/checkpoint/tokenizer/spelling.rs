//! What one token stands for: its bytes, and whether it is special.

use tokenizers::Tokenizer;

/// The bytes behind a piece that is written as `<0xF0>`, or in GPT-2's printable alphabet.
fn raw_bytes(piece: &str) -> Option<Vec<u8>> {
    if let Some(digits) = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(digits, 16).ok()?]);
    }
    // The bytes that cannot be printed follow one another from U+0100.
    let hidden = || (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    let byte =
        |letter: char| u8::try_from(letter).ok().or_else(|| hidden().nth(letter as usize - 0x100));
    piece.chars().map(byte).collect()
}

/// One token as it reads after a word, since some decoders drop a leading space.
pub fn spell(tokenizer: &Tokenizer, id: u32) -> Vec<u8> {
    let decode = |ids: &[u32]| tokenizer.decode(ids, false).unwrap_or_default();
    let anchored = tokenizer.token_to_id("a").map(|word| decode(&[word, id]));
    let after_word = anchored.and_then(|text| text.strip_prefix('a').map(str::to_owned));
    let text = after_word.unwrap_or_else(|| decode(&[id]));
    if text.contains(char::REPLACEMENT_CHARACTER)
        && let Some(piece) = tokenizer.id_to_token(id)
    {
        return raw_bytes(&piece).unwrap_or(text.into_bytes());
    }
    text.into_bytes()
}

pub fn is_special(tokenizer: &Tokenizer, id: u32) -> bool {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    added.get(&id).is_some_and(|token| token.special)
}
