//! Gemma 4. Its full layers have wider heads. The small models give each block an input of its own
//! and borrow the last layers' keys, and another has experts beside its MLP.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    gemma2,
    llama::Llama,
    mixture::Mixture,
    sizes::{Sizes, is_sliding_or, soft_cap},
};
use crate::{
    json_file::JsonFile,
    modules::{Norm, Scope},
    rope::Rope,
    spec::{AttentionSpec, Branch, ExpertsSpec, MlpSpec, ModelSpec, Norms, PerBlockInput, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    class: "Gemma4ForCausalLM",
    tokenizer: Style::Usually(Class::Gemma),
    describe,
};

struct Gemma<'a> {
    config: &'a JsonFile,
    model: Llama,
    /// By layer.
    is_sliding: Vec<bool>,
    /// How many of the first layers have their own keys and values.
    lenders: usize,
    input_width: usize,
}

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &gemma2::with_defaults(config).with_defaults(json!({
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }));
    let gemma = Gemma::read(config)?;
    let Sizes { vocabulary, hidden, layers, .. } = gemma.model.sizes;
    let rope = |layer_type, theta, is_sliding| {
        let first = gemma.is_sliding.iter().position(|&each| each == is_sliding);
        let size = gemma.sizes(first.unwrap_or(0))?.head_size;
        Rope::of_whole_heads(config, &Rope::layer_parameters(config, layer_type, theta)?, size)
    };
    let ropes = vec![rope("full_attention", 1e6, false)?, rope("sliding_attention", 1e4, true)?];
    let mut spec = gemma.model.spec(ropes, |layer, index| gemma.block(layer, index))?;
    spec.modules.aliases = &[(".router.scale", ".router.norm.weight")];
    spec.stack.input.scale = Some((hidden as f64).sqrt());
    spec.logits.soft_cap = soft_cap(config, "final_logit_softcapping", None)?;
    if let width @ 1.. = gemma.input_width {
        let rows = config.size_or("vocab_size_per_layer_input", 262_144)?;
        if rows < vocabulary {
            return Err(config.refuse("vocab_size_per_layer_input is less than vocab_size"));
        }
        let mut top = spec.modules.under("");
        spec.stack.input.per_block = Some(PerBlockInput {
            table: top.embedding("embed_tokens_per_layer", rows, layers * width),
            projection: top.linear("per_layer_model_projection", hidden, layers * width, false),
            norm: top.norm("per_layer_projection_norm", width, gemma.model.norm, false),
        });
    }
    for index in gemma.lenders..layers {
        let unread = ["k_proj", "v_proj", "k_norm"];
        spec.modules.unread.extend(unread.map(|name| format!("layers.{index}.self_attn.{name}")));
    }
    Ok(spec)
}

impl<'a> Gemma<'a> {
    fn read(config: &'a JsonFile) -> Result<Self> {
        let model = gemma2::read(config, Norm::Rms)?;
        let layers = model.sizes.layers;
        let is_sliding = |index| Ok(is_sliding_or(config, index, 6)? && index + 1 < layers);
        const WIDTH: &str = "hidden_size_per_layer_input";
        Ok(Self {
            is_sliding: (0..layers).map(is_sliding).collect::<Result<_>>()?,
            lenders: layers.saturating_sub(config.or("num_kv_shared_layers", 0)?),
            input_width: if config.or(WIDTH, 1)? == 0 { 0 } else { config.size_or(WIDTH, 256)? },
            config,
            model,
        })
    }

    fn keys_are_values(&self, index: usize) -> Result<bool> {
        Ok(self.config.or("attention_k_eq_v", false)? && !self.is_sliding[index])
    }

    /// Newer configs list what differs in each layer, and older ones in all the full layers.
    fn sizes(&self, index: usize) -> Result<Sizes> {
        let config = self.config;
        let mut own = config.clone();
        if config.fields.contains_key("per_layer_config") {
            let all = config.section(&["per_layer_config"])?;
            let key = all.fields.keys().find(|key| key.parse() == Ok(index));
            let changes = all.section(key.map(String::as_str).as_slice())?;
            let is_known = |key: &&String| ["head_dim", "num_key_value_heads"].contains(&&key[..]);
            if let Some(key) = changes.fields.keys().find(|key| !is_known(key)) {
                return Err(
                    config.lack(format_args!("{key} in per_layer_config is not implemented"))
                );
            }
            own.fields.extend(changes.fields);
        } else if !self.is_sliding[index] {
            own.set("head_dim", config.size_or("global_head_dim", 512)?);
            if self.keys_are_values(index)?
                && let Some(heads) = config.get::<usize>("num_global_key_value_heads")?
            {
                own.set("num_key_value_heads", heads);
            }
        }
        Ok(Llama::read(&own)?.sizes)
    }

    fn block(&self, layer: &mut Scope<'_>, index: usize) -> Result<Vec<Branch>> {
        let Self { config, model, input_width, .. } = self;
        let Sizes { hidden, intermediate, .. } = model.sizes;
        let attention = self.attention(layer, index)?;
        let is_doubled = config.or("use_double_wide_mlp", false)? && index >= self.lenders;
        let mlp = model.mlp_at(layer, "mlp", intermediate << u8::from(is_doubled));
        let mut branches = gemma2::block(model, layer, attention, mlp);
        if config.or("enable_moe_block", false)? {
            let first = model.norm(layer, "post_feedforward_layernorm_1");
            let norms = Norms {
                both: branches[1].norms.output.replace(first),
                output: Some(model.norm(layer, "post_feedforward_layernorm_2")),
                ..Norms::pre(model.norm(layer, "router.norm"))
            };
            branches.push(Branch::parallel(norms, self.experts(layer)?));
        }
        if let width @ 1.. = *input_width {
            let input = layer.fused("per_layer_input_gate", &[width], hidden, false);
            let output = layer.linear("per_layer_projection", width, hidden, false);
            let mlp = MlpSpec::new(input, model.activation, output);
            let output = Some(model.norm(layer, "post_per_layer_input_norm"));
            let norms = Norms { output, ..Norms::default() };
            branches.push(Branch::new(norms, MlpSpec { block_input: Some(index), ..mlp }));
        }
        if let Some(last) = branches.last_mut() {
            last.gain = Some(layer.parameter("layer_scalar", 1));
        }
        Ok(branches)
    }

    fn attention(&self, layer: &mut Scope<'_>, index: usize) -> Result<AttentionSpec> {
        let Llama { norm, qkv_bias, .. } = self.model;
        let sizes @ Sizes { hidden, head_size, .. } = self.sizes(index)?;
        let is_sliding = self.is_sliding[index];
        let [queries, keys, _] = sizes.qkv_widths();
        let mut parts = vec![("self_attn.q_proj", queries)];
        let mut norms = [Some(layer.norm("self_attn.q_norm", head_size, norm, false)), None, None];
        let mut borrows = None;
        if index < self.lenders {
            let values =
                if self.keys_are_values(index)? { "self_attn.k_proj" } else { "self_attn.v_proj" };
            parts.extend([("self_attn.k_proj", keys), (values, keys)]);
            norms[1] = Some(layer.norm("self_attn.k_norm", head_size, norm, false));
            norms[2] = Some(layer.unweighted_norm("self_attn.v_norm", head_size, norm));
        } else {
            borrows = self.is_sliding[..self.lenders].iter().rposition(|&each| each == is_sliding);
            let lent = borrows.map(|lender| self.sizes(lender)).transpose()?;
            if lent.is_none_or(|lent| lent.qkv_widths() != sizes.qkv_widths()) {
                let cause =
                    format!("num_kv_shared_layers leaves no keys that layer {index} can read");
                return Err(self.config.refuse(cause));
            }
        }
        let first = self.is_sliding.iter().position(|&each| each == is_sliding).unwrap_or(index);
        if self.sizes(first)?.head_size != head_size {
            return Err(self.config.refuse("layers of one type must have one head_dim"));
        }
        let size = self.config.size_or("sliding_window", 512)?;
        let qkv = layer.separate(&parts, hidden, qkv_bias);
        let output = layer.linear("self_attn.o_proj", queries, hidden, qkv_bias);
        Ok(AttentionSpec {
            norms,
            rope: Some(usize::from(is_sliding)),
            scale: 1.0,
            borrows,
            ..sizes.attention(qkv, output, Window::sliding(is_sliding.then_some(size)))
        })
    }

    fn experts(&self, layer: &mut Scope<'_>) -> Result<ExpertsSpec> {
        let Self { config, model, .. } = self;
        let mixture = Mixture::read(config, "top_k_experts", "moe_intermediate_size")?;
        Ok(ExpertsSpec {
            router_scale: (model.sizes.hidden as f64).powf(-0.5),
            gains: Some(layer.parameter("router.per_expert_scale", mixture.count)),
            norm: Some(model.norm(layer, "pre_feedforward_layernorm_2")),
            ..mixture.spec(model, layer, "router.proj", "experts")
        })
    }
}
