//! What many families read from a config: their sizes, their layers' types, windows and caps.

use berth_core::error::Result;

use crate::{
    json_file::{JsonFile, MAX_SIZE},
    modules::{ModuleId, Projection},
    spec::{AttentionSpec, Window},
};

const MAX_LAYERS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub positions: usize,
}

pub struct SizeKeys {
    pub hidden: &'static str,
    pub intermediate: &'static str,
    pub layers: &'static str,
    pub heads: &'static str,
    pub positions: &'static str,
    /// Whether `num_key_value_heads` and `head_dim` mean anything to the family.
    pub has_head_keys: bool,
}

impl SizeKeys {
    pub const LLAMA: Self = Self {
        hidden: "hidden_size",
        intermediate: "intermediate_size",
        layers: "num_hidden_layers",
        heads: "num_attention_heads",
        positions: "max_position_embeddings",
        has_head_keys: true,
    };
    pub const BERT: Self = Self { has_head_keys: false, ..Self::LLAMA };
}

impl Sizes {
    pub fn read(config: &JsonFile, keys: &SizeKeys) -> Result<Self> {
        let hidden = config.size(keys.hidden)?;
        let heads = config.size(keys.heads)?;
        let layers = check_layers(config, keys.layers, config.size(keys.layers)?)?;
        let mut kv_heads = heads;
        let mut head_size = hidden / heads;
        if keys.has_head_keys {
            kv_heads = config.size_or("num_key_value_heads", kv_heads)?;
            head_size = config.size_or("head_dim", head_size)?;
        }
        let heads_key = keys.heads;
        let fault = if !keys.has_head_keys && heads * head_size != hidden {
            Some(format!("{heads_key}, {heads}, does not divide {}, {hidden}", keys.hidden))
        } else if heads % kv_heads != 0 {
            Some(format!("num_key_value_heads, {kv_heads}, does not divide {heads_key}, {heads}"))
        } else if heads * head_size > MAX_SIZE {
            Some(format!("{heads_key} cannot be {heads}, with heads of {head_size} values"))
        } else {
            None
        };
        fault.map_or(Ok(()), |fault| Err(config.refuse(fault)))?;
        Ok(Self {
            vocabulary: config.size("vocab_size")?,
            hidden,
            intermediate: config.size(keys.intermediate)?,
            layers,
            heads,
            kv_heads,
            head_size,
            positions: config.size(keys.positions)?,
        })
    }

    /// Of the queries, the keys and the values.
    pub fn qkv_widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size)
    }

    /// With the usual scale, and neither norms nor rotation.
    pub fn attention(&self, qkv: Projection, output: ModuleId, window: Window) -> AttentionSpec {
        let Self { heads, kv_heads, head_size, .. } = *self;
        let scale = 1.0 / (head_size as f64).sqrt();
        AttentionSpec {
            qkv,
            norms: [None; 3],
            rope: None,
            heads,
            kv_heads,
            head_size,
            scale,
            growth: None,
            soft_cap: None,
            slopes: None,
            relative: None,
            sinks: None,
            window,
            is_gated: false,
            borrows: None,
            cross: None,
            output,
        }
    }
}

/// Whether `layer_types` gives this layer the type `other`, and not full attention. `None` if it
/// does not say.
pub fn has_type(config: &JsonFile, layer: usize, other: &str) -> Result<Option<bool>> {
    match config.fields.get("layer_types").and_then(|types| types.get(layer)) {
        None if config.is_set("layer_types") => {
            Err(config.refuse(format_args!("layer_types has nothing for layer {layer}")))
        }
        None => Ok(None),
        Some(kind) if kind == other => Ok(Some(true)),
        Some(kind) if kind == "full_attention" => Ok(Some(false)),
        Some(other) => Err(config
            .lack(format_args!("layer_types: {other} is not implemented for this architecture"))),
    }
}

pub fn is_sliding(config: &JsonFile, layer: usize) -> Result<Option<bool>> {
    has_type(config, layer, "sliding_attention")
}

/// Where `layer_types` does not say, each `period` of layers ends with one that sees all.
pub fn is_sliding_or(config: &JsonFile, layer: usize, period: usize) -> Result<bool> {
    Ok(is_sliding(config, layer)?.unwrap_or(!(layer + 1).is_multiple_of(period)))
}

/// Their modules are listed before any weight is looked for.
pub fn check_layers(config: &JsonFile, key: &str, layers: usize) -> Result<usize> {
    if layers > MAX_LAYERS {
        return Err(config.refuse(format!("{key} cannot be {layers}")));
    }
    Ok(layers)
}

/// A limit on scores or logits.
pub fn soft_cap(config: &JsonFile, key: &str, default: Option<f64>) -> Result<Option<f64>> {
    config.nullable(key, default)?.map(|cap| config.positive_or(key, cap)).transpose()
}

/// An absent `sliding_window` is 4096, and a null one is none.
pub fn sliding_window(config: &JsonFile) -> Result<Window> {
    Ok(Window::sliding(config.nullable("sliding_window", Some(4096))?))
}
