//! A model as a description. A family makes one of its `config.json`, and the engine runs any.

mod attention;
mod branch;
mod head;
mod relative;
mod stack;
mod tower;

pub use attention::{AttentionSpec, QueryGrowth, Window};
use berth_core::cache::CachedLayer;
pub use branch::{Body, Branch, Clamp, DeltaNetSpec, ExpertsSpec, MlpSpec, Norms, Routing};
pub use head::{AttentionPool, Head, HeadSpec, Pooling, Splade, Stage, Verdict};
pub use relative::{Buckets, RelativePositions, TableUsage};
pub use stack::{Convolution, InputSpec, LocalMixing, PerBlockInput, Stack};
pub use tower::{Connector, Contrast, Front, Interpolation, Patches, Tower};

use crate::modules::Modules;

pub struct ModelSpec {
    /// Every tensor that it uses belongs to one of these.
    pub modules: Modules,
    /// For its own tokens. A model that only sees has no blocks here.
    pub stack: Stack,
    pub tower: Option<Tower>,
    pub logits: LogitsSpec,
    /// An encoder's. All of its family's are listed, since an adapter may bring one that its base lacks.
    pub heads: Vec<HeadSpec>,
    pub contrast: Option<Contrast>,
    /// What a decoder with cross-attention starts from.
    pub start_token: Option<u32>,
    pub max_length: usize,
}

/// What is done to a decoder's logits, in this order.
#[derive(Default)]
pub struct LogitsSpec {
    pub scale: Option<f64>,
    /// A tanh keeps each below this.
    pub soft_cap: Option<f64>,
}

impl ModelSpec {
    /// With nothing before its blocks, or after them.
    pub(crate) fn new(modules: Modules, blocks: Vec<Vec<Branch>>, max_length: usize) -> Self {
        let hidden = modules.all[modules.embedding].shape.outputs();
        Self {
            modules,
            stack: Stack::new(hidden, blocks),
            tower: None,
            logits: LogitsSpec::default(),
            heads: Vec::new(),
            contrast: None,
            start_token: None,
            max_length,
        }
    }

    /// Its own, and then its tower's.
    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        [&self.stack].into_iter().chain(self.tower.as_ref().map(|tower| &tower.stack))
    }

    /// Its tower, if its cross-attention reads that.
    pub fn source_tower(&self) -> Option<&Tower> {
        self.tower.as_ref().filter(|_| self.start_token.is_some())
    }

    pub fn connector(&self) -> Option<&Connector> {
        self.tower.as_ref()?.connector.as_ref()
    }

    pub fn sees_images_whole(&self) -> bool {
        self.connector().is_some_and(|connector| connector.is_bidirectional)
    }

    pub fn takes_text(&self) -> bool {
        self.stack.block_count > 0
    }

    pub fn vocabulary(&self) -> usize {
        self.modules.all[self.modules.embedding].shape.inputs()
    }

    pub fn hidden(&self) -> usize {
        self.stack.hidden
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.stack.attentions()
    }

    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionSpec> {
        self.stack.branches.iter_mut().filter_map(Branch::attention_mut)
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
        self.attentions().filter(|attention| attention.has_own_keys()).map(cached).collect()
    }

    /// The floats of a sequence's recurrent state.
    pub fn state_size(&self) -> usize {
        self.stack.branches.iter().map(Branch::state_size).sum()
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
        if let Some(end_id) = self.head(head).and_then(|known| known.end_id) {
            return 1 + ids.iter().position(|&id| id == end_id).unwrap_or(ids.len() - 1);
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

    /// Whether a stage makes one row of all those of a sequence, which must then go through it alone.
    pub fn reduces_rows(&self, head: Head) -> bool {
        let reduces = |stage: &Stage| matches!(stage, Stage::Splade(_) | Stage::AttentionPool(_));
        self.stages(head).iter().any(reduces)
    }

    pub fn pooling(&self, head: Head) -> &[Pooling] {
        self.head(head).map_or(&[], |known| &known.pooling)
    }
}
