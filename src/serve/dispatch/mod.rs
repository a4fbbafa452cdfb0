//! The one way from a request to a model's services, for HTTP, gRPC, batch jobs and workflow steps.

mod dialect;
mod dispatcher;
mod generate;
mod hooks;
mod raw;
mod records;
mod step;
mod target;
mod task;
mod tokens;
mod workflow;

pub use dialect::{Dialect, Exchange};
pub use generate::TokenStream;
pub use records::{RecordSyntax, expected_by};
pub use target::{Target, refuse_adapter};
