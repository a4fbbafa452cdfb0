//! CSV as people save it.

mod cells;
mod columns;
mod header;
mod numbers;
mod rows;

pub use cells::{cell, in_quotes, names_in, plain_cell, sole_cell};
pub use columns::Columns;
pub use header::{Expected, Scope, is_code, is_figure};
pub use numbers::{Table, decode, looks_like_header};
pub use rows::{Row, Rows, Syntax};
