//! Llama, and the parts of it that other families start from.

use berth_core::error::Result;

use super::{
    family::Family,
    sizes::{SizeKeys, Sizes},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{ModuleId, Modules, Norm, Scope},
    rope::Rope,
    spec::{AttentionSpec, Body, Branch, MlpSpec, ModelSpec, Norms, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    tokenizer: Style::Usually(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Llama::with_biases(config)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, _| {
        let attention = model.attention(layer);
        Ok(model.dense_block(layer, attention))
    })
}

/// A multimodal checkpoint has its text model under one of the first four.
const PREFIXES: &[&str] = &[
    "model.language_model.",
    "model.text_model.",
    "language_model.model.",
    "language_model.",
    "model.",
    "transformer.",
];

pub struct Llama {
    pub sizes: Sizes,
    pub norm: Norm,
    pub activation: Activation,
    pub is_tied: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
}

impl Llama {
    /// With no biases.
    pub fn read(config: &JsonFile) -> Result<Self> {
        Ok(Self {
            sizes: Sizes::read(config, &SizeKeys::LLAMA)?,
            norm: Norm::Rms(config.epsilon_or("rms_norm_eps", 1e-6)?),
            activation: Activation::read(config, "hidden_act", Activation::Silu)?,
            is_tied: config.or("tie_word_embeddings", false)?,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
        })
    }

    /// With those that `attention_bias` asks for.
    pub fn with_attention_bias(config: &JsonFile) -> Result<Self> {
        let has_bias = config.or("attention_bias", false)?;
        Ok(Self { qkv_bias: has_bias, output_bias: has_bias, ..Self::read(config)? })
    }

    /// With those of `mlp_bias` too.
    pub fn with_biases(config: &JsonFile) -> Result<Self> {
        Ok(Self { mlp_bias: config.or("mlp_bias", false)?, ..Self::with_attention_bias(config)? })
    }

    /// `block` describes the layer with each index, whose modules it names within that layer.
    pub fn spec(
        &self,
        ropes: Vec<Rope>,
        block: impl Fn(&mut Scope<'_>, usize) -> Result<Vec<Branch>>,
    ) -> Result<ModelSpec> {
        let Sizes { vocabulary, hidden, layers, positions, .. } = self.sizes;
        let mut modules = Modules::new(PREFIXES, "embed_tokens", vocabulary, hidden);
        let blocks =
            (0..layers).map(|index| block(&mut modules.under(format!("layers.{index}.")), index));
        let blocks = blocks.collect::<Result<_>>()?;
        let final_norm = Some(self.norm(&mut modules.under(""), "norm"));
        modules.add_lm_head("lm_head", self.is_tied);
        let max_length = ropes.iter().map(Rope::max_length).min().unwrap_or(positions);
        let mut spec = ModelSpec::new(modules, blocks, max_length);
        spec.stack.final_norm = final_norm;
        spec.stack.ropes = ropes;
        Ok(spec)
    }

    /// With a norm before each of the two.
    pub fn block(
        &self,
        layer: &mut Scope<'_>,
        mixer: impl Into<Body>,
        mlp: impl Into<Body>,
    ) -> Vec<Branch> {
        vec![
            Branch::new(Norms::pre(self.norm(layer, "input_layernorm")), mixer),
            Branch::new(Norms::pre(self.norm(layer, "post_attention_layernorm")), mlp),
        ]
    }

    /// With the usual MLP.
    pub fn dense_block(&self, layer: &mut Scope<'_>, mixer: impl Into<Body>) -> Vec<Branch> {
        let mlp = self.mlp(layer);
        self.block(layer, mixer, mlp)
    }

    /// Causal, and turned by the first of the ropes.
    pub fn attention(&self, layer: &mut Scope<'_>) -> AttentionSpec {
        let hidden = self.sizes.hidden;
        let [queries, keys, values] = self.sizes.qkv_widths();
        let parts = [
            ("self_attn.q_proj", queries),
            ("self_attn.k_proj", keys),
            ("self_attn.v_proj", values),
        ];
        let qkv = layer.separate(&parts, hidden, self.qkv_bias);
        let output = layer.linear("self_attn.o_proj", queries, hidden, self.output_bias);
        AttentionSpec { rope: Some(0), ..self.sizes.attention(qkv, output, Window::CAUSAL) }
    }

    pub fn mlp(&self, layer: &mut Scope<'_>) -> MlpSpec {
        self.mlp_at(layer, "mlp", self.sizes.intermediate)
    }

    pub fn mlp_at(&self, layer: &mut Scope<'_>, path: &str, width: usize) -> MlpSpec {
        let hidden = self.sizes.hidden;
        let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("{path}.{name}_proj"));
        let input = layer.separate(&[(&gate, width), (&up, width)], hidden, self.mlp_bias);
        MlpSpec::new(input, self.activation, layer.linear(&down, width, hidden, self.mlp_bias))
    }

    /// Over the hidden width.
    pub fn norm(&self, layer: &mut Scope<'_>, name: &str) -> ModuleId {
        layer.norm(name, self.sizes.hidden, self.norm, false)
    }

    /// Over each head of queries, and of keys.
    pub fn qk_norms(&self, layer: &mut Scope<'_>) -> [Option<ModuleId>; 3] {
        let mut norm = |name| Some(layer.norm(name, self.sizes.head_size, self.norm, false));
        [norm("self_attn.q_norm"), norm("self_attn.k_norm"), None]
    }
}
