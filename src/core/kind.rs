//! The kinds of model, which decide how one is loaded and which settings apply to it.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelKind {
    Tensors,
    Decoder,
    Encoder,
    Python,
    Workflow,
}
