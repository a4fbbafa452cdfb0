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
    spec::{AttentionSpec, BlockSpec, InputSpec, MlpSpec, ModelSpec, Norms, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    tokenizer: Style::Usually(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let mut model = Llama::read(config)?;
    model.qkv_bias = config.or("attention_bias", false)?;
    model.output_bias = model.qkv_bias;
    model.mlp_bias = config.or("mlp_bias", false)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, _| Ok(model.block(layer)))
}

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

    /// `block` describes the layer with each index, whose modules it names within that layer.
    pub fn spec(
        &self,
        ropes: Vec<Rope>,
        block: impl Fn(&mut Scope<'_>, usize) -> Result<BlockSpec>,
    ) -> Result<ModelSpec> {
        let Sizes { vocabulary, hidden, layers, positions, .. } = self.sizes;
        let mut modules =
            Modules::new(&["model.", "transformer."], "embed_tokens", vocabulary, hidden);
        let blocks =
            (0..layers).map(|index| block(&mut modules.under(format!("layers.{index}.")), index));
        let blocks = blocks.collect::<Result<_>>()?;
        let final_norm = Some(self.norm(&mut modules.under(""), "norm"));
        let lm_head = modules.under("").linear("lm_head", hidden, vocabulary, false);
        modules.set_lm_head(lm_head, self.is_tied);
        let max_length = ropes.iter().map(Rope::max_length).min().unwrap_or(positions);
        Ok(ModelSpec {
            modules,
            input: InputSpec::default(),
            blocks,
            final_norm,
            heads: Vec::new(),
            ropes,
            max_length,
        })
    }

    /// Causal, and turned by the first of the ropes.
    pub fn block(&self, layer: &mut Scope<'_>) -> BlockSpec {
        BlockSpec {
            attention_norms: Norms::pre(self.norm(layer, "input_layernorm")),
            attention: self.attention(layer),
            mlp_norms: Norms::pre(self.norm(layer, "post_attention_layernorm")),
            mlp: self.mlp(layer),
        }
    }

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
        let Sizes { hidden, intermediate, .. } = self.sizes;
        let parts = [("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)];
        MlpSpec {
            input: layer.separate(&parts, hidden, self.mlp_bias),
            activation: self.activation,
            output: layer.linear("mlp.down_proj", intermediate, hidden, self.mlp_bias),
        }
    }

    /// Over the hidden width.
    pub fn norm(&self, layer: &mut Scope<'_>, name: &str) -> ModuleId {
        layer.norm(name, self.sizes.hidden, self.norm, false)
    }

    /// Over each head of queries, and of keys.
    pub fn qk_norms(&self, layer: &mut Scope<'_>) -> [ModuleId; 2] {
        ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|name| layer.norm(name, self.sizes.head_size, self.norm, false))
    }
}
