//! The blocks that the kernels can run: attention, and then an MLP. libtorch runs any other model.

use berth_checkpoint::{
    ModuleId,
    spec::{AttentionSpec, Body, Branch, MlpSpec, ModelSpec, Norms},
};

use crate::{Fault, options::Result};

#[derive(Clone, Copy)]
pub struct PlainBlock<'a> {
    pub attention: &'a AttentionSpec,
    pub attention_norms: &'a Norms,
    pub mlp: &'a MlpSpec,
    pub mlp_norms: &'a Norms,
}

impl<'a> PlainBlock<'a> {
    pub fn all_of(spec: &'a ModelSpec) -> Result<Vec<Self>> {
        let lack = |part| Fault::Rejected(format!("they are not implemented for {part}"));
        if let Some(part) = spec.stack.branches.iter().find_map(|branch| unusual_part(spec, branch))
        {
            return Err(lack(part));
        }
        if spec.stack.local_mixing.is_some() {
            return Err(lack("a convolution between blocks"));
        }
        let block = |pair: &'a [Branch]| match pair {
            [
                Branch { body: Body::Attention(attention), norms: attention_norms, .. },
                Branch { body: Body::Mlp(mlp), norms: mlp_norms, .. },
            ] => Ok(Self { attention, attention_norms, mlp, mlp_norms }),
            _ => Err(lack("this order of branches")),
        };
        spec.stack.branches.chunks(2).map(block).collect()
    }

    pub fn modules(self) -> impl Iterator<Item = ModuleId> {
        let Self { attention, attention_norms, mlp, mlp_norms } = self;
        let norms =
            [attention_norms, mlp_norms].map(|norms| [norms.input, norms.output, norms.sum]);
        let norms = norms.into_iter().flatten().chain(attention.norms).flatten();
        let projections = attention.qkv.modules.iter().chain(&mlp.input.modules).copied();
        projections.chain([attention.output, mlp.output]).chain(norms)
    }
}

/// The patterns name every field, so that a new one cannot be passed over.
fn unusual_part(spec: &ModelSpec, branch: &Branch) -> Option<&'static str> {
    let Branch { norms: _, body, is_parallel, scale, gain } = branch;
    let of_body = match body {
        Body::DeltaNet(_) => vec![(true, "Gated DeltaNet")],
        Body::Experts(_) => vec![(true, "experts")],
        Body::Mlp(MlpSpec { input: _, activation: _, clamp, block_input, output: _ }) => {
            vec![(clamp.is_some(), "clamped gates"), (block_input.is_some(), "inputs by layer")]
        }
        Body::Attention(
            attention @ AttentionSpec {
                norms,
                head_size: _,
                growth,
                slopes,
                relative,
                sinks,
                is_gated,
                borrows,
                cross,
                qkv: _,
                rope: _,
                heads: _,
                kv_heads: _,
                scale: _,
                soft_cap: _,
                window: _,
                output: _,
            },
        ) => {
            vec![
                (spec.has_norm_across_heads(attention), "one norm over all heads"),
                (norms[2].is_some(), "a norm on the values"),
                (growth.is_some(), "queries that grow"),
                (slopes.is_some(), "ALiBi"),
                (relative.is_some(), "relative positions"),
                (sinks.is_some(), "attention sinks"),
                (*is_gated, "gated attention"),
                (borrows.is_some(), "shared keys"),
                (cross.is_some(), "cross-attention"),
            ]
        }
    };
    let of_branch = [
        (*is_parallel, "parallel branches"),
        (scale.is_some() || gain.is_some(), "scaled branches"),
    ];
    of_body.into_iter().chain(of_branch).find_map(|(has, part)| has.then_some(part))
}
