//! A checkpoint's tensors that no module has taken yet.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf};

use berth_core::{
    error::{Error, Result},
    tensor::{Datatype, HostTensor},
};

use crate::{experts, modules::Modules, weights::Tensors};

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
        let mut respelt = BTreeMap::<_, Saved>::new();
        for (name, tensor) in modules.computed.iter().cloned() {
            respelt.insert(name.clone(), Saved { name, tensor });
        }
        let shared = modules.all[modules.embedding].weight_name();
        for (name, tensor) in by_name {
            let usual = usual_spelling(&modules.own_spelling(&name), modules);
            let parts = experts::unstack(&usual, &tensor, modules)
                .or_else(|| split(&usual, &tensor, modules));
            for (mut usual, tensor) in parts.unwrap_or_else(|| vec![(usual, tensor)]) {
                // A copy with other values must not be lost. It is left over, which is an error.
                if modules.shares_embedding
                    && usual == shared
                    && respelt.get(&usual).is_some_and(|first| first.tensor != tensor)
                {
                    usual = format!("{usual} as {name}");
                }
                respelt.insert(usual, Saved { name: name.clone(), tensor });
            }
        }
        for module in modules.all.iter().filter(|module| module.is_reshaped) {
            let weight = (module.weight_name(), module.shape.of_weight());
            let bias = (format!("{}.bias", module.path), vec![module.shape.outputs()]);
            for (name, shape) in [weight, bias] {
                if let Some(Saved { tensor, .. }) = respelt.get_mut(&name) {
                    *tensor = with_axes(tensor.clone(), &shape);
                }
            }
        }
        Self { path, by_name: respelt }
    }

    pub fn get(&self, name: &str) -> Option<&HostTensor> {
        self.by_name.get(name).map(|saved| &saved.tensor)
    }

    pub fn take(&mut self, name: &str) -> Result<HostTensor> {
        let missing = || Error::bad_file(&self.path, format_args!("the tensor {name} is missing"));
        Ok(self.by_name.remove(name).ok_or_else(missing)?.tensor)
    }

    /// Whole numbers, or the bytes of 8-bit floats.
    pub fn take_whole(
        &mut self,
        name: &str,
        datatype: Datatype,
        shape: &[usize],
    ) -> Result<HostTensor> {
        let tensor = self.take(name)?;
        if (tensor.datatype(), tensor.shape()) != (datatype, shape) {
            let found = format!("{} {:?}", tensor.datatype(), tensor.shape());
            return Err(
                self.mismatch(format_args!("{name} is {found}, expected {datatype} {shape:?}"))
            );
        }
        Ok(tensor)
    }

    pub fn mismatch(&self, cause: impl Display) -> Error {
        Error::bad_file(&self.path, cause).advise("these weights do not go with this config.json")
    }

    pub fn take_floats(&mut self, name: &str, shape: &[usize]) -> Result<HostTensor> {
        let tensor = self.take(name)?;
        check_floats(name, &tensor, shape).map_err(|cause| self.mismatch(cause))?;
        Ok(tensor)
    }
}

/// In this shape, if it has as many values on another number of axes.
pub fn with_axes(tensor: HostTensor, shape: &[usize]) -> HostTensor {
    if tensor.shape().len() == shape.len() {
        return tensor;
    }
    tensor.reshaped(shape.to_vec()).unwrap_or(tensor)
}

/// Views of its parts by name, if it holds several modules' rows.
fn split(name: &str, tensor: &HostTensor, modules: &Modules) -> Option<Vec<(String, HostTensor)>> {
    let (whole, parts) = modules.saved_as_one.iter().find(|(whole, _)| name.contains(whole))?;
    let rows = tensor.rows().filter(|rows| rows.is_multiple_of(parts.len()))? / parts.len();
    let view = |(index, part): (usize, &&str)| {
        (name.replace(whole, part), tensor.slice_rows(index * rows..(index + 1) * rows))
    };
    Some(parts.iter().enumerate().map(view).collect())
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
