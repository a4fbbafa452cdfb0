//! What `config.json` says about a decoder, in terms that every family shares.

use super::Rope;
use crate::{
    checkpoint::{
        Activation, JsonFile, MAX_LAYERS, MAX_SIZE, encoder, read_half, read_size,
        refuse_unimplemented,
    },
    error::{Failure, listed},
    tensor::Datatype,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gpt2,
}

/// Each family's class and `model_type`.
const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Llama, "LlamaForCausalLM", "llama"),
    (Family::Mistral, "MistralForCausalLM", "mistral"),
    (Family::Qwen2, "Qwen2ForCausalLM", "qwen2"),
    (Family::Qwen3, "Qwen3ForCausalLM", "qwen3"),
    (Family::Gpt2, "GPT2LMHeadModel", "gpt2"),
];

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: Family,
    pub class: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub layers: Vec<LayerAttention>,
    pub activation: Activation,
    pub norm_epsilon: f64,
    /// `None` when positions have a learned table.
    pub rope: Option<Rope>,
    pub max_length: usize,
    pub is_tied: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// The half type that the weights were saved in.
    pub half: Option<Datatype>,
}

#[derive(Debug, Clone, Copy)]
pub struct LayerAttention {
    pub scale: f64,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
}

impl Architecture {
    /// Each shard takes whole heads.
    pub fn check_degree(&self, degree: usize) -> Result<(), Failure> {
        let Self { heads, kv_heads, .. } = *self;
        let divides =
            |degree: &usize| heads.is_multiple_of(*degree) && kv_heads.is_multiple_of(*degree);
        divides(&degree).then_some(()).ok_or_else(|| {
            Failure::new(format!("a tensor-parallel degree of {degree} does not divide its {heads} query heads and {kv_heads} key-value heads"))
                .line(format!("the degrees that do are {}", crate::error::listed((1..=kv_heads).filter(divides))))
        })
    }

    pub(super) fn read(config: &JsonFile) -> Result<Self, Failure> {
        let (family, class) = read_family(config)?;
        let both_ways = Some("use_bidirectional_attention").filter(|key| config.is_set(key));
        refuse_unimplemented(
            config,
            both_ways.or((!config.or("is_causal", true)?).then_some("is_causal")),
        )?;
        let is_gpt2 = family == Family::Gpt2;
        let size = |usual: &str, gpt2: &str, default: Option<usize>| {
            read_size(config, if is_gpt2 { gpt2 } else { usual }, default)
        };
        let hidden = size("hidden_size", "n_embd", None)?;
        let heads = size("num_attention_heads", "n_head", None)?;
        let kv_heads = size("num_key_value_heads", "n_head", Some(heads))?;
        let usual_head_size = if family == Family::Qwen3 { 128 } else { hidden / heads };
        let head_size = size("head_dim", "", Some(usual_head_size))?;
        let layer_count = size("num_hidden_layers", "n_layer", None)?;
        if heads % kv_heads != 0 || heads * head_size > MAX_SIZE || layer_count > MAX_LAYERS {
            return Err(config.refuse(format_args!(
                "there cannot be {layer_count} layers of {heads} heads, with {kv_heads} for keys"
            )));
        }
        let positions = size("max_position_embeddings", "n_positions", None)?;
        let rope = (!is_gpt2).then(|| Rope::read(config, head_size, positions)).transpose()?;
        let has_attention_bias = match family {
            Family::Llama | Family::Qwen3 => config.or("attention_bias", false)?,
            _ => is_gpt2,
        };

        Ok(Self {
            family,
            class,
            vocabulary: size("vocab_size", "vocab_size", None)?,
            hidden,
            intermediate: size("intermediate_size", "n_inner", is_gpt2.then_some(4 * hidden))?,
            heads,
            kv_heads,
            head_size,
            layers: read_layers(config, family, layer_count, head_size)?,
            activation: match is_gpt2 {
                true => Activation::read(config, "activation_function", Activation::GeluTanh)?,
                false => Activation::read(config, "hidden_act", Activation::Silu)?,
            },
            norm_epsilon: match is_gpt2 {
                true => config.or("layer_norm_epsilon", 1e-5)?,
                false => config.or("rms_norm_eps", 1e-6)?,
            },
            max_length: rope.as_ref().map_or(positions, |rope| rope.max_length.min(MAX_SIZE)),
            rope,
            is_tied: config.or("tie_word_embeddings", is_gpt2)?,
            qkv_bias: has_attention_bias || family == Family::Qwen2,
            output_bias: has_attention_bias,
            mlp_bias: is_gpt2 || (family == Family::Llama && config.or("mlp_bias", false)?),
            half: read_half(config)?,
        })
    }

    /// The numbers that the KV cache holds for one token.
    pub fn cached_values(&self) -> usize {
        self.layers.len() * 2 * self.kv_heads * self.head_size
    }
}

fn read_family(config: &JsonFile) -> Result<(Family, &'static str), Failure> {
    let class = config.or("architectures", Vec::<String>::new())?.into_iter().next();
    let name = class.map_or_else(|| config.required::<String>("model_type"), Ok)?;
    let known = FAMILIES
        .into_iter()
        .find(|(_, class, kind)| name.eq_ignore_ascii_case(class) || name == *kind);
    known.map(|(family, class, _)| (family, class)).ok_or_else(|| {
        config
            .lack(format_args!("the architecture {name} is not implemented"))
            .line(format!("berth runs {}", listed(FAMILIES.map(|(_, class, _)| class))))
            .line(format!("and encoders of the types {}", listed(encoder::model_types())))
            .line("another model can be served, for tensors only, as a TorchScript trace")
    })
}

fn read_layers(
    config: &JsonFile,
    family: Family,
    count: usize,
    head_size: usize,
) -> Result<Vec<LayerAttention>, Failure> {
    // An absent window is 4096, and a null one is none.
    let window = match config.fields.contains_key("sliding_window") {
        true => config.get::<usize>("sliding_window")?.filter(|&window| window > 0),
        false => Some(4096),
    };
    let kinds = config.or("layer_types", Vec::<String>::new())?;
    let layer = |index: usize| {
        let is_sliding = match (family, kinds.get(index).map(String::as_str)) {
            (Family::Llama | Family::Gpt2, _) => false,
            (Family::Mistral, None | Some("sliding_attention")) => true,
            (Family::Mistral, Some("full_attention")) if window.is_none() => false,
            (Family::Qwen2 | Family::Qwen3, Some("full_attention")) => false,
            (_, Some("sliding_attention")) => config.or("use_sliding_window", false)?,
            (_, None) => {
                config.or("use_sliding_window", false)?
                    && index >= config.or("max_window_layers", 28)?
            }
            (_, Some(other)) => {
                return Err(config.lack(format_args!(
                    "layer_types: {other} is not implemented for this architecture"
                )));
            }
        };
        let mut scale = 1.0;
        if family != Family::Gpt2 || config.or("scale_attn_weights", true)? {
            scale /= (head_size as f64).sqrt();
        }
        if family == Family::Gpt2 && config.or("scale_attn_by_inverse_layer_idx", false)? {
            scale /= (index + 1) as f64;
        }
        Ok(LayerAttention { scale, window: window.filter(|_| is_sliding) })
    };
    (0..count).map(layer).collect()
}
