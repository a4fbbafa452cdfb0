//! Finds, loads and replaces models, and answers requests with them. It knows nothing of HTTP.

mod app;
mod body;
mod context;
pub mod dispatch;
mod pool;
pub mod registry;
mod request_memory;
mod start;

pub use app::App;
pub use body::{Body, check_size, too_large};
pub use context::{MAX_ID_LENGTH, RequestContext};
pub use request_memory::Reading;
pub use start::start;
