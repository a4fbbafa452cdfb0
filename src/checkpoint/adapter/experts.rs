//! PEFT's `target_parameters` on a tensor that has all of a block's experts, as a pair of matrices
//! for each expert's own layers.

use std::collections::BTreeMap;

use berth_core::tensor::HostTensor;

use super::config::Config;
use crate::modules::{ModuleId, Modules};

const A: &str = ".lora_A.weight";
const B: &str = ".lora_B.weight";

pub struct Pair {
    pub module: ModuleId,
    /// The stacked tensor's, which is what the adapter's patterns are matched against.
    pub path: String,
    /// As the adapter's file has the first of the two.
    pub name: String,
    pub a: HostTensor,
    pub b: HostTensor,
}

/// Takes out the tensors that it can place.
pub fn take(
    tensors: &mut BTreeMap<String, HostTensor>,
    config: &Config,
    modules: &Modules,
) -> Result<Vec<Pair>, String> {
    let names =
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(A)?.to_owned())));
    let mut pairs = Vec::new();
    for name in names {
        // PEFT wraps the experts once for each tensor, and only the shapes tell the two apart.
        let owner =
            name.strip_prefix("base_model.model.").unwrap_or(&name).trim_end_matches(".base_layer");
        let [a, b] = [A, B].map(|ending| format!("{name}{ending}"));
        let Some(matrices) = tensors.get(&a).zip(tensors.get(&b)) else { continue };
        let Some(found) = unstack(owner, &a, matrices, modules) else { continue };
        let is_transposed = modules.all[found[0].module].shape.is_transposed();
        if !is_transposed && !config.orients_experts() {
            return Err(format!(
                "{a} is from a PEFT before 0.19, which took the experts' inputs for their outputs"
            ));
        }
        pairs.extend(found);
        tensors.remove(&a);
        tensors.remove(&b);
    }
    Ok(pairs)
}

fn unstack(
    owner: &str,
    name: &str,
    (a, b): (&HostTensor, &HostTensor),
    modules: &Modules,
) -> Option<Vec<Pair>> {
    let find = |expert: usize, layer: &str| modules.find(&format!("{owner}.{expert}.{layer}"));
    let count = modules.count_experts(owner);
    let (&[ranks, inputs], &[outputs, same]) = (a.shape(), b.shape()) else { return None };
    let rank = ranks.checked_div(count).filter(|rank| rank * count == ranks && same == ranks)?;
    let fits = |(_, layers): &(&str, &[&str])| {
        let sides = layers.iter().map(|layer| Some(modules.all[find(0, layer)?].shape.sides()));
        sides.into_iter().all(|sides| {
            sides.is_some_and(|(from, to)| (from, to * layers.len()) == (inputs, outputs))
        })
    };
    let stacks: [(_, &[_]); 3] = [
        ("gate_up_proj", &["gate_up_proj"]),
        ("gate_up_proj", &["gate_proj", "up_proj"]),
        ("down_proj", &["down_proj"]),
    ];
    let (stack, layers) = stacks.into_iter().find(fits)?;
    let height = outputs / layers.len();
    let mut pairs = Vec::new();
    for expert in 0..count {
        // `a` has one expert after another, and `b` one rank after another.
        let columns = (expert..ranks).step_by(count).map(|column| column..column + 1);
        let own = b.pick(1, &Vec::from_iter(columns));
        for (index, layer) in layers.iter().enumerate() {
            pairs.push(Pair {
                module: find(expert, layer)?,
                path: format!("{owner}.{stack}"),
                name: name.to_owned(),
                a: a.slice_rows(expert * rank..(expert + 1) * rank),
                b: own.slice_rows(index * height..(index + 1) * height),
            });
        }
    }
    Some(pairs)
}
