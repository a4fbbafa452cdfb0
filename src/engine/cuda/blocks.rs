//! A pass through the blocks of any spec, by berth's kernels. It gives libtorch nothing to do and
//! allocates nothing, so a graph can hold it.

use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
};

use berth_checkpoint::{ModuleId, Projection, spec::Norms};
use tch::{Kind, Tensor};

use super::{
    kernels::{
        activation::{Activate, ActivationShape},
        attention::AttentionShape,
        flash::FlashAttention,
        heads::Heads,
        lora::{self, Lora, Operands, Table},
        norm::{AddNorm, NormWeights},
        product::Product,
        rotation::{Rotate, RotationShape, RotationWeights},
    },
    layout::{Adapted, Layout},
    operands::{Linear, adapter_table, norm_weights},
    plain_block::PlainBlock,
    toolkit::Toolkit,
};
use crate::{
    Fault,
    all_reduce::AllReduce,
    kv_cache::KvCache,
    matrix::Matrix,
    options::{Result, TensorOptions},
    segments::Segments,
    shim_gpu,
    weights::Weights,
};

struct Branch {
    input_norm: Option<NormWeights>,
    first: Linear,
    last: Linear,
    output_norm: Option<NormWeights>,
    sum_norm: Option<NormWeights>,
}

pub struct Block {
    attention: Branch,
    rotate: Rotate,
    rotation: RotationWeights,
    pub shape: AttentionShape,
    pub flash: Option<FlashAttention>,
    mlp: Branch,
    activate: Activate,
}

pub struct Blocks {
    pub all: Vec<Block>,
    product: Product,
    norm: AddNorm,
    lora: Lora,
    hidden: usize,
    options: TensorOptions,
    /// Every module within a block.
    modules: Vec<ModuleId>,
    /// By adapter, from its first use on.
    tables: RefCell<HashMap<u64, Option<Table>>>,
}

/// What a pass works in. Each is flat, with room for some number of rows.
pub struct Scratch {
    normed: Tensor,
    projected: Tensor,
    inner: Tensor,
    result: Tensor,
    reduced: Tensor,
}

/// Gets a block's index, its rows of heads, and rows that it may fill. Gives a flat row for each.
pub type Attend<'a> = &'a mut dyn FnMut(usize, &Tensor, Tensor) -> Result<Tensor>;

pub struct Walk<'a> {
    pub layout: &'a Layout,
    pub scratch: &'a Scratch,
    pub cache: Option<&'a KvCache>,
    pub all_reduce: &'a AllReduce,
}

impl Branch {
    fn new(
        weights: &mut Weights,
        norms: &Norms,
        first: &Projection,
        last: ModuleId,
    ) -> Result<Self> {
        let norm = |id: Option<ModuleId>| id.map(|id| norm_weights(weights, id)).transpose();
        Ok(Self {
            input_norm: norm(norms.input)?,
            output_norm: norm(norms.output)?,
            sum_norm: norm(norms.sum)?,
            first: Linear::join(weights, &first.modules)?,
            last: Linear::join(weights, &[last])?,
        })
    }
}

impl Block {
    fn new(weights: &mut Weights, spec: PlainBlock<'_>, toolkit: &Toolkit) -> Result<Self> {
        let PlainBlock { attention, attention_norms, mlp, mlp_norms } = spec;
        let heads = Heads::of_shard(attention, weights.shard.count);
        let shape = AttentionShape {
            heads,
            window: attention.window,
            scale: attention.scale,
            soft_cap: attention.soft_cap,
        };
        let mut rotation = RotationWeights::default();
        let mut pairs = 0;
        if let Some(index) = attention.rope {
            let ropes = &weights.spec.stack.ropes;
            pairs = ropes[index].frequencies(0).len();
            rotation.amplitude = ropes[index].amplitude;
            rotation.first_frequency =
                ropes[..index].iter().map(|rope| rope.frequencies(0).len()).sum();
        }
        if let [Some(queries), Some(keys), _] = attention.norms {
            let queries = norm_weights(weights, queries)?;
            if queries.is_centred {
                return Err(Fault::Rejected("the rotation has no LayerNorm".into()));
            }
            rotation.epsilon = queries.epsilon;
            rotation.norms = Some([queries.weight, norm_weights(weights, keys)?.weight]);
        }
        let width = weights.layers[mlp.output].shape.inputs();
        let is_gated = mlp.input.widths.len() > 1;
        Ok(Self {
            rotate: toolkit.get(RotationShape { heads, pairs })?,
            rotation,
            shape,
            flash: FlashAttention::is_possible(shape, weights.options)?
                .then(|| toolkit.get(shape))
                .transpose()?,
            activate: toolkit.get(ActivationShape {
                activation: mlp.activation,
                width,
                is_gated,
            })?,
            attention: Branch::new(weights, attention_norms, &attention.qkv, attention.output)?,
            mlp: Branch::new(weights, mlp_norms, &mlp.input, mlp.output)?,
        })
    }

    fn branches(&self) -> [&Branch; 2] {
        [&self.attention, &self.mlp]
    }
}

impl Blocks {
    pub fn new(weights: &mut Weights, toolkit: &Toolkit) -> Result<Self> {
        let spec = weights.spec.clone();
        let mut all = Vec::new();
        if weights
            .layers
            .iter()
            .any(|layer| matches!(layer.weight, Matrix::Coded(_) | Matrix::Narrow(_)))
        {
            return Err(Fault::Rejected("they are not implemented for quantised weights".into()));
        }
        let blocks = PlainBlock::all_of(&spec)?;
        for &block in &blocks {
            all.push(Block::new(weights, block, toolkit)?);
        }
        // It now holds the weights as they were before they were joined.
        shim_gpu::berth_empty_gpu_cache();
        let linears =
            all.iter().flat_map(Block::branches).flat_map(|branch| [&branch.first, &branch.last]);
        let widths = linears.flat_map(|linear| {
            linear.modules.iter().flat_map(|&(_, outputs)| [linear.inputs(), outputs])
        });
        Ok(Self {
            product: toolkit.get(())?,
            norm: toolkit.get(spec.hidden())?,
            lora: toolkit.get(toolkit.vector(widths))?,
            all,
            hidden: spec.hidden(),
            options: weights.options,
            modules: blocks.into_iter().flat_map(PlainBlock::modules).collect(),
            tables: RefCell::default(),
        })
    }

    pub fn describe(&self) -> &'static str {
        if self.all.iter().all(|block| block.flash.is_some()) {
            "berth's for the blocks, with flash attention"
        } else {
            "berth's for the blocks"
        }
    }

    /// `None` if an adapter needs the plain pass.
    pub fn adapted(&self, weights: &Weights, segments: &Segments<'_>) -> Result<Option<Adapted>> {
        let mut tables = self.tables.borrow_mut();
        let mut adapted = Vec::new();
        for segment in &segments.all {
            let table = match tables.entry(segment.adapter) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(adapter_table(weights, segment.changes, &self.modules)?)
                }
            };
            let Some(table) = table else { return Ok(None) };
            adapted.push((segment.rows.clone(), table.address()));
        }
        Ok(Some(adapted))
    }

    pub fn forget(&self, adapter: u64) {
        self.tables.borrow_mut().remove(&adapter);
    }

    pub fn scratch(&self, rows: usize, has_adapters: bool) -> Result<Scratch> {
        let widest = |width: fn(&Branch) -> usize| {
            self.all.iter().flat_map(Block::branches).map(width).max().unwrap_or(0)
        };
        let flat =
            |count: usize, kind| Tensor::f_empty([count as i64], (kind, self.options.device));
        let kind = self.options.kind;
        Ok(Scratch {
            normed: flat(rows * self.hidden, kind)?,
            projected: flat(rows * widest(|branch| branch.first.outputs()), kind)?,
            inner: flat(rows * widest(|branch| branch.last.inputs()), kind)?,
            result: flat(rows * self.hidden, kind)?,
            reduced: flat(if has_adapters { lora::reduced_size(rows) } else { 0 }, Kind::Float)?,
        })
    }

    /// Changes the residual stream in place.
    ///
    /// # Safety
    /// The stream is contiguous, starts an allocation, and has the layout's rows, for which the
    /// scratch has room. The cache has the layout's slots, and its tables are those of
    /// [`Self::adapted`]. All outlive the launches.
    pub unsafe fn run(&self, stream: &Tensor, walk: &Walk<'_>, attend: Attend<'_>) -> Result<()> {
        // A branch's result waits to be added by the kernel of the next norm.
        let mut unadded = None;
        for (index, block) in self.all.iter().enumerate() {
            let cache = walk.cache.map(|cache| cache.of_layer(index));
            let is_rotated =
                cache.is_some() || block.rotate.shape.pairs > 0 || block.rotation.norms.is_some();
            // SAFETY: the caller's promise, and each branch's rows have its own widths.
            unsafe {
                unadded =
                    self.branch(stream, unadded, &block.attention, walk, &mut |heads, mixed| {
                        if is_rotated {
                            block.rotate.launch(heads, cache, &block.rotation, walk.layout)?;
                        }
                        attend(index, heads, mixed)
                    })?;
                unadded = self.branch(stream, unadded, &block.mlp, walk, &mut |wide, inner| {
                    block.activate.launch(wide, &inner).map(|()| inner)
                })?;
            }
        }
        // SAFETY: it has the stream's shape.
        unadded.map_or(Ok(()), |result| unsafe { self.norm.launch(stream, Some(&result), None) })
    }

    /// Gives its result, unless that is already in the stream.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn branch(
        &self,
        stream: &Tensor,
        unadded: Option<Tensor>,
        branch: &Branch,
        walk: &Walk<'_>,
        middle: &mut dyn FnMut(&Tensor, Tensor) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let rows = walk.layout.extent.rows as i64;
        let matrix = |flat: &Tensor, width: usize| {
            flat.f_as_strided([rows, width as i64], [width as i64, 1], 0)
        };
        let normed = matrix(&walk.scratch.normed, self.hidden)?;
        let projected = matrix(&walk.scratch.projected, branch.first.outputs())?;
        let inner = matrix(&walk.scratch.inner, branch.last.inputs())?;
        let mut result = matrix(&walk.scratch.result, self.hidden)?;
        let input_norm = branch.input_norm.as_ref().map(|norm| (norm, &normed));
        // SAFETY: the caller's promise, and each view has the width that its layer needs.
        unsafe {
            if unadded.is_some() || input_norm.is_some() {
                self.norm.launch(stream, unadded.as_ref(), input_norm)?;
            }
            self.linear(
                &branch.first,
                if input_norm.is_some() { &normed } else { stream },
                &projected,
                walk,
            )?;
            self.linear(&branch.last, &middle(&projected, inner)?, &result, walk)?;
            if walk.all_reduce.is_shared() {
                // The others may still read their part when the next branch writes the scratch.
                let part =
                    result.f_to_device_(self.options.device, self.options.kind, false, true)?;
                result = walk.all_reduce.sum(Some(part), self.options.device)?;
            }
            if let Some(norm) = &branch.output_norm {
                self.norm.launch(&result, None, Some((norm, &result)))?;
            }
            let Some(norm) = &branch.sum_norm else { return Ok(Some(result)) };
            self.norm.launch(stream, Some(&result), Some((norm, stream))).map(|()| None)
        }
    }

    /// # Safety
    /// As for [`Self::run`], and `x` and `y` fit the layer.
    unsafe fn linear(
        &self,
        linear: &Linear,
        x: &Tensor,
        y: &Tensor,
        walk: &Walk<'_>,
    ) -> Result<()> {
        let Linear { weight, bias, modules } = linear;
        let operands =
            Operands { x, reduced: &walk.scratch.reduced, y, modules, layout: walk.layout };
        // SAFETY: the caller's promise.
        unsafe {
            let mut multiply = || self.product.launch(x, weight, bias.as_ref(), y);
            if walk.layout.extent.tiles == 0 {
                return multiply();
            }
            self.product
                .launcher
                .side_by_side(&mut || self.lora.shrink(&operands), &mut multiply)?;
            self.lora.expand(&operands)
        }
    }
}
