//! The norms and the rotation of queries and keys, with the write to the KV cache.

use berth_checkpoint::Rope;
use berth_core::{
    cache::{BLOCK_TOKENS, Table},
    plan::Chunk,
};
use tch::{Kind, Tensor};

use super::heads::Heads;
use crate::{
    cuda::{
        layout::{Batch, Layout},
        toolkit::{
            Address, Kernel, Operation, Source, Toolkit, address, difference, optional_address,
            random,
        },
    },
    options::{Result, TensorOptions},
    rotation::{Position, Rotation},
};

#[repr(C)]
struct Arguments {
    heads: Address,
    cache: Address,
    plan: Address,
    rows: Address,
    norms: [Address; 2],
    epsilon: f32,
    amplitude: f32,
    frequencies: i32,
}

#[derive(Debug, Clone, Copy)]
pub struct RotationShape {
    pub heads: Heads,
    /// How many pairs of a head's values are turned, which may be none.
    pub pairs: usize,
}

/// What differs between the layers of one shape.
#[derive(Default)]
pub struct RotationWeights {
    /// RMSNorm's for queries and for keys, in FP32.
    pub norms: Option<[Tensor; 2]>,
    pub epsilon: f64,
    pub amplitude: f32,
    /// How many frequencies the spec's earlier ropes have.
    pub first_frequency: usize,
}

pub struct Rotate {
    kernel: Kernel<Arguments>,
    pub shape: RotationShape,
}

impl Rotate {
    /// # Safety
    /// `heads` has the layout's rows, the cache has their slots, and all outlive the launch.
    pub unsafe fn launch(
        &self,
        heads: &Tensor,
        cache: Option<(usize, &Tensor)>,
        weights: &RotationWeights,
        layout: &Layout,
    ) -> Result<()> {
        let arguments = Arguments {
            heads: address(heads),
            cache: optional_address(cache.map(|(_, part)| part)),
            plan: layout.start(),
            rows: layout.rows(cache.map_or(0, |(group, _)| group)),
            norms: weights.norms.as_ref().map_or([0; 2], |norms| norms.each_ref().map(address)),
            epsilon: weights.epsilon as f32,
            amplitude: weights.amplitude,
            frequencies: weights.first_frequency as i32,
        };
        let blocks = self.shape.heads.count().div_ceil(self.kernel.threads / 32);
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch([layout.extent.rows, blocks, 1], &arguments) }
    }
}

impl Operation for Rotate {
    type Shape = RotationShape;

    const NAME: &str = "the rotation";

    fn compile(toolkit: &Toolkit, shape: RotationShape) -> Result<Self> {
        let kernel = toolkit.compile(Source {
            name: c"rotate_and_cache",
            files: &[include_str!("plan.cuh"), include_str!("rotation.cu")],
            threads: 256,
            vector: 1,
            constants: &[&shape.heads.constants()[..], &[("PAIRS", &shape.pairs)]].concat(),
        })?;
        Ok(Self { kernel, shape })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let RotationShape { heads, pairs } = self.shape;
        // Three tokens that cross from the cache's second block to its first.
        let start = 100 * BLOCK_TOKENS - 2;
        let tables = vec![Table { first: 99, blocks: vec![1, 0] }];
        let chunk = Chunk { start, tokens: vec![0; 3], tables, ..Chunk::default() };
        let positions = Vec::from_iter((start..chunk.end()).map(|index| Position::new(index, 0)));
        let slots = options.indices(chunk.slots(0))?;
        let ropes = [Rope::unscaled(100.0, 3), Rope::unscaled(1e4, pairs)];
        let batch =
            Batch { positions: &positions, ropes: &ropes, chunks: &[chunk], adapted: Vec::new() };
        let layout = batch.send(options)?;

        let (all, exact) = random(&[3, heads.count() * heads.size], options)?;
        let (cache, mut wanted_cache) =
            random(&[2 * BLOCK_TOKENS, 2, heads.keys, heads.size], options)?;
        let norms = [random(&[heads.size], options)?.1, random(&[heads.size], options)?.1];
        let shared = Some(norms.each_ref().map(Tensor::shallow_clone));
        let weights =
            RotationWeights { norms: shared, epsilon: 0.1, amplitude: 1.0, first_frequency: 3 };
        // SAFETY: they were just made to fit, and are read below.
        unsafe { self.launch(&all, Some((0, &cache)), &weights, &layout) }?;

        let prepare = |part: &Tensor, weight| {
            let normed = part.f_rms_norm([heads.size as i64], Some(weight), weights.epsilon)?;
            if pairs == 0 {
                return Ok(normed);
            }
            Rotation::new(&ropes[1], &positions, TensorOptions { kind: Kind::Float, ..options })?
                .apply(normed)
        };
        let [queries, keys, values] = heads.split(&exact)?;
        let queries = prepare(&queries, &norms[0])?;
        let keys = prepare(&keys, &norms[1])?;
        _ = wanted_cache.f_index_copy_(0, &slots, &Tensor::f_stack(&[&keys, &values], 1)?)?;
        let wanted = Tensor::f_cat(&[queries, keys, values], 1)?;
        Ok(difference(&all, &wanted)?.max(difference(&cache, &wanted_cache)?))
    }
}
