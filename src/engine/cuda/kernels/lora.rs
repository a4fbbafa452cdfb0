//! LoRA's two products, for a batch with many adapters. Each adapter has a table of where its own
//! matrices are, so none is copied or padded, and any number can share a graph.

use berth_checkpoint::ModuleId;
use tch::{Kind, Tensor};

use crate::{
    cuda::{
        layout::{Batch, Layout, TILE_ROWS},
        toolkit::{
            Address, Kernel, Operation, Source, Toolkit, address, difference, optional_address,
            random,
        },
    },
    options::{Result, TensorOptions},
    rotation::Position,
};

pub const MAX_RANK: usize = 256;
pub const MAX_MODULES: usize = 3;
/// How many ranks a block of the first product takes at once, and how many blocks share them out.
const RANKS: usize = 4;
const RANK_BLOCKS: usize = 4;

#[repr(C)]
pub struct Arguments {
    x: Address,
    reduced: Address,
    y: Address,
    tiles: Address,
    inputs: i32,
    modules: [i32; MAX_MODULES],
    columns: [i32; MAX_MODULES + 1],
}

/// What an adapter does to one module: `(y + x · aᵀ · b) * gain + offset`. All are contiguous.
#[derive(Default)]
pub struct Change {
    pub low_rank: Option<(Tensor, Tensor)>,
    /// The gain and the offset, in FP32.
    pub affine: Option<(Tensor, Tensor)>,
}

/// One adapter's changes, by module, as `lora.cu` reads them.
pub struct Table {
    entries: Tensor,
    _changes: Vec<Change>,
}

impl Table {
    pub fn new(changes: Vec<Change>, options: TensorOptions) -> Result<Self> {
        let entries = changes.iter().flat_map(|Change { low_rank, affine }| {
            let (a, b) = low_rank.as_ref().map(|(a, b)| (a, b)).unzip();
            let (gain, offset) = affine.as_ref().map(|(gain, offset)| (gain, offset)).unzip();
            let rank = a.map_or(0, |a| a.size()[0] as usize);
            [a, b, gain, offset].map(optional_address).into_iter().chain([rank])
        });
        Ok(Self { entries: options.indices(entries)?, _changes: changes })
    }

    pub fn address(&self) -> Address {
        address(&self.entries)
    }
}

/// How many floats the first product's results take.
pub fn reduced_size(rows: usize) -> usize {
    rows * MAX_MODULES * MAX_RANK
}

/// The operands of one projection.
pub struct Operands<'a> {
    pub x: &'a Tensor,
    pub reduced: &'a Tensor,
    pub y: &'a Tensor,
    /// Each with its number of outputs.
    pub modules: &'a [(ModuleId, usize)],
    pub layout: &'a Layout,
}

impl Operands<'_> {
    fn arguments(&self) -> Result<Arguments> {
        let mut modules = [0; MAX_MODULES];
        let mut columns = [0; MAX_MODULES + 1];
        for index in 0..MAX_MODULES {
            let (module, outputs) = self.modules.get(index).copied().unwrap_or_default();
            modules[index] = module as i32;
            columns[index + 1] = columns[index] + outputs as i32;
        }
        Ok(Arguments {
            x: address(self.x),
            reduced: address(self.reduced),
            y: address(self.y),
            tiles: self.layout.tiles(),
            inputs: self.x.size2()?.1 as i32,
            modules,
            columns,
        })
    }
}

pub struct Lora {
    shrink: Kernel<Arguments>,
    expand: Kernel<Arguments>,
}

impl Lora {
    /// The product with `a`, which does not touch `y`.
    ///
    /// # Safety
    /// The operands have the layout's rows, the tiles' tables fit the modules, its vector divides
    /// every width, and all outlive the launch.
    pub unsafe fn shrink(&self, operands: &Operands<'_>) -> Result<()> {
        let grid = [operands.layout.extent.tiles, RANK_BLOCKS, operands.modules.len()];
        // SAFETY: the caller's promise.
        unsafe { self.shrink.launch(grid, &operands.arguments()?) }
    }

    /// The product with `b`, which is added to `y`.
    ///
    /// # Safety
    /// As for [`Self::shrink`].
    pub unsafe fn expand(&self, operands: &Operands<'_>) -> Result<()> {
        let widest = operands.modules.iter().map(|&(_, outputs)| outputs).max().unwrap_or(0);
        let blocks = widest.div_ceil(self.expand.threads * self.expand.vector);
        let grid = [operands.layout.extent.tiles, blocks, operands.modules.len()];
        // SAFETY: the caller's promise.
        unsafe { self.expand.launch(grid, &operands.arguments()?) }
    }
}

impl Operation for Lora {
    /// A vector that divides every module's inputs and outputs.
    type Shape = usize;

    const NAME: &str = "LoRA";

    fn compile(toolkit: &Toolkit, vector: usize) -> Result<Self> {
        let compile = |name, threads| {
            toolkit.compile(Source {
                name,
                files: &[include_str!("lora.cu")],
                threads,
                vector,
                constants: &[
                    ("ROWS", &TILE_ROWS),
                    ("RANKS", &RANKS),
                    ("MAX_RANK", &MAX_RANK),
                    ("MAX_MODULES", &MAX_MODULES),
                ],
            })
        };
        Ok(Self { shrink: compile(c"shrink", 256)?, expand: compile(c"expand", 128)? })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        const ROWS: usize = 9;
        let vector = self.shrink.vector;
        let inputs = 301 * vector;
        let modules = [(2, 131 * vector), (0, vector), (1, 3 * vector)];
        let (x, exact_x) = random(&[ROWS, inputs], options)?;
        let (y, wanted) = random(&[ROWS, 135 * vector], options)?;
        let wanted_parts =
            wanted.f_split_with_sizes(modules.map(|(_, outputs)| outputs as i64), 1)?;

        // Each adapter's rows, and its rank in each module. Two rows have no adapter.
        let adapters = [(1..7, [19, 0, 3]), (8..9, [1, 8, 0])];
        let mut tables = Vec::new();
        for (rows, ranks) in &adapters {
            let own = |all: &Tensor| all.f_narrow(0, rows.start as i64, rows.len() as i64);
            let mut changes = Vec::from_iter(modules.iter().map(|_| Change::default()));
            for ((&(module, outputs), &rank), part) in modules.iter().zip(ranks).zip(&wanted_parts)
            {
                let mut part = own(part)?;
                if rank > 0 {
                    let (a, _) = random(&[rank, inputs], options)?;
                    let a = a.f_div_scalar((inputs as f64).sqrt())?;
                    let (b, exact_b) = random(&[rank, outputs], options)?;
                    _ = part.f_addmm_(
                        &own(&exact_x)?.f_linear(&a.f_to_kind(Kind::Float)?, None::<&Tensor>)?,
                        &exact_b,
                    )?;
                    changes[module].low_rank = Some((a, b));
                }
                if module == 0 {
                    let (_, gain) = random(&[outputs], options)?;
                    let (_, offset) = random(&[outputs], options)?;
                    _ = part.f_mul_(&gain)?.f_add_(&offset)?;
                    changes[module].affine = Some((gain, offset));
                }
            }
            tables.push(Table::new(changes, options)?);
        }

        let adapted =
            adapters.into_iter().zip(&tables).map(|((rows, _), table)| (rows, table.address()));
        let positions = &[Position::new(0, 0); ROWS];
        let layout = &Batch { positions, ropes: &[], chunks: &[], adapted: adapted.collect() }
            .send(options)?;
        let (_, reduced) = &random(&[reduced_size(ROWS)], options)?;
        let operands = Operands { x: &x, reduced, y: &y, modules: &modules, layout };
        // SAFETY: they were just made to fit, and are read below.
        unsafe { self.shrink(&operands).and_then(|()| self.expand(&operands)) }?;
        difference(&y, &wanted)
    }
}
