//! What a format provides, and what it is given.

use berth_core::{
    error::{Error, Result},
    tensor::{Datatype, HostTensor},
};

use super::{
    coded::{Code, Coded, Coding, RUN},
    dense::Dense,
};
use crate::{json_file::JsonFile, modules::Module, unclaimed::Unclaimed};

pub struct Format {
    /// The `quant_method` that `config.json` names it by.
    pub method: &'static str,
    /// Refuses the variants that are not implemented, given its section of the config.
    pub check: fn(&JsonFile) -> Result<()>,
    /// Takes the tensors that make one module's weight, and checks their shapes. `None` if that
    /// module was left as floats.
    pub take: fn(&mut Source<'_>) -> Result<Option<Coded>>,
}

/// One module's tensors, by the endings of their names.
pub struct Source<'a> {
    pub settings: &'a JsonFile,
    pub module: &'a Module,
    pub tensors: &'a mut Unclaimed,
}

/// For a key of a format's section that has a value other than these.
pub fn require(settings: &JsonFile, key: &str, known: &[&str]) -> Result<()> {
    let Some(value) = settings.fields.get(key).filter(|value| !value.is_null()) else {
        return Ok(());
    };
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    if known.contains(&text.as_str()) {
        Ok(())
    } else {
        Err(variant(settings, format_args!("{key} = {value}")))
    }
}

pub fn variant(settings: &JsonFile, what: impl std::fmt::Display) -> Error {
    settings
        .lack(format_args!("quantization_config: {what} is not implemented"))
        .advise("serve another quantisation of this model, or the checkpoint that it was made from")
}

impl Source<'_> {
    /// Its rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.module.shape.of_matrix()
    }

    pub fn name(&self, ending: &str) -> String {
        format!("{}.{ending}", self.module.path)
    }

    pub fn get(&self, ending: &str) -> Option<&HostTensor> {
        self.tensors.get(&self.name(ending))
    }

    pub fn take(&mut self, ending: &str) -> Result<HostTensor> {
        self.tensors.take(&self.name(ending))
    }

    pub fn take_whole(
        &mut self,
        ending: &str,
        datatype: Datatype,
        shape: &[usize],
    ) -> Result<HostTensor> {
        self.tensors.take_whole(&self.name(ending), datatype, shape)
    }

    /// A matrix, from a tensor that may leave out axes of one.
    pub fn take_floats(&mut self, ending: &str, shape: [usize; 2]) -> Result<Dense> {
        let long =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let saved =
            self.get(ending).map(HostTensor::shape).filter(|saved| long(saved) == long(&shape));
        let saved = saved.unwrap_or(&shape).to_vec();
        Ok(Dense::new(self.tensors.take_floats(&self.name(ending), &saved)?, shape, false))
    }

    /// For so many inputs to each scale.
    pub fn coding(&self, code: Code, group: usize) -> Result<Coding> {
        let inputs = self.shape()[1];
        if group < inputs && !group.is_multiple_of(RUN) || group == 0 {
            return Err(variant(
                self.settings,
                format_args!("a scale for each {group} weights, and not a multiple of {RUN},"),
            ));
        }
        Ok(Coding { code, span: group.min(inputs).next_multiple_of(RUN), fine: None })
    }

    /// `group_size`, where -1 means a whole row.
    pub fn group_size(&self) -> Result<usize> {
        Ok(self.settings.or("group_size", 128_i64)?.try_into().unwrap_or(self.shape()[1]))
    }

    /// The inputs in the order of their groups, from a tensor that has each input's group. `None`
    /// if that is their own order.
    pub fn take_order(&mut self, ending: &str, group: usize) -> Result<Option<Vec<u32>>> {
        if self.get(ending).is_none() {
            return Ok(None);
        }
        let inputs = self.shape()[1];
        let tensor = self.take_whole(ending, Datatype::Int32, &[inputs])?;
        let groups =
            Vec::from_iter(tensor.data().as_chunks().0.iter().copied().map(u32::from_le_bytes));
        let mut order = Vec::from_iter(0..inputs as u32);
        order.sort_by_key(|&input| groups[input as usize]);
        if order
            .iter()
            .enumerate()
            .any(|(column, &input)| groups[input as usize] as usize != column / group)
        {
            let name = self.name(ending);
            return Err(self
                .tensors
                .mismatch(format_args!("{name} does not make groups of {group}")));
        }
        Ok(Some(order).filter(|order| !order.is_sorted()))
    }
}
