//! What the families with experts share.

use berth_core::error::Result;

use super::llama::Llama;
use crate::{
    json_file::JsonFile,
    modules::{Projection, Scope},
    spec::{ExpertsSpec, MlpSpec, Routing},
};

/// In all of a model's blocks. Several times what any published model has.
const MAX_EXPERTS: usize = 1 << 18;

pub struct Mixture {
    pub count: usize,
    pub chosen: usize,
    /// Each expert's inner one.
    pub width: usize,
}

impl Mixture {
    pub fn read(config: &JsonFile, chosen_key: &str, width_key: &str) -> Result<Self> {
        let key = if config.is_set("num_experts") { "num_experts" } else { "num_local_experts" };
        let count = config.size(key)?;
        let chosen = config.size(chosen_key)?;
        if count * config.size("num_hidden_layers")? > MAX_EXPERTS {
            return Err(config.refuse(format_args!("{key} cannot be {count}")));
        }
        if chosen > count {
            return Err(
                config.refuse(format_args!("{chosen_key}, {chosen}, exceeds {key}, {count}"))
            );
        }
        Ok(Self { count, chosen, width: config.size(width_key)? })
    }

    /// With Llama's MLPs, which are numbered under the path `experts`.
    pub fn spec(
        &self,
        model: &Llama,
        layer: &mut Scope<'_>,
        router: &str,
        experts: &str,
    ) -> ExpertsSpec {
        let router = layer.router(router, model.sizes.hidden, self.count, false);
        let expert = |index| model.mlp_at(layer, &format!("{experts}.{index}"), self.width);
        of(router, self.chosen, (0..self.count).map(expert).collect())
    }
}

/// The chosen ones' weights add up to one.
pub fn of(router: Projection, chosen: usize, experts: Vec<MlpSpec>) -> ExpertsSpec {
    ExpertsSpec {
        router,
        router_scale: 1.0,
        routing: Routing::SoftmaxOfChosen,
        chosen,
        gains: None,
        norm: None,
        experts,
    }
}
