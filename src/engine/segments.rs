//! Which rows of a batch belong to which adapter, and the ways to add many adapters' low-rank
//! products without a call into libtorch for each.

use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
    iter::repeat_n,
    ops::Range,
};

use berth_checkpoint::ModuleId;
use berth_kernels::{Isa, LowRank};
use tch::Tensor;

use crate::{
    lora::LayerAdapter,
    options::{Result, TensorOptions},
    transfer::{floats, floats_mut},
};

/// Up to this many rows, a kernel on a CPU beats the cost of calling libtorch.
const FEW_ROWS: usize = 4;
/// Up to this rank it does so for any number of rows, since the matrices stay in the cache.
const LOW_RANK: i64 = 32;
/// Up to this many rows, a GPU takes longer to start a product than to compute it.
const STACKED_ROWS: usize = 128;

pub struct Segment<'a> {
    pub rows: Range<usize>,
    /// By module.
    pub changes: &'a [Option<LayerAdapter>],
}

impl Segment<'_> {
    pub fn rows_of(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_narrow(0, self.rows.start as i64, self.rows.len() as i64)?)
    }
}

/// Each stacked adapter's rows and rank.
type Stacking = Vec<(Range<usize>, usize)>;

pub struct Segments<'a> {
    all: Vec<Segment<'a>>,
    options: TensorOptions,
    /// Most modules need the same one.
    masks: RefCell<HashMap<Stacking, Tensor>>,
}

impl<'a> Segments<'a> {
    pub fn new(all: Vec<Segment<'a>>, options: TensorOptions) -> Self {
        Self { all, options, masks: RefCell::default() }
    }

    pub fn changing(
        &self,
        module: ModuleId,
    ) -> impl Iterator<Item = (&Segment<'a>, &'a LayerAdapter)> + Clone {
        self.all
            .iter()
            .filter_map(move |segment| Some((segment, segment.changes[module].as_ref()?)))
    }

    /// Adds the low-rank products of the short segments to `y`, which is a new product of `x`.
    /// Returns whether it has done so for a segment.
    pub fn add_short(
        &self,
        module: ModuleId,
        x: &Tensor,
        y: &mut Tensor,
    ) -> Result<impl Fn(&Segment<'_>) -> bool + use<>> {
        let most_rows = if self.options.is_cpu_fp32() { FEW_ROWS } else { STACKED_ROWS };
        let short = Vec::from_iter(self.changing(module).filter_map(|(segment, change)| {
            let pair @ (a, _) = change.low_rank.as_ref()?;
            let suits_kernel = self.options.isa.is_some() && a.size()[0] <= LOW_RANK;
            let is_short = segment.rows.len() <= most_rows || suits_kernel;
            (is_short && change.weight.is_none() && change.rows.is_none())
                .then_some((segment, pair))
        }));
        let is_done = match self.options.isa {
            Some(isa) if !short.is_empty() => add_by_kernel(isa, &short, x, y).map(|()| true)?,
            _ => short.len() > 1 && self.add_stacked(&short, x, y)?,
        };
        let starts: Vec<usize> =
            short.iter().filter(|_| is_done).map(|(segment, _)| segment.rows.start).collect();
        Ok(move |segment: &Segment<'_>| starts.binary_search(&segment.rows.start).is_ok())
    }

    /// Every row meets every adapter's `a`, and then keeps only its own adapter's part. No weight
    /// is infinite, so the zeros that are left add nothing.
    fn add_stacked(&self, short: &[Short<'_>], x: &Tensor, y: &mut Tensor) -> Result<bool> {
        let (a, b): (Vec<&Tensor>, Vec<&Tensor>) = short.iter().map(|(_, (a, b))| (a, b)).unzip();
        if b[0].size2()?.1 != y.size2()?.1 {
            return Ok(false);
        }
        let mut reduced = x.f_linear(&Tensor::f_cat(&a, 0)?, None::<&Tensor>)?;
        let stacking =
            short.iter().map(|(segment, (a, _))| (segment.rows.clone(), a.size()[0] as usize));
        let mut masks = self.masks.borrow_mut();
        let mask = match masks.entry(stacking.collect()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let mask = self.foreign_ranks(new.key(), x.size2()?.0 as usize)?;
                new.insert(mask)
            }
        };
        Ok(y.f_addmm_(&reduced.f_masked_fill_(mask, 0.0)?, &Tensor::f_cat(&b, 0)?).map(|_| true)?)
    }

    /// True where a row meets a rank of an adapter that is not its own.
    fn foreign_ranks(&self, stacking: &Stacking, rows: usize) -> Result<Tensor> {
        let by_rank = |pick: fn(&Range<usize>) -> usize| {
            let bounds = stacking.iter().flat_map(|(rows, rank)| repeat_n(pick(rows), *rank));
            self.options.indices(bounds)
        };
        let rows = self.options.indices(0..rows)?.f_unsqueeze(1)?;
        let is_before = rows.f_lt_tensor(&by_rank(|rows| rows.start)?)?;
        Ok(is_before.f_logical_or(&rows.f_ge_tensor(&by_rank(|rows| rows.end)?)?)?)
    }
}

type Short<'a> = (&'a Segment<'a>, &'a (Tensor, Tensor));

fn add_by_kernel(isa: Isa, short: &[Short<'_>], x: &Tensor, y: &mut Tensor) -> Result<()> {
    let pairs = short.iter().map(|(segment, (a, b))| {
        let rank = a.size2()?.0 as usize;
        Ok(LowRank { rows: segment.rows.clone(), a: floats(a)?, b: floats(b)?, rank })
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let x = x.f_contiguous()?;
    berth_kernels::add_low_ranks(isa, x.size2()?.0 as usize, floats(&x)?, floats_mut(y)?, &pairs);
    Ok(())
}
