//! Several adapters' low-rank matrices, one above the other, so that two products serve them all.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    iter::repeat_n,
};

use berth_checkpoint::ModuleId;
use tch::Tensor;

use crate::options::{Result, TensorOptions};

/// By adapter.
pub type Pairs<'a> = BTreeMap<u64, &'a (Tensor, Tensor)>;

struct Stack {
    adapters: Vec<u64>,
    /// The adapter of each rank.
    owners: Tensor,
    a: Tensor,
    b: Tensor,
}

/// A GPU keeps each module's last stack, which serves until another adapter joins the batch.
#[derive(Default)]
pub struct Stacks(RefCell<HashMap<ModuleId, Stack>>);

impl Stack {
    fn new(pairs: &Pairs<'_>, options: TensorOptions) -> Result<Self> {
        let (a, b): (Vec<&Tensor>, Vec<&Tensor>) = pairs.values().map(|(a, b)| (a, b)).unzip();
        let owners =
            pairs.iter().flat_map(|(&id, (a, _))| repeat_n(id as usize, a.size()[0] as usize));
        Ok(Self {
            adapters: pairs.keys().copied().collect(),
            owners: options.indices(owners)?,
            a: Tensor::f_cat(&a, 0)?,
            b: Tensor::f_cat(&b, 0)?,
        })
    }

    fn holds(&self, pairs: &Pairs<'_>) -> bool {
        pairs.keys().all(|id| self.adapters.binary_search(id).is_ok())
    }
}

impl Stacks {
    /// Every row meets every adapter's `a`, and then keeps only the part of its own, which `owners`
    /// names. No weight is infinite, so the zeros that are left add nothing.
    pub fn add(
        &self,
        module: ModuleId,
        pairs: &Pairs<'_>,
        [x, owners]: [&Tensor; 2],
        y: &mut Tensor,
        options: TensorOptions,
    ) -> Result<()> {
        let mut kept = self.0.borrow_mut();
        let stack = kept.remove(&module).filter(|stack| stack.holds(pairs));
        let stack = stack.map_or_else(|| Stack::new(pairs, options), Ok)?;
        let mut reduced = x.f_linear(&stack.a, None::<&Tensor>)?;
        _ = y.f_addmm_(
            &reduced.f_masked_fill_(&owners.f_ne_tensor(&stack.owners)?, 0.0)?,
            &stack.b,
        )?;
        if options.device.is_cuda() {
            kept.insert(module, stack);
        }
        Ok(())
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}
