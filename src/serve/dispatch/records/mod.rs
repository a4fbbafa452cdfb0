//! A body of records, as a batch job has it: N lines in, N lines out, whatever the model.

mod blame;
mod job;
mod layout;
mod line;
mod rows;

pub use job::Tally;
pub use layout::RecordLayout;
