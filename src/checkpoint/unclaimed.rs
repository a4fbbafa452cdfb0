//! A checkpoint's tensors that no module has taken yet.

use std::{collections::BTreeMap, path::PathBuf};

use berth_core::{
    error::{Error, Result},
    tensor::HostTensor,
};

use crate::{modules::Modules, weights::Tensors};

/// Other endings of a tensor's name, and the usual ones.
const SPELLINGS: [(&str, &str); 4] = [
    (".gamma", ".weight"),
    (".beta", ".bias"),
    ("cls.predictions.bias", "cls.predictions.decoder.bias"),
    ("lm_head.bias", "lm_head.decoder.bias"),
];

pub struct Unclaimed {
    pub path: PathBuf,
    /// By their modules' own paths, in the usual spelling.
    pub by_name: BTreeMap<String, Saved>,
}

pub struct Saved {
    /// As its file has it.
    pub name: String,
    pub tensor: HostTensor,
}

impl Unclaimed {
    pub fn new(Tensors { path, by_name }: Tensors, modules: &Modules) -> Self {
        let entry = |(name, tensor): (String, _)| {
            let usual = usual_spelling(modules.strip_prefix(&name).unwrap_or(&name), modules);
            (usual, Saved { name, tensor })
        };
        Self { path, by_name: by_name.into_iter().map(entry).collect() }
    }

    pub fn get(&self, name: &str) -> Option<&HostTensor> {
        self.by_name.get(name).map(|saved| &saved.tensor)
    }

    pub fn take(&mut self, name: &str) -> Result<HostTensor> {
        let missing = || Error::bad_file(&self.path, format_args!("the tensor {name} is missing"));
        Ok(self.by_name.remove(name).ok_or_else(missing)?.tensor)
    }

    pub fn take_floats(&mut self, name: &str, shape: &[usize]) -> Result<HostTensor> {
        let tensor = self.take(name)?;
        check_floats(name, &tensor, shape).map_err(|cause| {
            Error::bad_file(&self.path, cause)
                .advise("these weights do not go with this config.json")
        })?;
        Ok(tensor)
    }
}

/// A name is respelt only where that leads to one of `modules`.
pub fn usual_spelling(name: &str, modules: &Modules) -> String {
    let respelt = SPELLINGS
        .iter()
        .find_map(|(other, usual)| Some([name.strip_suffix(other)?, usual].concat()));
    let has_module =
        |name: &String| name.rsplit_once('.').is_some_and(|(path, _)| modules.find(path).is_some());
    respelt.filter(has_module).unwrap_or_else(|| name.to_owned())
}

pub fn check_floats(name: &str, tensor: &HostTensor, shape: &[usize]) -> Result<(), String> {
    if !tensor.datatype().is_float() {
        return Err(format!("{name} is {}, so it has been quantised", tensor.datatype()));
    }
    if tensor.shape() != shape {
        return Err(format!("{name} is {:?}, expected {shape:?}", tensor.shape()));
    }
    Ok(())
}
