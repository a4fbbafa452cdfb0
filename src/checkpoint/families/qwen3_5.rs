//! Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    llama::Llama,
    sizes::{Sizes, has_type},
};
use crate::{
    activation::Activation,
    json_file::{JsonFile, MAX_SIZE},
    modules::{Interleaving, Norm, Scope},
    rope::Rope,
    spec::{AttentionSpec, Body, Branch, DeltaNetSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    tokenizer: Style::Usually(Class::Qwen3_5),
    describe,
};

/// Several times what any published model has.
const MAX_TAPS: usize = 64;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    spec(config, |model, layer, mixer| Ok(model.dense_block(layer, mixer)))
}

/// `block` is given each layer's mixer.
pub fn spec(
    config: &JsonFile,
    block: impl Fn(&Llama, &mut Scope<'_>, Body) -> Result<Vec<Branch>>,
) -> Result<ModelSpec> {
    let config = &config.with_defaults(
        json!({"head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25}),
    );
    let epsilon = config.epsilon_or("rms_norm_eps", 1e-6)?;
    let model = Llama { norm: Norm::RmsPlusOne(epsilon), ..Llama::with_attention_bias(config)? };
    if model.activation != Activation::Silu {
        return Err(config.unimplemented("hidden_act"));
    }
    let period = config.size_or("full_attention_interval", 4)?;
    // Its three kinds of position differ only within images.
    let rope = Rope::of_part(config, &Rope::parameters(config)?, model.sizes.head_size)?;
    let spec = model.spec(vec![rope], |layer, index| {
        let is_linear = has_type(config, index, "linear_attention")?;
        let mixer = match is_linear.unwrap_or(!(index + 1).is_multiple_of(period)) {
            true => delta_net(config, layer, model.sizes.hidden, epsilon)?.into(),
            false => attention(&model, layer).into(),
        };
        block(&model, layer, mixer)
    })?;
    if spec.attentions().next().is_none() {
        return Err(config.lack("layer_types with no full_attention is not implemented"));
    }
    Ok(spec)
}

fn attention(model: &Llama, layer: &mut Scope<'_>) -> AttentionSpec {
    let Llama { sizes: sizes @ Sizes { hidden, head_size, .. }, qkv_bias, .. } = model;
    let [queries, keys, values] = sizes.qkv_widths();
    let by_head = Interleaving { parts: 2, run: *head_size };
    let gated = layer.interleaved("self_attn.q_proj", by_head, [*hidden, queries], *qkv_bias);
    let parts = [("self_attn.k_proj", keys), ("self_attn.v_proj", values)];
    let qkv = gated.then(layer.separate(&parts, *hidden, *qkv_bias));
    let output = layer.linear("self_attn.o_proj", queries, *hidden, *qkv_bias);
    AttentionSpec {
        norms: model.qk_norms(layer),
        rope: Some(0),
        is_gated: true,
        ..sizes.attention(qkv, output, Window::CAUSAL)
    }
}

fn delta_net(
    config: &JsonFile,
    layer: &mut Scope<'_>,
    hidden: usize,
    epsilon: f64,
) -> Result<DeltaNetSpec> {
    let key_heads = config.size_or("linear_num_key_heads", 16)?;
    let value_heads = config.size_or("linear_num_value_heads", 32)?;
    let key_size = config.size_or("linear_key_head_dim", 128)?;
    let value_size = config.size_or("linear_value_head_dim", 128)?;
    let taps = config.size_or("linear_conv_kernel_dim", 4)?;
    let keys = key_heads * key_size;
    let values = value_heads * value_size;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.refuse(format_args!(
            "linear_num_key_heads, {key_heads}, does not divide linear_num_value_heads, {value_heads}"
        )));
    }
    if keys.max(values) > MAX_SIZE || taps > MAX_TAPS {
        return Err(config.refuse("the linear_ sizes are too large"));
    }
    let others = [
        ("linear_attn.in_proj_z", values),
        ("linear_attn.in_proj_b", value_heads),
        ("linear_attn.in_proj_a", value_heads),
    ];
    let qkv = layer.fused("linear_attn.in_proj_qkv", &[keys, keys, values], hidden, false);
    Ok(DeltaNetSpec {
        input: qkv.then(layer.separate(&others, hidden, false)),
        convolution: layer.convolution("linear_attn.conv1d", 2 * keys + values, taps),
        taps,
        key_heads,
        value_heads,
        key_size,
        value_size,
        decay: ["linear_attn.A_log", "linear_attn.dt_bias"]
            .map(|name| layer.parameter(name, value_heads)),
        norm: layer.norm("linear_attn.norm", value_size, Norm::Rms(epsilon), false),
        output: layer.linear("linear_attn.out_proj", values, hidden, false),
    })
}
