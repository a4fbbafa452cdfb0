//! The blocks of the first Transformer, with layer norms and biases, as many families still have them.

use berth_core::error::Result;

use super::sizes::{SizeKeys, Sizes};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{ModuleId, Norm, Scope},
    spec::{AttentionSpec, Body, Branch, MlpSpec, Norms, Window},
};

pub struct Transformer {
    pub sizes: Sizes,
    pub norm: Norm,
    pub activation: Activation,
    /// Each norm comes before its branch, and not after the sum.
    pub norms_first: bool,
    /// Of the queries, the keys and the values.
    pub biases: [bool; 3],
}

impl Transformer {
    /// With its norms first. The config has its family's defaults.
    pub fn read(config: &JsonFile, keys: &SizeKeys) -> Result<Self> {
        Ok(Self {
            sizes: Sizes::read(config, keys)?,
            norm: Norm::Layer(config.epsilon_or("layer_norm_eps", 1e-5)?),
            activation: Activation::read(config, "hidden_act", Activation::Gelu)?,
            norms_first: true,
            biases: [true; 3],
        })
    }

    /// Its modules are `q_proj`, `k_proj`, `v_proj` and `output`, under `path`.
    pub fn attention(
        &self,
        layer: &mut Scope<'_>,
        [path, output]: [&str; 2],
        window: Window,
    ) -> AttentionSpec {
        let hidden = self.sizes.hidden;
        let mut part = |name: &str, has_bias| {
            layer.fused(&format!("{path}.{name}_proj"), &[hidden], hidden, has_bias)
        };
        let [queries, keys, values] = self.biases;
        let qkv = part("q", queries).then(part("k", keys)).then(part("v", values));
        let output = layer.linear(&format!("{path}.{output}"), hidden, hidden, true);
        self.sizes.attention(qkv, output, window)
    }

    pub fn mlp(&self, layer: &mut Scope<'_>, [input, output]: [&str; 2]) -> MlpSpec {
        let Sizes { hidden, intermediate, .. } = self.sizes;
        let input = layer.fused(input, &[intermediate], hidden, true);
        MlpSpec::new(input, self.activation, layer.linear(output, intermediate, hidden, true))
    }

    pub fn branch(&self, layer: &mut Scope<'_>, norm: &str, body: impl Into<Body>) -> Branch {
        let norm = self.norm(layer, norm);
        Branch::new(if self.norms_first { Norms::pre(norm) } else { Norms::post(norm) }, body)
    }

    pub fn norm(&self, layer: &mut Scope<'_>, name: &str) -> ModuleId {
        layer.norm(name, self.sizes.hidden, self.norm, true)
    }
}
