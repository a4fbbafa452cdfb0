//! A model's modules under the names that transformers gives them. Checkpoints and adapters are
//! both matched against this list.

use std::{collections::HashMap, sync::Arc};

use super::Tensors;
use crate::{
    error::{Failure, some_of},
    tensor::{Datatype, HostTensor},
};

/// An index into [`Modules::all`].
pub type ModuleId = usize;

/// Older checkpoints saved these, though they follow from the config, or served only to pretrain.
const LEFT_OVER: [&str; 7] = [
    ".attn.bias",
    ".attn.masked_bias",
    "rotary_emb.inv_freq",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    "seq_relationship.weight",
    "seq_relationship.bias",
];
/// Other endings of a tensor's name, and the usual ones.
const SPELLINGS: [(&str, &str); 4] = [
    (".gamma", ".weight"),
    (".beta", ".bias"),
    ("cls.predictions.bias", "cls.predictions.decoder.bias"),
    ("lm_head.bias", "lm_head.decoder.bias"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// GPT-2 stores its weights as inputs by outputs.
    Linear {
        inputs: usize,
        outputs: usize,
        is_transposed: bool,
    },
    Embedding {
        rows: usize,
        width: usize,
    },
    Norm {
        width: usize,
    },
}

#[derive(Debug, Clone)]
pub struct Module {
    pub path: String,
    pub shape: Shape,
    pub has_bias: bool,
    /// Part of a head, which a checkpoint may lack and an adapter may bring.
    pub is_optional: bool,
    /// It has an output for each label, however many its weight has.
    pub has_labels: bool,
}

pub struct Parameters {
    /// `None` when it is the embedding's own tensor.
    pub weight: Option<HostTensor>,
    pub bias: Option<HostTensor>,
}

#[derive(Debug, Clone)]
pub struct Modules {
    pub all: Vec<Module>,
    by_path: HashMap<String, ModuleId>,
    /// What the class that saved a file may have put before each path.
    prefixes: &'static [&'static str],
    pub embedding: ModuleId,
    /// The layer with an output for each token of the vocabulary.
    pub scorer: ModuleId,
    /// Whether its weight is the embedding's own tensor.
    pub is_tied: bool,
}

/// A checkpoint's tensors, by module.
pub struct Stored {
    pub modules: Arc<Modules>,
    /// `None` for an optional module that it lacks.
    pub parameters: Vec<Option<Parameters>>,
    /// The half type that they were saved in.
    pub half: Option<Datatype>,
}

impl Shape {
    pub fn linear(inputs: usize, outputs: usize) -> Self {
        Self::Linear { inputs, outputs, is_transposed: false }
    }

    pub fn of_weight(self) -> Vec<usize> {
        match self {
            Self::Linear { inputs, outputs, is_transposed: true } => vec![inputs, outputs],
            Self::Linear { inputs, outputs, .. } => vec![outputs, inputs],
            Self::Embedding { rows, width } => vec![rows, width],
            Self::Norm { width } => vec![width],
        }
    }

    /// Its inputs and outputs, where an embedding's input is a one-hot row.
    pub fn sides(self) -> (usize, usize) {
        match self {
            Self::Linear { inputs, outputs, .. } => (inputs, outputs),
            Self::Embedding { rows, width } => (rows, width),
            Self::Norm { width } => (width, width),
        }
    }
}

impl Modules {
    pub(super) fn new(prefixes: &'static [&'static str], embedding: &str, shape: Shape) -> Self {
        let (all, by_path) = Default::default();
        let mut modules = Self { all, by_path, prefixes, embedding: 0, scorer: 0, is_tied: false };
        modules.add(embedding.into(), shape, false);
        modules
    }

    pub(super) fn add(&mut self, path: String, shape: Shape, has_bias: bool) -> ModuleId {
        self.by_path.insert(path.clone(), self.all.len());
        self.all.push(Module { path, shape, has_bias, is_optional: false, has_labels: false });
        self.all.len() - 1
    }

    pub(super) fn find(&self, path: &str) -> Option<ModuleId> {
        self.by_path.get(self.without_prefix(path)).copied()
    }

    fn without_prefix<'a>(&self, path: &'a str) -> &'a str {
        self.prefixes.iter().find_map(|prefix| path.strip_prefix(prefix)).unwrap_or(path)
    }

    pub(super) fn fill(
        mut self,
        Tensors { path, by_name }: Tensors,
        half: Option<Datatype>,
    ) -> Result<Stored, Failure> {
        let mut left: HashMap<_, _> = by_name
            .iter()
            .map(|(name, tensor)| (usual_spelling(self.without_prefix(name)), tensor))
            .collect();
        let [embedding, scorer] =
            [self.embedding, self.scorer].map(|id| format!("{}.weight", self.all[id].path));
        // A head that was saved with other values is its own, whatever the config says.
        self.is_tied &= left.get(&scorer).is_none_or(|own| Some(own) == left.get(&embedding));
        if self.is_tied {
            left.remove(&scorer);
        }
        let mut parameters = Vec::new();
        for (id, module) in self.all.iter_mut().enumerate() {
            let [weight, bias] = ["weight", "bias"].map(|end| format!("{}.{end}", module.path));
            if module.is_optional && !left.contains_key(&weight) && !left.contains_key(&bias) {
                parameters.push(None);
                continue;
            }
            if module.has_labels
                && let Some(labels @ 1..) = left.get(&weight).and_then(|own| own.rows())
            {
                module.shape = Shape::linear(module.shape.sides().0, labels);
            }
            let mut take = |name: String, shape: Vec<usize>| {
                let missing = || Failure::io(&path, format_args!("the tensor {name} is missing"));
                let tensor = left.remove(&name).ok_or_else(missing)?;
                check_tensor(&name, tensor, &shape).map_err(|cause| {
                    Failure::io(&path, cause).line("these weights do not go with this config.json")
                })?;
                Ok::<_, Failure>(tensor.clone())
            };
            let is_own = !(id == self.scorer && self.is_tied);
            parameters.push(Some(Parameters {
                weight: is_own.then(|| take(weight, module.shape.of_weight())).transpose()?,
                bias: module
                    .has_bias
                    .then(|| take(bias, vec![module.shape.sides().1]))
                    .transpose()?,
            }));
        }
        let is_left_over = |name: &str| LEFT_OVER.iter().any(|ending| name.ends_with(ending));
        let mut unused: Vec<String> = left.into_keys().filter(|name| !is_left_over(name)).collect();
        unused.sort();
        if !unused.is_empty() {
            let names = some_of(&unused);
            tracing::warn!("{} has tensors that its config does not use: {names}", path.display());
        }
        Ok(Stored { modules: Arc::new(self), parameters, half })
    }
}

pub(super) fn usual_spelling(name: &str) -> String {
    let respelt = SPELLINGS
        .iter()
        .find_map(|(other, usual)| Some([name.strip_suffix(other)?, usual].concat()));
    respelt.unwrap_or_else(|| name.to_owned())
}

pub(super) fn check_tensor(name: &str, tensor: &HostTensor, shape: &[usize]) -> Result<(), String> {
    if !tensor.datatype().is_float() {
        return Err(format!("{name} is {}, so it has been quantised", tensor.datatype()));
    }
    if tensor.shape() != shape {
        return Err(format!("{name} is {:?}, expected {shape:?}", tensor.shape()));
    }
    Ok(())
}
