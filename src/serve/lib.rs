//! Finds, loads and replaces models, and answers requests with them. It knows nothing of HTTP.

mod app;
mod body;
mod clock;
mod context;
pub mod dispatch;
pub mod example;
mod failures;
mod pool;
mod reading;
pub mod registry;
mod sessions;
mod start;
mod status;

pub use app::App;
pub use body::{Body, check_size, too_large};
pub use context::{MAX_ID_LENGTH, RequestContext};
pub use reading::Reading;
pub use start::{Examine, start};
