//! Everything between callers' text and a model's tokens. An adapter may bring parts of its own.

use std::sync::Arc;

use crate::{decoder::DecoderTokenizer, encoder::TaskConfig};

#[derive(Clone)]
pub enum Tokenization {
    Decoder(Arc<DecoderTokenizer>),
    Encoder(Arc<TaskConfig>),
}
