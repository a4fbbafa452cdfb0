//! Gives each of a checkpoint's tensors its module. One that the model's body has no use for is an error.

use std::sync::Arc;

use berth_core::{
    bad_input,
    error::Result,
    tensor::{Datatype, HostTensor, Quantization},
};

use crate::{
    formats::{self, StoredWeight},
    json_file::JsonFile,
    modules::{Module, ModuleId, Modules, Shape},
    spec::ModelSpec,
    unclaimed::Unclaimed,
    unused::report_unused,
    weights::Tensors,
};

pub struct Parameters {
    /// `None` when it is the embedding's own.
    pub weight: Option<StoredWeight>,
    pub bias: Option<HostTensor>,
}

/// A checkpoint's tensors, by module. They are mapped, and not yet read.
pub struct Stored {
    pub spec: Arc<ModelSpec>,
    /// The transformers class that saved it.
    pub class: String,
    /// `None` for an optional module that it lacks.
    pub parameters: Vec<Option<Parameters>>,
    /// The half type that they were saved in.
    pub half: Option<Datatype>,
    /// How its files are quantised, if they are.
    pub format: Option<&'static str>,
}

impl Stored {
    pub(crate) fn new(
        mut spec: ModelSpec,
        class: String,
        config: &JsonFile,
        tensors: Tensors,
    ) -> Result<Self> {
        let format = formats::Reader::new(config)?;
        let modules = &mut spec.modules;
        let mut tensors = Unclaimed::new(tensors, modules);
        let embedding = modules.all[modules.embedding].weight_name();
        let lm_head = modules.all[modules.lm_head].weight_name();
        // A head that was saved with other values is its own, whatever the config says.
        modules.is_tied &=
            tensors.get(&lm_head).is_none_or(|head| Some(head) == tensors.get(&embedding));
        if modules.is_tied {
            tensors.by_name.remove(&lm_head);
        }
        let mut parameters = Vec::new();
        for (id, module) in modules.all.iter_mut().enumerate() {
            let is_tied = modules.is_tied && id == modules.lm_head;
            let weight = tensors.get(&module.weight_name());
            let bias = format!("{}.bias", module.path);
            let needs_nothing = is_tied && !module.has_bias;
            let is_missing = weight.is_none() && tensors.get(&bias).is_none();
            if module.is_optional && is_missing && !needs_nothing {
                parameters.push(None);
                continue;
            }
            if module.has_labels
                && let Some(labels @ 1..) = weight.and_then(HostTensor::rows)
            {
                module.shape = Shape::linear(module.shape.inputs(), labels);
            }
            let outputs = module.shape.outputs();
            let weight = (!is_tied).then(|| format.take(module, &mut tensors)).transpose()?;
            let bias =
                module.has_bias.then(|| tensors.take_floats(&bias, &[outputs])).transpose()?;
            parameters.push(Some(Parameters { weight, bias }));
        }
        report_unused(&spec, &tensors)?;
        let mut weights = parameters.iter().flatten().flat_map(|own| &own.weight);
        let is_quantised = weights.any(|weight| weight.levels().is_some());
        if let Some(format) = format.name().filter(|_| !is_quantised) {
            let path = config.path.display();
            tracing::warn!("{path} names the quantisation {format}, but every weight is a float");
        }
        let half = match config.get::<String>("dtype")?.or(config.get("torch_dtype")?).as_deref() {
            Some("bfloat16") => Some(Datatype::Bf16),
            Some("float16") => Some(Datatype::Fp16),
            _ => None,
        };
        Ok(Self {
            spec: Arc::new(spec),
            class,
            parameters,
            half,
            format: format.name().filter(|_| is_quantised),
        })
    }

    /// The first number of a parameter.
    pub(crate) fn number(&self, id: ModuleId) -> Option<f32> {
        Some(self.parameters[id].as_ref()?.weight.as_ref()?.floats()?.at(0, 0))
    }

    /// The module that decides how a weight is kept. A tied embedding is also multiplied by.
    pub fn main_user(&self, id: ModuleId) -> &Module {
        let Modules { all, embedding, lm_head, is_tied, .. } = &self.spec.modules;
        let is_shared = id == *embedding && *is_tied && self.parameters[*lm_head].is_some();
        &all[if is_shared { *lm_head } else { id }]
    }

    pub fn quantize(&mut self, quantization: Quantization) -> Result<()> {
        let name = quantization.name();
        if let Some(format) = self.format {
            return Err(bad_input!("--quantize {name} cannot be used: these weights are already quantised, with {format}")
                .advise("leave the flag out"));
        }
        for id in 0..self.parameters.len() {
            // In 4 bits, the vocabulary's layer would cost more accuracy than it saves time.
            let is_head = [self.spec.modules.embedding, self.spec.modules.lm_head].contains(&id);
            // transformers stacks experts in one tensor, which bitsandbytes passes over.
            let is_expert = self.spec.modules.all[id].path.contains(".experts.");
            let quantization = match quantization {
                Quantization::Int4 if is_head => Quantization::W8a8,
                Quantization::Nf4 if is_head || is_expert => continue,
                other => other,
            };
            if let Module { shape: Shape::Linear { .. }, is_exact: false, .. } = self.main_user(id)
                && let Some(Parameters { weight: Some(weight), .. }) = &mut self.parameters[id]
            {
                weight.round(quantization, &self.spec.modules.all[id])?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;
    use crate::families::tests::{spec_of, tiny_config};

    /// A Phi-3 whose weights each count up from 0, saved with these other tensors.
    pub fn tiny_phi3(others: &[&str]) -> Result<Stored> {
        let config = tiny_config(json!({}));
        let spec = spec_of("phi3", &config);
        let counting = |shape: Vec<usize>| {
            let values = Vec::from_iter((0..shape.iter().product::<usize>()).map(|at| at as f32));
            HostTensor::from_floats(shape, &values).unwrap()
        };
        let weights = spec.modules.all.iter().map(|module| {
            (format!("model.{}.weight", module.path), counting(module.shape.of_weight()))
        });
        let others = others.iter().map(|name| (name.to_string(), counting(vec![2])));
        let tensors =
            Tensors { path: "model.safetensors".into(), by_name: weights.chain(others).collect() };
        Stored::new(spec, String::new(), &config, tensors)
    }

    #[test]
    fn an_unused_tensor_is_refused_by_name_unless_it_is_harmless() {
        let unused = "model.layers.0.self_attn.qkv_proj.bias";
        let error = tiny_phi3(&[unused]).err().unwrap().to_string();
        assert!(error.contains(&format!("does not use these tensors: {unused};")), "{error}");
        tiny_phi3(&["model.layers.0.self_attn.rotary_emb.inv_freq", "score.weight"]).unwrap();
    }
}
