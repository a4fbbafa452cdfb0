//! T5 and Flan-T5: an encoder and a decoder with no biases, whose scores have a bias for each distance.

use std::sync::Arc;

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    seq2seq,
    sizes::{SizeKeys, Sizes, check_layers},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Modules, Norm, Scope},
    spec::{
        AttentionSpec, Body, Branch, Buckets, Front, MlpSpec, ModelSpec, Norms, RelativePositions,
        Stack, TableUsage, Window,
    },
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "t5",
    class: "T5ForConditionalGeneration",
    tokenizer: Style::Usually(Class::T5),
    describe,
};

const KEYS: SizeKeys = SizeKeys {
    hidden: "d_model",
    intermediate: "d_ff",
    layers: "num_layers",
    heads: "num_heads",
    positions: "n_positions",
    has_head_keys: true,
};

/// It has no table of positions, and takes more tokens than its config names.
const LONGEST: usize = 4096;
/// Several times what any published model has.
const MAX_REACH: usize = 1 << 16;

struct T5 {
    sizes: Sizes,
    norm: Norm,
    activation: Activation,
    is_gated: bool,
    buckets: usize,
    reach: usize,
}

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = T5::read(config)?;
    let Sizes { vocabulary, hidden, layers, positions, .. } = model.sizes;
    let mut modules = seq2seq::modules(vocabulary, hidden);
    modules.unread.push("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.".into());
    let encoder = model.stack(&mut modules, "encoder", layers);
    let key = "num_decoder_layers";
    let layers = check_layers(config, key, config.size_or(key, layers)?)?;
    let decoder = model.stack(&mut modules, "decoder", layers);
    modules.add_lm_head("lm_head", true);

    let config = &config.with_defaults(json!({"decoder_start_token_id": 0}));
    let lengths = [positions.max(LONGEST); 2];
    let mut spec = seq2seq::spec(config, modules, Front::Tokens, [encoder, decoder], lengths)?;
    // transformers 4 said this by tying the head, and 5 ties it in any case.
    if config.or("scale_decoder_outputs", config.or("tie_word_embeddings", true)?)? {
        spec.logits.scale = Some(1.0 / (hidden as f64).sqrt());
    }
    Ok(spec)
}

impl T5 {
    fn read(config: &JsonFile) -> Result<Self> {
        let kind = config.or("feed_forward_proj", "relu".to_owned())?;
        let name =
            if kind == "gated-gelu" { "gelu_new" } else { kind.trim_start_matches("gated-") };
        let config = &config.with_defaults(json!({
            "head_dim": config.size_or("d_kv", 64)?,
            "n_positions": 512,
            "dense_act_fn": name,
        }));
        let buckets = config.size_or("relative_attention_num_buckets", 32)?;
        let reach = config.size_or("relative_attention_max_distance", 128)?;
        if buckets < 4 || !(buckets / 2 + 1..=MAX_REACH).contains(&reach) {
            return Err(config.refuse(format_args!(
                "relative_attention_max_distance cannot be {reach}, with {buckets} buckets"
            )));
        }
        Ok(Self {
            sizes: Sizes::read(config, &KEYS)?,
            norm: Norm::Rms(config.epsilon_or("layer_norm_epsilon", 1e-6)?),
            activation: Activation::read(config, "dense_act_fn", Activation::Relu)?,
            is_gated: config.or("is_gated_act", kind.starts_with("gated-"))?,
            buckets,
            reach,
        })
    }

    fn stack(&self, modules: &mut Modules, name: &str, layers: usize) -> Stack {
        let Sizes { hidden, heads, .. } = self.sizes;
        let is_decoder = name == "decoder";
        let mut first = modules.under(format!("{name}.block.0.layer.0.SelfAttention."));
        let relative = Arc::new(RelativePositions {
            table: first.table("relative_attention_bias", self.buckets, heads),
            buckets: Buckets::new(self.reach, |ahead| self.bucket(ahead, is_decoder)),
            usage: TableUsage::Bias,
        });
        let mut blocks = Vec::new();
        for index in 0..layers {
            let mut layer = modules.under(format!("{name}.block.{index}.layer."));
            let mut own = self.attention(&mut layer, "0.SelfAttention");
            own.relative = Some(relative.clone());
            own.window = if is_decoder { Window::CAUSAL } else { Window::ALL };
            let mut bodies = vec![own.into()];
            if is_decoder {
                bodies.push(self.attention(&mut layer, "1.EncDecAttention").into_cross().into());
            }
            bodies.push(self.mlp(&mut layer, &format!("{}.DenseReluDense", bodies.len())).into());
            let branch = |(place, body): (usize, Body)| {
                let norm = layer.norm(&format!("{place}.layer_norm"), hidden, self.norm, false);
                Branch::new(Norms::pre(norm), body)
            };
            blocks.push(bodies.into_iter().enumerate().map(branch).collect());
        }
        let path = format!("{name}.final_layer_norm");
        let final_norm = Some(modules.under("").norm(&path, hidden, self.norm, false));
        Stack { final_norm, ..Stack::new(hidden, blocks) }
    }

    fn attention(&self, layer: &mut Scope<'_>, path: &str) -> AttentionSpec {
        let hidden = self.sizes.hidden;
        let [width, ..] = self.sizes.qkv_widths();
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| format!("{path}.{name}"));
        let qkv = layer.separate(&[(&q, width), (&k, width), (&v, width)], hidden, false);
        let output = layer.linear(&o, width, hidden, false);
        AttentionSpec { scale: 1.0, ..self.sizes.attention(qkv, output, Window::ALL) }
    }

    fn mlp(&self, layer: &mut Scope<'_>, path: &str) -> MlpSpec {
        let Sizes { hidden, intermediate, .. } = self.sizes;
        let [plain, gate, up, down] =
            ["wi", "wi_0", "wi_1", "wo"].map(|name| format!("{path}.{name}"));
        let input = match self.is_gated {
            true => layer.separate(&[(&gate, intermediate), (&up, intermediate)], hidden, false),
            false => layer.separate(&[(&plain, intermediate)], hidden, false),
        };
        MlpSpec::new(input, self.activation, layer.linear(&down, intermediate, hidden, false))
    }

    /// Half of a side's buckets hold one distance each, and the rest grow with the logarithm. That is
    /// in FP32 as transformers has it, since some distances fall on an edge.
    fn bucket(&self, ahead: i64, is_decoder: bool) -> u32 {
        let count = if is_decoder { self.buckets } else { self.buckets / 2 } as u32;
        let distance = if is_decoder { ahead.min(0) } else { ahead }.unsigned_abs() as u32;
        let side = if ahead > 0 && !is_decoder { count } else { 0 };
        let exact = count / 2;
        if distance < exact {
            return side + distance;
        }
        let range = (self.reach as f64 / f64::from(exact)).ln() as f32;
        let share = (distance as f32 / exact as f32).ln() / range;
        side + (exact + (share * (count - exact) as f32) as u32).min(count - 1)
    }
}
