//! A file's tensors as transformers names and arranges them.

use std::{collections::BTreeMap, path::Path};

use berth_core::{
    error::{Error, Result, listed},
    tensor::{Datatype, HostTensor},
};

use super::{architectures::Architecture, file::Entry};
use crate::{
    formats::{Dense, ggml},
    json_file::JsonFile,
    weights::Tensors,
};

const FLOATS: [(u32, Datatype); 3] =
    [(0, Datatype::Fp32), (1, Datatype::Fp16), (30, Datatype::Bf16)];

/// A quantised one is a row of bytes for each output, and has its type's name in place of `weight`.
pub fn rename(entries: Vec<Entry>, architecture: &Architecture, path: &Path) -> Result<Tensors> {
    let mut by_name = BTreeMap::new();
    for entry in entries {
        let (module, mut ending) = entry.name.rsplit_once('.').unwrap_or((&entry.name, "weight"));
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
            ending = kind.name;
            let data = entry.data(path, kind.block, kind.block_bytes)?;
            HostTensor::new(
                Datatype::Uint8,
                vec![entry.shape[0], data.len() / entry.shape[0]],
                data,
            )
        };
        by_name.insert(format!("{}.{ending}", architecture.path(module)), tensor?);
    }
    Ok(Tensors { path: path.to_owned(), by_name })
}

pub fn floats(tensor: &HostTensor) -> Vec<f32> {
    let mut values =
        vec![0.0; if tensor.datatype().is_float() { tensor.elements().len() } else { 0 }];
    Dense::new(tensor.clone(), [1, values.len()], false).read(0, 0, &mut values);
    values
}

/// Undoes what the converter has done to the values.
pub fn restore(
    tensors: &mut Tensors,
    architecture: &Architecture,
    config: &JsonFile,
) -> Result<()> {
    let head_size = config.size("head_dim")?;
    for (name, tensor) in &mut tensors.by_name {
        let rows = tensor.rows().unwrap_or(0);
        let is_turned = name.contains(".q_proj.") || name.contains(".k_proj.");
        if architecture.interleaves_heads && is_turned && rows.is_multiple_of(head_size) {
            let halves = (0..rows).step_by(head_size).flat_map(|first| {
                (first..first + 2).flat_map(move |start| (start..first + head_size).step_by(2))
            });
            *tensor = tensor.pick(0, &Vec::from_iter(halves.map(|row| row..row + 1)));
        }
        if architecture.raises_norms && name.ends_with("norm.weight") {
            let lowered = Vec::from_iter(floats(tensor).iter().map(|value| value - 1.0));
            *tensor = HostTensor::from_floats(tensor.shape().to_vec(), &lowered)?;
        }
    }
    Ok(())
}
