//! What an adapter does to one module.

use berth_core::tensor::HostTensor;

#[derive(Default)]
pub struct Change {
    pub weight: Option<HostTensor>,
    pub bias: Option<HostTensor>,
    /// Rows of the weight that are replaced.
    pub rows: Option<(Vec<u32>, HostTensor)>,
    pub low_rank: Option<LowRank>,
}

/// Adds `scale * (x · aᵀ · bᵀ + bias)`.
pub struct LowRank {
    pub a: HostTensor,
    pub b: HostTensor,
    pub scale: f64,
    pub bias: Option<HostTensor>,
    /// DoRA: the length that each output's weights are then given.
    pub magnitude: Option<HostTensor>,
}

impl Change {
    pub fn weight_count(&self) -> usize {
        let low_rank = self.low_rank.iter().flat_map(|pair| [&pair.a, &pair.b]);
        let rows = self.rows.iter().map(|(_, values)| values);
        let tensors = self.weight.iter().chain(&self.bias).chain(rows).chain(low_rank);
        tensors.map(|tensor| tensor.elements().len()).sum()
    }
}
