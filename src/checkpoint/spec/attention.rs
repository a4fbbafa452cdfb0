//! Attention, with all that families have added to it.

use std::sync::Arc;

use super::relative::RelativePositions;
use crate::modules::{ModuleId, Projection};

pub struct AttentionSpec {
    /// The queries, their gates if it has any, and then the keys and values if it has its own.
    pub qkv: Projection,
    /// Of the queries, the keys and the values, over each run of the norm's own width.
    pub norms: [Option<ModuleId>; 3],
    /// An index into [`super::Stack::ropes`].
    pub rope: Option<usize>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f64,
    pub growth: Option<QueryGrowth>,
    /// A tanh keeps each score below this.
    pub soft_cap: Option<f64>,
    /// ALiBi: by head, what a score loses for each token between its query and its key.
    pub slopes: Option<Vec<f32>>,
    pub relative: Option<Arc<RelativePositions>>,
    /// By head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<ModuleId>,
    pub window: Window,
    /// The sigmoid of a gate multiplies each value of the result.
    pub is_gated: bool,
    /// The earlier attention whose keys and values it reads, counted among those that have any.
    pub borrows: Option<usize>,
    /// For cross-attention: the keys and the values, which are made of the tower's rows.
    pub cross: Option<Projection>,
    pub output: ModuleId,
}

impl AttentionSpec {
    /// With the same modules, of which those for keys and values now read the tower's rows.
    pub(crate) fn into_cross(mut self) -> Self {
        let modules = self.qkv.modules.split_off(1);
        let widths = self.qkv.widths.split_off(1);
        Self { cross: Some(Projection { modules, widths }), window: Window::ALL, ..self }
    }

    pub fn has_own_keys(&self) -> bool {
        self.borrows.is_none() && self.cross.is_none()
    }
}

/// Llama 4's and Ministral 3's: queries grow with the logarithm of their position.
#[derive(Clone, Copy)]
pub struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

/// How many positions a token sees on each side of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Window {
    pub before: usize,
    pub after: usize,
}

impl QueryGrowth {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.rate * ((position / self.period) as f32).ln_1p()
    }
}

impl Window {
    pub const ALL: Self = Self { before: usize::MAX, after: usize::MAX };
    pub const CAUSAL: Self = Self { before: usize::MAX, after: 0 };

    /// A causal one of `size` positions, a token's own included.
    pub fn sliding(size: Option<usize>) -> Self {
        Self { before: size.and_then(|size| size.checked_sub(1)).unwrap_or(usize::MAX), after: 0 }
    }
}
