//! A LoRA adapter, as a request holds it.

use std::sync::Arc;

use berth_checkpoint::Tokenization;

use crate::python::Hooks;

/// An adapter that is ready on its model's lane. It stays there for as long as this lives.
pub struct Adapter {
    /// Never used twice, even for the same files, so that nothing cached can outlast a reload.
    pub id: u64,
    pub vocabulary: usize,
    pub tokenization: Tokenization,
    /// In place of its model's.
    pub hooks: Option<Arc<Hooks>>,
    /// Dropping it frees the adapter's tensors and its memory permit.
    pub _holds: Box<dyn Send + Sync>,
}
