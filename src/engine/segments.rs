//! Which rows of a batch belong to which adapter, and a way to add many adapters' low-rank
//! products without a call into libtorch for each.

use std::{cell::OnceCell, ops::Range};

use berth_checkpoint::ModuleId;
use berth_core::plan::BASE;
use tch::Tensor;

use crate::{
    lora::LayerAdapter,
    options::{Result, TensorOptions},
    stacks::Stacks,
};

/// Up to this many rows, a CPU takes longer to call libtorch than to compute a product.
const FEW_ROWS: usize = 4;
/// Up to this many rows, a GPU takes longer to start a product than to compute it.
const STACKED_ROWS: usize = 128;

pub struct Segment<'a> {
    pub adapter: u64,
    pub rows: Range<usize>,
    /// By module.
    pub changes: &'a [Option<LayerAdapter>],
}

impl Segment<'_> {
    pub fn rows_of(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_narrow(0, self.rows.start as i64, self.rows.len() as i64)?)
    }
}

pub struct Segments<'a> {
    pub all: Vec<Segment<'a>>,
    /// The adapter and the number of rows of each.
    pub sequences: Vec<(u64, usize)>,
    stacks: &'a Stacks,
    options: TensorOptions,
    /// A column with the adapter of each row that is in a short segment.
    owners: OnceCell<Tensor>,
}

impl<'a> Segments<'a> {
    pub fn new(
        all: Vec<Segment<'a>>,
        sequences: Vec<(u64, usize)>,
        stacks: &'a Stacks,
        options: TensorOptions,
    ) -> Self {
        Self { all, sequences, stacks, options, owners: OnceCell::new() }
    }

    fn is_short(&self, segment: &Segment<'_>) -> bool {
        segment.rows.len() <= if self.options.is_cpu_fp32() { FEW_ROWS } else { STACKED_ROWS }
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
        let short = Vec::from_iter(self.changing(module).filter_map(|(segment, change)| {
            let pair = change.low_rank.as_ref()?;
            (self.is_short(segment) && change.weight.is_none() && change.rows.is_none())
                .then_some((segment, pair))
        }));
        let is_done = short.len() > 1 && self.add_stacked(module, &short, x, y)?;
        let starts: Vec<usize> =
            short.iter().filter(|_| is_done).map(|(segment, _)| segment.rows.start).collect();
        Ok(move |segment: &Segment<'_>| starts.binary_search(&segment.rows.start).is_ok())
    }

    fn add_stacked(
        &self,
        module: ModuleId,
        short: &[Short<'_>],
        x: &Tensor,
        y: &mut Tensor,
    ) -> Result<bool> {
        let (_, (_, b)) = short[0];
        if b.size2()?.1 != y.size2()?.1 {
            return Ok(false);
        }
        let owners = match self.owners.get() {
            Some(owners) => owners,
            None => {
                let mut owners = vec![BASE as i64; x.size2()?.0 as usize];
                for segment in self.all.iter().filter(|segment| self.is_short(segment)) {
                    owners[segment.rows.clone()].fill(segment.adapter as i64);
                }
                let owners = self.options.send(&owners)?.f_unsqueeze(1)?;
                self.owners.get_or_init(|| owners)
            }
        };
        let pairs = short.iter().map(|&(segment, pair)| (segment.adapter, pair)).collect();
        self.stacks.add(module, &pairs, [x, owners], y, self.options).map(|()| true)
    }
}

type Short<'a> = (&'a Segment<'a>, &'a (Tensor, Tensor));
