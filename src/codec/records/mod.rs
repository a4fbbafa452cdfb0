//! Records from a body or a file, and exactly one answer for each of them.

mod json;
mod layout;
mod record;
mod split;
mod table;
mod tally;
mod tensors;
mod write;

pub use json::has_several_lines;
pub(crate) use json::request_of;
pub use layout::{Block, Layout, Records, Source};
pub use record::{Content, Id, Input, Record};
pub use split::Splitter;
pub use tally::{Cause, Tally};
pub use tensors::decode_rows;
pub use write::write;

pub use crate::{
    choice::Cells,
    csv::{Expected, Scope, cell, names_in},
};
