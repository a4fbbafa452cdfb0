//! How a model writes its reasoning and its calls of tools. A format is data, in the terms of
//! transformers' `response_template`, and one parser reads them all.

mod calls;
mod content;
mod delimiter;
mod field;
mod format;
mod parser;
#[cfg(test)]
mod tests;

pub use format::{CallSyntax, ReplyFormat};
pub use parser::{Parser, Reader};
