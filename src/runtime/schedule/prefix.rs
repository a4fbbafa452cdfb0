//! What tells cached blocks and states apart, beside their own tokens.

use berth_core::{cache::BLOCK_TOKENS, media::Digest};

/// The SHA-256 of what a caller gave to keep its prompts apart, and of any source, or else zeros.
pub type Salt = [u8; 32];

/// Everything that came before a block. Keys are compared whole, so no hash can cross callers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Nothing, under one adapter's weights, one set of position frequencies and one salt.
    Empty { adapter: u64, frequencies: usize, salt: Salt },
    /// A number that is never given twice, so what follows an evicted block matches nothing.
    Serial(u64),
}

/// What a block holds.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Content {
    pub tokens: [u32; BLOCK_TOKENS],
    /// Of the images that start before its end, since every image has the same tokens.
    pub images: Digest,
}
