//! Parquet files of records, and of their answers.

mod column;
mod file;
mod groups;
mod kind;
mod numbers;
mod output;
mod reader;
mod spool;
mod writer;

pub use file::Ranges;
pub use numbers::Batch;
pub use reader::Reader;
pub use spool::{write as spool, write_block as spool_block};
pub use writer::{Ids, write};
