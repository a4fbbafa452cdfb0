//! What Nomic and GTE share: BERT with rotary positions and gated MLPs.

use berth_core::error::Result;

use super::{
    bert::{Bert, Names},
    sizes::{SizeKeys, Sizes},
};
use crate::{
    json_file::JsonFile,
    modules::Modules,
    rope::Rope,
    spec::{AttentionSpec, Branch, MlpSpec, ModelSpec, Norms, Window},
};

pub fn read(config: &JsonFile) -> Result<Bert> {
    Ok(Bert { has_positions: false, ..Bert::read(config, &SizeKeys::LLAMA)? })
}

/// Of `names`, only those of the heads are used. The MLP's first layers never have biases.
pub fn spec(config: &JsonFile, model: &Bert, names: &Names, has_bias: bool) -> Result<ModelSpec> {
    let Sizes { hidden, intermediate, head_size, .. } = model.sizes;
    let [queries, keys, values] = model.sizes.qkv_widths();
    let block = |modules: &mut Modules, index: usize| {
        let mut layer = modules.under(format!("layers.{index}.self_attn."));
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", values)];
        let qkv = layer.separate(&parts, hidden, has_bias);
        let output = layer.linear("o_proj", queries, hidden, has_bias);
        let attention =
            AttentionSpec { rope: Some(0), ..model.sizes.attention(qkv, output, Window::ALL) };
        let mut layer = modules.under(format!("layers.{index}."));
        let parts = ["mlp.gate_proj", "mlp.up_proj"].map(|name| (name, intermediate));
        let input = layer.separate(&parts, hidden, false);
        let output = layer.linear("mlp.down_proj", intermediate, hidden, has_bias);
        let mut norms = |name| Norms::post(layer.norm(name, hidden, model.norm, true));
        vec![
            Branch::new(norms("post_attention_layernorm"), attention),
            Branch::new(norms("post_mlp_layernorm"), MlpSpec::new(input, model.activation, output)),
        ]
    };
    let rope = Rope::read(config, head_size)?;
    let mut spec = ModelSpec { max_length: rope.max_length(), ..model.spec_with(names, block) };
    spec.stack.ropes = vec![rope];
    Ok(spec)
}
