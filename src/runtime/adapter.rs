//! A LoRA adapter, as a request holds it.

use berth_checkpoint::Tokenization;

/// An adapter that is ready on its model's lane. It stays there for as long as this lives.
pub struct Adapter {
    /// Never used twice, even for the same files, so that nothing cached can outlast a reload.
    pub id: u64,
    pub vocabulary: usize,
    pub tokenization: Tokenization,
    /// Dropping it frees the adapter's tensors and its memory permit.
    pub _holds: Box<dyn Send + Sync>,
}
