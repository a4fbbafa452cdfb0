//! Runs a spec with berth's kernels for CPUs. Weights are loaded as on any device, and then seen
//! here as plain memory, so that no thread calls libtorch between two kernels.

mod attention;
mod batch;
mod delta_net;
mod experts;
mod layer;
mod memory;
mod model;
mod pass;
mod products;
mod runs;
mod sequences;
mod texts;
mod widths;

pub use model::Model;
pub use pass::Part;
pub use sequences::{step, store};
pub use texts::encode;
