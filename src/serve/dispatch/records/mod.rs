//! Records, as a batch job has them: N in and N out, whatever the model.

mod blame;
mod block;
mod each;
mod job;
mod layout;
mod line;
mod routing;
mod rows;
mod speed;

pub use layout::{RecordSyntax, expected_by};
