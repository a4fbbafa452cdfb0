//! Turns what an answer must look like into a matcher, which says what tokens may come next.

mod compiler;
mod gbnf;
mod schema;
mod source;
mod vocabulary;

pub use compiler::{Compiler, Grammar, refusal};
pub use llguidance::Matcher;
