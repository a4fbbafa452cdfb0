//! A model as a description. A family makes one of its `config.json`, and the engine runs any.

use berth_core::cache::CachedLayer;
use serde::Deserialize;

use crate::{
    activation::Activation,
    modules::{ModuleId, Modules, Projection},
    rope::Rope,
};

pub struct ModelSpec {
    /// Every tensor that it uses belongs to one of these.
    pub modules: Modules,
    pub input: InputSpec,
    pub blocks: Vec<BlockSpec>,
    pub final_norm: Option<ModuleId>,
    /// An encoder's. All of its family's are listed, since an adapter may bring one that its base lacks.
    pub heads: Vec<HeadSpec>,
    pub ropes: Vec<Rope>,
    pub max_length: usize,
}

/// What is done to the tokens' embeddings, in this order.
#[derive(Default)]
pub struct InputSpec {
    pub scale: Option<f64>,
    pub token_types: Option<ModuleId>,
    pub positions: Option<ModuleId>,
    /// RoBERTa counts positions from after its padding token's id.
    pub padding_id: Option<usize>,
    pub norm: Option<ModuleId>,
}

/// Two branches, each of which adds its result to its input.
pub struct BlockSpec {
    pub attention: AttentionSpec,
    pub attention_norms: Norms,
    pub mlp: MlpSpec,
    pub mlp_norms: Norms,
}

/// The norms around one branch.
#[derive(Default)]
pub struct Norms {
    pub input: Option<ModuleId>,
    /// Of the branch's result, before it is added.
    pub output: Option<ModuleId>,
    pub sum: Option<ModuleId>,
}

pub struct AttentionSpec {
    /// The queries, the keys and the values.
    pub qkv: Projection,
    /// Of each head of queries, and of keys.
    pub qk_norms: Option<[ModuleId; 2]>,
    /// An index into [`ModelSpec::ropes`].
    pub rope: Option<usize>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f64,
    pub window: Window,
    pub output: ModuleId,
}

/// How many positions a token sees on each side of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Window {
    pub before: usize,
    pub after: usize,
}

pub struct MlpSpec {
    /// The first part is activated. A second, if there is one, multiplies it.
    pub input: Projection,
    pub activation: Activation,
    pub output: ModuleId,
}

/// What is read off an encoder's last layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Head {
    /// Each token's state.
    States,
    /// One vector for the text.
    Pooled,
    /// Labels for the text.
    Sequence,
    /// Labels for each token.
    Token,
    /// Where an answer starts and ends.
    Span,
    /// The vocabulary, at each mask.
    Mask,
}

pub struct HeadSpec {
    pub head: Head,
    /// Each makes one vector of the tokens' states, and these are joined. With none,
    /// [`Head::Sequence`] reads the first token.
    pub pooling: Vec<Pooling>,
    pub stages: Vec<Stage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    RootMean,
    WeightedMean,
    LastToken,
}

#[derive(Debug, Clone, Copy)]
pub enum Stage {
    Linear(ModuleId, Activation),
    Norm(ModuleId),
    /// A linear layer whose input is added to its output, through another if their widths differ.
    Residual(ModuleId, Activation, Option<ModuleId>),
    UnitLength,
}

impl ModelSpec {
    pub fn vocabulary(&self) -> usize {
        self.modules.all[self.modules.embedding].shape.inputs()
    }

    pub fn hidden(&self) -> usize {
        self.modules.all[self.modules.embedding].shape.outputs()
    }

    pub fn cached_layers(&self) -> Vec<CachedLayer> {
        let cached = |BlockSpec { attention, .. }: &BlockSpec| CachedLayer {
            window: attention.window.before,
            shape: [attention.kv_heads, attention.head_size],
        };
        self.blocks.iter().map(cached).collect()
    }

    pub fn stages(&self, head: Head) -> &[Stage] {
        self.heads.iter().find(|known| known.head == head).map_or(&[], |known| &known.stages)
    }

    pub fn pooling(&self, head: Head) -> &[Pooling] {
        self.heads.iter().find(|known| known.head == head).map_or(&[], |known| &known.pooling)
    }
}

impl Norms {
    /// As in GPT-2 and Llama.
    pub fn pre(norm: ModuleId) -> Self {
        Self { input: Some(norm), ..Self::default() }
    }

    /// As in BERT.
    pub fn post(norm: ModuleId) -> Self {
        Self { sum: Some(norm), ..Self::default() }
    }
}

impl Window {
    pub const ALL: Self = Self { before: usize::MAX, after: usize::MAX };
    pub const CAUSAL: Self = Self { before: usize::MAX, after: 0 };

    /// A causal one of `size` positions, a token's own included.
    pub fn sliding(size: Option<usize>) -> Self {
        Self { before: size.and_then(|size| size.checked_sub(1)).unwrap_or(usize::MAX), after: 0 }
    }
}

impl HeadSpec {
    pub fn new(head: Head, stages: Vec<Stage>) -> Self {
        Self { head, pooling: Vec::new(), stages }
    }
}

impl Stage {
    pub fn module(&self) -> Option<ModuleId> {
        match *self {
            Self::Linear(id, _) | Self::Norm(id) | Self::Residual(id, ..) => Some(id),
            Self::UnitLength => None,
        }
    }
}
