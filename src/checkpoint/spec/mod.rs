//! A model as a description. A family makes one of its `config.json`, and the engine runs any.

mod attention;
mod branch;
mod relative;

pub use attention::{AttentionSpec, QueryGrowth, Window};
use berth_core::cache::CachedLayer;
pub use branch::{Body, Branch, Clamp, DeltaNetSpec, ExpertsSpec, MlpSpec, Norms, Routing};
pub use relative::{Buckets, RelativePositions, TableUsage};
use serde::Deserialize;

use crate::{
    activation::Activation,
    modules::{ModuleId, Modules},
    rope::Rope,
};

pub struct ModelSpec {
    /// Every tensor that it uses belongs to one of these.
    pub modules: Modules,
    pub input: InputSpec,
    /// Those of every block, in order.
    pub branches: Vec<Branch>,
    pub block_count: usize,
    pub final_norm: Option<ModuleId>,
    pub logits: LogitsSpec,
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
    pub per_block: Option<PerBlockInput>,
}

/// Gemma 4's small input for each block: a token's row of a second table, added to a projection of
/// its embedding. Both have every block's part, side by side.
#[derive(Clone, Copy)]
pub struct PerBlockInput {
    pub table: ModuleId,
    pub projection: ModuleId,
    /// Of each block's part of the projection.
    pub norm: ModuleId,
}

/// What is done to a decoder's logits, in this order.
#[derive(Default)]
pub struct LogitsSpec {
    pub scale: Option<f64>,
    /// A tanh keeps each below this.
    pub soft_cap: Option<f64>,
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
    /// A decoder's classifier reads the last token that is not this one.
    pub padding_id: Option<u32>,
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
    /// After the vocabulary's layer.
    LogOdds(Verdict),
    /// After the vocabulary's layer too. It makes one row of those of one text.
    Splade(Splade),
}

/// Each positive logit `x` counts as `ln(1 + x)`, and each token of the vocabulary gets the largest.
#[derive(Debug, Clone, Copy, Default)]
pub struct Splade {
    /// In place of the largest.
    pub is_sum: bool,
    pub is_damped_twice: bool,
}

/// A generator scores a text by the logit of one token, less that of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Verdict {
    pub yes: usize,
    pub no: Option<usize>,
}

impl ModelSpec {
    /// With nothing before its blocks, or after them.
    pub(crate) fn new(modules: Modules, blocks: Vec<Vec<Branch>>, max_length: usize) -> Self {
        Self {
            modules,
            input: InputSpec::default(),
            block_count: blocks.len(),
            branches: blocks.into_iter().flatten().collect(),
            final_norm: None,
            logits: LogitsSpec::default(),
            heads: Vec::new(),
            ropes: Vec::new(),
            max_length,
        }
    }

    pub fn vocabulary(&self) -> usize {
        self.modules.all[self.modules.embedding].shape.inputs()
    }

    pub fn hidden(&self) -> usize {
        self.modules.all[self.modules.embedding].shape.outputs()
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.branches.iter().filter_map(|branch| match &branch.body {
            Body::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionSpec> {
        self.branches.iter_mut().filter_map(Branch::attention_mut)
    }

    /// Whether one of its norms is over all its heads together.
    pub fn has_norm_across_heads(&self, attention: &AttentionSpec) -> bool {
        let mut norms = attention.norms.iter().flatten();
        norms.any(|&id| self.modules.all[id].shape.outputs() > attention.head_size)
    }

    pub fn cached_layers(&self) -> Vec<CachedLayer> {
        let cached = |attention: &AttentionSpec| CachedLayer {
            window: attention.window.before,
            shape: [attention.kv_heads, attention.head_size],
        };
        self.attentions().filter(|attention| attention.borrows.is_none()).map(cached).collect()
    }

    /// The floats of a sequence's recurrent state.
    pub fn state_size(&self) -> usize {
        self.branches.iter().map(state_size).sum()
    }

    /// Each with where it keeps the past: an attention's index among the cached layers, or where a
    /// recurrent branch's part of the state starts.
    pub fn branches_with_places(&self) -> impl Iterator<Item = (&Branch, usize)> {
        let mut layers = 0..;
        let mut state = 0;
        self.branches.iter().map(move |branch| {
            let place = match &branch.body {
                Body::Attention(attention) => attention.borrows.or_else(|| layers.next()),
                _ => Some(state),
            };
            state += state_size(branch);
            (branch, place.unwrap_or_default())
        })
    }

    fn head(&self, head: Head) -> Option<&HeadSpec> {
        self.heads.iter().find(|known| known.head == head)
    }

    pub fn stages(&self, head: Head) -> &[Stage] {
        self.head(head).map_or(&[], |known| &known.stages)
    }

    /// How many of a text's first tokens a head reads.
    pub fn tokens_read(&self, head: Head, ids: &[u32]) -> usize {
        let padding_id = self.head(head).and_then(|known| known.padding_id);
        if head == Head::Sequence && self.pooling(head).is_empty() {
            return 1;
        }
        1 + ids.iter().rposition(|&id| Some(id) != padding_id).unwrap_or(0)
    }

    pub fn verdict(&self) -> Option<Verdict> {
        match self.stages(Head::Sequence) {
            [.., Stage::LogOdds(verdict)] => Some(*verdict),
            _ => None,
        }
    }

    pub fn is_sparse(&self, head: Head) -> bool {
        matches!(self.stages(head), [.., Stage::Splade(_)])
    }

    pub fn pooling(&self, head: Head) -> &[Pooling] {
        self.head(head).map_or(&[], |known| &known.pooling)
    }
}

fn state_size(branch: &Branch) -> usize {
    match &branch.body {
        Body::DeltaNet(net) => net.value_heads * net.head_state(),
        _ => 0,
    }
}

impl HeadSpec {
    pub fn new(head: Head, stages: Vec<Stage>) -> Self {
        Self { head, pooling: Vec::new(), padding_id: None, stages }
    }
}

impl Stage {
    pub fn module(&self) -> Option<ModuleId> {
        match *self {
            Self::Linear(id, _) | Self::Norm(id) | Self::Residual(id, ..) => Some(id),
            Self::UnitLength | Self::LogOdds(_) | Self::Splade(_) => None,
        }
    }
}
