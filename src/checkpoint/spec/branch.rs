//! The parts of a model's blocks. Each reads the residual stream, and adds its result to it.

use super::attention::AttentionSpec;
use crate::{
    activation::Activation,
    modules::{ModuleId, Projection},
};

pub struct Branch {
    pub norms: Norms,
    pub body: Body,
    /// It reads the stream as the branch before it did, and the two results join it as one.
    pub is_parallel: bool,
    /// Multiplies the result.
    pub scale: Option<f64>,
    /// One learned number, which multiplies the stream once the result has joined it.
    pub gain: Option<ModuleId>,
}

/// The norms around one branch, in their order.
#[derive(Default, Clone, Copy)]
pub struct Norms {
    pub input: Option<ModuleId>,
    /// Of the branch's result, before it is added.
    pub output: Option<ModuleId>,
    /// Of a parallel branch's result together with the one before.
    pub both: Option<ModuleId>,
    pub sum: Option<ModuleId>,
}

#[derive(derive_more::From)]
pub enum Body {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
    Mlp(MlpSpec),
    Experts(ExpertsSpec),
}

/// Gated DeltaNet. Each head of values has a matrix that sums up the past, in place of a KV cache.
pub struct DeltaNetSpec {
    /// The queries, the keys, the values, the output's gates, how strongly each head writes, and
    /// how fast it forgets.
    pub input: Projection,
    /// For each value of the first three parts, the weights of its last few tokens.
    pub convolution: ModuleId,
    pub taps: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// By head: the logarithm of a rate of forgetting, and the bias of what that multiplies.
    pub decay: [ModuleId; 2],
    /// Of each head's result.
    pub norm: ModuleId,
    pub output: ModuleId,
}

pub struct MlpSpec {
    /// The first part is activated. A second, if there is one, multiplies it.
    pub input: Projection,
    pub activation: Activation,
    pub clamp: Option<Clamp>,
    /// This block's part of [`super::InputSpec::per_block`] multiplies the first part.
    pub block_input: Option<usize>,
    pub output: ModuleId,
}

/// gpt-oss's gating: `gate * activation(slope * gate) * (value + 1)`, with a limit on both inputs.
#[derive(Clone, Copy)]
pub struct Clamp {
    pub limit: f64,
    pub slope: f64,
}

/// A weighted sum of the few MLPs that score highest for each token.
pub struct ExpertsSpec {
    /// Gives a score for each expert.
    pub router: Projection,
    /// Multiplies the scores.
    pub router_scale: f64,
    pub routing: Routing,
    /// How many a token gets.
    pub chosen: usize,
    /// By expert, what multiplies its weight in the sum.
    pub gains: Option<ModuleId>,
    /// The experts read the stream through this, where the branch's own norm is only the router's.
    pub norm: Option<ModuleId>,
    /// They all have one shape.
    pub experts: Vec<MlpSpec>,
}

/// How the chosen experts' scores become their weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    SoftmaxOfAll,
    SoftmaxOfChosen,
    Sigmoid,
}

impl Branch {
    pub fn new(norms: Norms, body: impl Into<Body>) -> Self {
        Self { norms, body: body.into(), is_parallel: false, scale: None, gain: None }
    }

    pub fn parallel(norms: Norms, body: impl Into<Body>) -> Self {
        Self { is_parallel: true, ..Self::new(norms, body) }
    }

    /// The floats of a sequence's recurrent state that are its own.
    pub(super) fn state_size(&self) -> usize {
        match &self.body {
            Body::DeltaNet(net) => net.value_heads * net.head_state(),
            _ => 0,
        }
    }

    pub(crate) fn attention_mut(&mut self) -> Option<&mut AttentionSpec> {
        match &mut self.body {
            Body::Attention(attention) => Some(attention),
            _ => None,
        }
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

impl Body {
    /// What first multiplies the branch's input.
    pub fn input(&self) -> &Projection {
        match self {
            Self::Attention(attention) => &attention.qkv,
            Self::DeltaNet(DeltaNetSpec { input, .. }) | Self::Mlp(MlpSpec { input, .. }) => input,
            Self::Experts(mixture) => &mixture.router,
        }
    }

    /// Each projection into an inner width, with the layer that leads out of it.
    pub fn products(&self) -> Vec<(&Projection, ModuleId)> {
        match self {
            Self::Attention(AttentionSpec { output, .. })
            | Self::DeltaNet(DeltaNetSpec { output, .. })
            | Self::Mlp(MlpSpec { output, .. }) => vec![(self.input(), *output)],
            Self::Experts(mixture) => {
                mixture.experts.iter().map(|expert| (&expert.input, expert.output)).collect()
            }
        }
    }
}

impl DeltaNetSpec {
    /// A head's queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_size + self.value_size
    }

    /// What a head keeps: its matrix, and then the tokens that the convolution still needs.
    pub fn head_state(&self) -> usize {
        self.key_size * self.value_size + (self.taps - 1) * self.channels()
    }
}

impl MlpSpec {
    pub fn new(input: Projection, activation: Activation, output: ModuleId) -> Self {
        Self { input, activation, clamp: None, block_input: None, output }
    }
}
