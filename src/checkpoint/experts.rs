//! A tensor that has all of a block's experts, as each expert's own. Other files save them apart.

use berth_core::tensor::HostTensor;

use crate::modules::Modules;

const FUSED: &str = "gate_up_proj";
const HALVES: [&str; 2] = ["gate_proj", "up_proj"];

/// Views of it by name, if it is such a tensor and has the right number of experts.
pub fn unstack(
    name: &str,
    tensor: &HostTensor,
    modules: &Modules,
) -> Option<Vec<(String, HostTensor)>> {
    let (owner, stacked) = name.rsplit_once("experts.")?;
    let (layer, ending) = stacked.split_once("_proj").filter(|_| !stacked.contains('.'))?;
    let layer = format!("{layer}_proj");
    let ending = ending.strip_prefix('_').unwrap_or("weight");
    let path = |expert: usize, layer: &str| format!("{owner}experts.{expert}.{layer}");
    let count = modules.count_experts(&format!("{owner}experts"));
    if tensor.rows() != Some(count) {
        return None;
    }
    let is_halved = layer == FUSED && modules.find(&path(0, FUSED)).is_none();
    let mut parts = Vec::new();
    for expert in 0..count {
        let own = tensor.row(expert);
        let named = |layer, tensor| (format!("{}.{ending}", path(expert, layer)), tensor);
        if is_halved {
            let rows = own.rows()?;
            parts.push(named(HALVES[0], own.slice_rows(0..rows / 2)));
            parts.push(named(HALVES[1], own.slice_rows(rows / 2..rows)));
        } else {
            parts.push(named(&layer, own));
        }
    }
    Some(parts)
}
