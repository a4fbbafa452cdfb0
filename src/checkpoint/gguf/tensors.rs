//! A file's tensors, and the ways in which they are put back as transformers has them.

use std::{collections::BTreeMap, ops::Range, path::Path};

use berth_core::{
    error::{Error, Result, listed},
    tensor::{Datatype, HostTensor},
};

use super::{architecture::split_block, file::Entry};
use crate::{
    formats::{Dense, ggml},
    weights::Tensors,
};

const FLOATS: [(u32, Datatype); 3] =
    [(0, Datatype::Fp32), (1, Datatype::Fp16), (30, Datatype::Bf16)];

/// A quantised one is a row of bytes for each output, and has its type's name in place of `weight`.
pub fn map(entries: Vec<Entry>, path: &Path) -> Result<Tensors> {
    let mut by_name = BTreeMap::new();
    for entry in entries {
        let mut name = entry.name.clone();
        let tensor = if let Some((_, datatype)) =
            FLOATS.into_iter().find(|float| float.0 == entry.kind)
        {
            HostTensor::new(datatype, entry.shape.clone(), entry.data(path, 1, datatype.size())?)
        } else {
            let kind =
                ggml::TYPES.iter().find(|kind| kind.number == entry.kind).ok_or_else(|| {
                    let cause = format!(
                        "{} is {}, which is not implemented",
                        entry.name,
                        ggml::name_of(entry.kind)
                    );
                    let known = listed(ggml::TYPES.iter().map(|kind| kind.name));
                    Error::bad_file(path, cause)
                        .advise(format!("berth reads F32, F16, BF16, {known}"))
                })?;
            name = format!("{}.{}", name.trim_end_matches(".weight"), kind.name);
            let data = entry.data(path, kind.block, kind.block_bytes)?;
            HostTensor::new(
                Datatype::Uint8,
                vec![entry.shape[0], data.len() / entry.shape[0]],
                data,
            )
        };
        by_name.insert(name, tensor?);
    }
    Ok(Tensors { path: path.to_owned(), by_name })
}

pub fn floats(tensor: &HostTensor) -> Vec<f32> {
    let mut values =
        vec![0.0; if tensor.datatype().is_float() { tensor.elements().len() } else { 0 }];
    Dense::new(tensor.clone(), [1, values.len()], false).read(0, 0, &mut values);
    values
}

pub fn change_floats(tensor: &mut HostTensor, change: fn(f32) -> f32) -> Result<()> {
    let changed = Vec::from_iter(floats(tensor).into_iter().map(change));
    *tensor = HostTensor::from_floats(tensor.shape().to_vec(), &changed)?;
    Ok(())
}

fn module_of(name: &str) -> &str {
    split_block(name).1.split('.').next().unwrap_or_default()
}

/// Their weights and biases, in every block.
pub fn of_modules<'a>(
    tensors: &'a mut Tensors,
    modules: &'a [&str],
) -> impl Iterator<Item = &'a mut HostTensor> {
    let own = tensors.by_name.iter_mut().filter(|(name, _)| modules.contains(&module_of(name)));
    own.map(|(_, tensor)| tensor)
}

/// Makes two modules of one, of which the first has so many rows.
pub fn split(tensors: &mut Tensors, module: &str, parts: [&str; 2], rows: usize) {
    let joined = tensors.by_name.extract_if(.., |name, tensor| {
        module_of(name) == module && tensor.rows().is_some_and(|all| all > rows)
    });
    for (name, tensor) in Vec::from_iter(joined) {
        for (part, rows) in parts.into_iter().zip([0..rows, rows..tensor.shape()[0]]) {
            tensors.by_name.insert(name.replace(module, part), tensor.slice_rows(rows));
        }
    }
}

/// From `start` on, rows come in blocks of `outer` by `inner` runs, and are wanted `inner` by
/// `outer`. What is not whole blocks is left alone, to be refused for its shape.
#[derive(Clone, Copy)]
pub struct Swap {
    pub start: usize,
    pub outer: usize,
    pub inner: usize,
    pub run: usize,
}

impl Swap {
    fn ranges(self, count: usize) -> Option<Vec<Range<usize>>> {
        let Self { start, outer, inner, run } = self;
        let block = outer.checked_mul(inner)?.checked_mul(run).filter(|&block| block > 0)?;
        if outer == 1 || !count.checked_sub(start)?.is_multiple_of(block) {
            return None;
        }
        let firsts = (start..count).step_by(block).flat_map(|first| {
            (0..inner * outer).map(move |at| first + (at % outer * inner + at / outer) * run)
        });
        Some(std::iter::once(0..start).chain(firsts.map(|first| first..first + run)).collect())
    }

    pub fn rows(self, tensor: &mut HostTensor) {
        if let Some(ranges) = tensor.rows().and_then(|count| self.ranges(count)) {
            *tensor = tensor.pick(0, &ranges);
        }
    }

    /// Levels that share a scale cannot be moved, so each input is told its column.
    pub fn columns(self, tensors: &mut Tensors, module: &str) -> Result<()> {
        let mut orders = Vec::new();
        for (name, tensor) in
            tensors.by_name.iter_mut().filter(|(name, _)| module_of(name) == module)
        {
            let (Some((path, ending)), &[_, width]) = (name.rsplit_once('.'), tensor.shape())
            else {
                continue;
            };
            if let Some(kind) = ggml::TYPES.iter().find(|kind| kind.name == ending) {
                let Some(ranges) = self.ranges(width / kind.block_bytes * kind.block) else {
                    continue;
                };
                let columns = ranges.into_iter().flatten();
                let bytes =
                    Vec::from_iter(columns.flat_map(|column| (column as u32).to_le_bytes()));
                let order = HostTensor::new(Datatype::Int32, vec![bytes.len() / 4], bytes)?;
                orders.push((format!("{path}.{}", ggml::PLACES), order));
            } else if let Some(ranges) = self.ranges(width) {
                *tensor = tensor.pick(1, &ranges);
            }
        }
        tensors.by_name.extend(orders);
        Ok(())
    }
}
