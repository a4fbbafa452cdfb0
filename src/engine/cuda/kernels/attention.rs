//! Attention over the paged cache, for chunks of one token.

use berth_checkpoint::spec::Window;
use berth_core::{
    cache::{BLOCK_TOKENS, Table},
    plan::Chunk,
};
use tch::{Kind, Tensor};

use super::heads::{Heads, plain_attention};
use crate::{
    Fault,
    cuda::{
        layout::{Batch, Extent, Layout},
        toolkit::{Address, Kernel, Operation, Source, Toolkit, address, difference, random},
    },
    options::{Result, TensorOptions},
    rotation::Position,
};

/// A thread keeps each of its query heads in registers.
const MAX_GROUP: usize = 4;

#[repr(C)]
struct Arguments {
    queries: Address,
    cache: Address,
    output: Address,
    partials: Address,
    plan: Address,
    rows: Address,
    pieces: Address,
    window: i32,
    scale: f32,
    soft_cap: f32,
}

#[derive(Debug, Clone, Copy)]
pub struct AttentionShape {
    pub heads: Heads,
    pub window: Window,
    pub scale: f64,
    pub soft_cap: Option<f64>,
}

pub struct PagedAttention {
    attend: Kernel<Arguments>,
    merge: Kernel<Arguments>,
    pub shape: AttentionShape,
    /// How many blocks take each piece.
    blocks: usize,
}

impl PagedAttention {
    /// How many floats the partial results of a step take.
    pub fn partials(&self, extent: Extent) -> usize {
        extent.pieces * self.shape.heads.queries * (self.shape.heads.size + 2)
    }

    /// Writes the output's rows that have pieces.
    ///
    /// # Safety
    /// `heads` and `output` have the layout's rows, the cache has its blocks, `partials` is large
    /// enough, and all outlive the launch.
    pub unsafe fn launch(
        &self,
        heads: &Tensor,
        (group, cache): (usize, &Tensor),
        partials: &Tensor,
        output: &Tensor,
        layout: &Layout,
    ) -> Result<()> {
        let shape = self.shape;
        let Extent { rows, pieces, .. } = layout.extent;
        let arguments = Arguments {
            queries: address(heads),
            cache: address(cache),
            output: address(output),
            partials: address(partials),
            plan: layout.start(),
            rows: layout.rows(group),
            pieces: layout.pieces(group),
            window: i32::try_from(shape.window.before).unwrap_or(i32::MAX),
            scale: shape.scale as f32,
            soft_cap: shape.soft_cap.unwrap_or(0.0) as f32,
        };
        let merging = (shape.heads.queries * shape.heads.size).div_ceil(self.merge.threads);
        // SAFETY: the caller's promise.
        unsafe {
            self.attend.launch([pieces * self.blocks, 1, 1], &arguments)?;
            self.merge.launch([rows.min(pieces), merging, 1], &arguments)
        }
    }
}

impl Operation for PagedAttention {
    type Shape = AttentionShape;

    const NAME: &str = "paged attention";

    fn compile(toolkit: &Toolkit, shape: AttentionShape) -> Result<Self> {
        let Heads { queries, keys, size } = shape.heads;
        // A head must fit one warp.
        let vector = toolkit.vector([size]).max(size.div_ceil(32).next_power_of_two());
        if !size.is_multiple_of(vector) || vector > 16 {
            return Err(Fault::Rejected(format!(
                "paged attention cannot share a head of {size} values equally among up to 32 threads, with 1, 2, 4, 8 or 16 each"
            )));
        }
        let lanes = (size / vector).next_power_of_two();
        let groups = (queries / keys).div_ceil(MAX_GROUP);
        let group = (queries / keys).div_ceil(groups);
        let is_capped = shape.soft_cap.is_some();
        let compile = |name, threads| {
            let own: [(_, &dyn std::fmt::Display); 4] = [
                ("BLOCK_TOKENS", &BLOCK_TOKENS),
                ("LANES", &lanes),
                ("GROUP", &group),
                ("IS_CAPPED", &is_capped),
            ];
            let files = &[include_str!("plan.cuh"), include_str!("attention.cu")];
            let constants = &[&shape.heads.constants()[..], &own].concat();
            toolkit.compile(Source { name, files, threads, vector, constants })
        };
        Ok(Self {
            attend: compile(c"attend", 128)?,
            merge: compile(c"merge", 128)?,
            shape,
            blocks: keys * groups,
        })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let AttentionShape { heads, window, scale, soft_cap } = self.shape;
        // They have one piece or several, and read the same blocks in different orders.
        const BLOCKS: usize = 11;
        let chunks = [(0, 1), (20, 3), (170, 7)].map(|(start, stride)| {
            let tables = vec![Table::new((1..=BLOCKS).map(|block| block * stride % BLOCKS))];
            Chunk { start, tokens: vec![0], tables, ..Chunk::default() }
        });
        let positions = chunks.each_ref().map(|chunk| Position::new(chunk.start, 0));
        let layout =
            Batch { positions: &positions, ropes: &[], chunks: &chunks, adapted: Vec::new() }
                .send(options)?;

        let (all, exact) = random(&[chunks.len(), heads.count() * heads.size], options)?;
        let (cache, exact_cache) =
            random(&[BLOCKS * BLOCK_TOKENS, 2, heads.keys, heads.size], options)?;
        let (output, _) = random(&[chunks.len(), heads.queries * heads.size], options)?;
        let (partials, _) = random(
            &[self.partials(layout.extent)],
            TensorOptions { kind: Kind::Float, ..options },
        )?;
        // SAFETY: they were just made to fit, and are read below.
        unsafe { self.launch(&all, (0, &cache), &partials, &output, &layout) }?;

        let [queries, ..] = heads.split(&exact)?;
        let mut worst = 0_f64;
        for (row, chunk) in (0..).zip(&chunks) {
            let slots = options.indices((0..chunk.end()).map(|at| chunk.tables[0].slot(at)))?;
            let cached = exact_cache.f_index_select(0, &slots)?;
            let inputs =
                [queries.f_narrow(0, row, 1)?, cached.f_select(1, 0)?, cached.f_select(1, 1)?];
            let wanted = plain_attention(inputs.each_ref(), window, scale, soft_cap)?;
            worst = worst.max(difference(&output.f_get(row)?, &wanted)?);
        }
        Ok(worst)
    }
}
