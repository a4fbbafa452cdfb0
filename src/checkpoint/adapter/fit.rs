//! Gives each of an adapter's tensors its module and its role, and checks its shape.

use std::collections::BTreeMap;

use berth_core::{error::some_of, tensor::HostTensor};

use super::{
    config::Config,
    experts::{self, Pair},
};
use crate::{
    change::{Change, LowRank},
    modules::{ModuleId, Modules, Shape},
    unclaimed::{check_floats, usual_spelling, with_axes},
    unused::is_unused_part,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    A,
    B,
    BBias,
    Magnitude,
    Rows,
    Weight,
    Bias,
    /// The base's own tensor, saved beside the copy that takes its place.
    Shadowed,
}

/// What follows a module's path.
const ENDINGS: [(&str, Role); 13] = [
    (".lora_A.weight", Role::A),
    (".lora_B.weight", Role::B),
    (".lora_B.bias", Role::BBias),
    (".lora_embedding_A", Role::A),
    (".lora_embedding_B", Role::B),
    (".lora_magnitude_vector", Role::Magnitude),
    (".lora_magnitude_vector.weight", Role::Magnitude),
    (".token_adapter.trainable_tokens_delta", Role::Rows),
    (".token_adapter.base_layer.weight", Role::Weight),
    (".base_layer.weight", Role::Weight),
    (".base_layer.bias", Role::Bias),
    (".weight", Role::Weight),
    (".bias", Role::Bias),
];

/// One module's tensors, with their names.
#[derive(Default)]
struct Saved {
    /// As the adapter spells it, which is what its patterns are matched against.
    path: String,
    tensors: BTreeMap<Role, (String, HostTensor)>,
    is_reshaped: bool,
}

/// The changes, and the size of the vocabulary that they leave.
pub fn fit(
    tensors: BTreeMap<String, HostTensor>,
    config: &Config,
    modules: &Modules,
) -> Result<(Vec<(ModuleId, Change)>, usize), String> {
    let mut saved = sort_by_module(tensors, config, modules)?;
    if modules.is_tied {
        follow_tie(&mut saved, config, modules);
    }
    for (id, module) in modules.all.iter().enumerate() {
        let has_weight =
            saved.get(&id).is_some_and(|saved| saved.tensors.contains_key(&Role::Weight));
        // Which heads it must bring depends on its task.
        if !module.is_optional && config.must_bring(&module.path) && !has_weight {
            let path = &module.path;
            return Err(format!("modules_to_save names {path}, and its weight is missing"));
        }
    }
    let is_low_rank = |own: &Saved| own.tensors.keys().any(|&role| role <= Role::Rows);
    if modules.shares_embedding && saved.get(&modules.embedding).is_some_and(is_low_rank) {
        return Err("LoRA on the embedding that two stacks share is not implemented".into());
    }
    let rows_of = |id| saved.get(&id)?.rows();
    let usual = modules.all[modules.embedding].shape.inputs();
    let vocabulary = rows_of(modules.embedding).unwrap_or(usual);
    let scored = rows_of(modules.lm_head).unwrap_or(usual);
    if scored > vocabulary || scored == 0 {
        return Err(format!("its lm_head has {scored} tokens, and its embedding {vocabulary}"));
    }
    let embedding = &modules.all[modules.embedding].path[..];
    let change = |(id, saved): (ModuleId, Saved)| {
        let module = &modules.all[id];
        let shape = match module.shape {
            Shape::Embedding { width, .. } if id == modules.embedding => {
                Shape::Embedding { rows: vocabulary, width }
            }
            Shape::Linear { inputs, is_transposed, .. } if id == modules.lm_head => {
                Shape::Linear { inputs, outputs: scored, is_transposed }
            }
            Shape::Linear { inputs, outputs, .. } if module.has_labels => {
                Shape::linear(inputs, saved.rows().unwrap_or(outputs).max(1))
            }
            shape => shape,
        };
        let has_rows = id == modules.lm_head || matches!(shape, Shape::Embedding { .. });
        Ok((id, saved.into_change(shape, has_rows.then_some(embedding), config)?))
    };
    Ok((saved.into_iter().map(change).collect::<Result<_, String>>()?, vocabulary))
}

fn sort_by_module(
    mut tensors: BTreeMap<String, HostTensor>,
    config: &Config,
    modules: &Modules,
) -> Result<BTreeMap<ModuleId, Saved>, String> {
    let mut saved = BTreeMap::<_, Saved>::new();
    for Pair { module, path, name, a, b } in experts::take(&mut tensors, config, modules)? {
        let tensors = BTreeMap::from([(Role::A, (name.clone(), a)), (Role::B, (name, b))]);
        if saved.insert(module, Saved { path, tensors, is_reshaped: false }).is_some() {
            return Err(format!("it changes {} twice", modules.all[module].path));
        }
    }
    let mut leftovers = Vec::new();
    let mut unused = Vec::new();
    for (name, tensor) in tensors {
        let name = name.strip_prefix("base_model.model.").unwrap_or(&name);
        // A trainer's own state dict keeps the adapter's name in each key.
        let key = name.replace(".default", "");
        // PEFT wraps a whole module that it trains, which may hold several layers.
        let is_shadowed = key.contains(".original_module.");
        let key = key.replace(".original_module.", ".").replace(".modules_to_save.", ".");
        let key = usual_spelling(&key, modules);
        let own = modules.own_spelling(&key);
        if is_unused_part(&own, modules) && !own.starts_with("pooler.") {
            unused.push(name.to_owned());
            continue;
        }
        let place = ENDINGS.iter().find_map(|&(ending, role)| {
            let path = key.strip_suffix(ending)?;
            let is_layer =
                |&id: &ModuleId| !matches!(modules.all[id].shape, Shape::Parameter { .. });
            Some((
                modules.find(path).filter(is_layer)?,
                path,
                if is_shadowed { Role::Shadowed } else { role },
            ))
        });
        let is_placed = place.is_some_and(|(id, path, role)| {
            let module = saved.entry(id).or_default();
            module.path = path.to_owned();
            module.is_reshaped = modules.all[id].is_reshaped;
            let earlier = module.tensors.insert(role, (name.to_owned(), tensor.clone()));
            is_shadowed || earlier.is_none_or(|(_, earlier)| earlier == tensor)
        });
        leftovers.extend((!is_placed).then(|| name.to_owned()));
    }
    if !leftovers.is_empty() {
        return Err(format!("these tensors match no layer of the model: {}", some_of(&leftovers)));
    }
    match (saved.is_empty(), unused.is_empty()) {
        (true, true) => return Err("it has no tensors, so it would change nothing".into()),
        (true, false) => return Err(format!("text never passes through {}", some_of(&unused))),
        (false, false) => {
            tracing::warn!("text never passes through an adapter's {}", some_of(&unused))
        }
        (false, true) => {}
    }
    Ok(saved)
}

/// Where the embedding and the head are one tensor, what is written into one is in both.
fn follow_tie(saved: &mut BTreeMap<ModuleId, Saved>, config: &Config, modules: &Modules) {
    let embedding = modules.embedding;
    let head = modules.lm_head;
    let is_copy = |id: ModuleId| config.saves_a_copy_of(&modules.all[id].path);
    let mut share = |source: ModuleId, source_role: Role, target: ModuleId, role: Role| {
        let Some(Saved { path, tensors, .. }) = saved.get(&source) else { return };
        let Some((name, tensor)) = tensors.get(&source_role) else { return };
        let tensor = if role == source_role { Some(tensor.clone()) } else { tensor.transposed() };
        let named = tensor.map(|tensor| (name.clone(), tensor));
        let empty = Saved { path: path.clone(), ..Saved::default() };
        let target = saved.entry(target).or_insert(empty);
        if let Some(named) = named {
            target.tensors.entry(role).or_insert(named);
        }
    };
    if config.ties_weights || !(is_copy(embedding) || is_copy(head)) {
        share(embedding, Role::Weight, head, Role::Weight);
        share(head, Role::Weight, embedding, Role::Weight);
    }
    if !is_copy(head) {
        share(embedding, Role::Rows, head, Role::Rows);
    }
    if config.ties_weights {
        share(embedding, Role::A, head, Role::B);
        share(embedding, Role::B, head, Role::A);
    }
}

impl Saved {
    fn rows(&self) -> Option<usize> {
        self.tensors.get(&Role::Weight)?.1.rows()
    }

    fn take(&mut self, role: Role, shape: &[usize]) -> Result<Option<HostTensor>, String> {
        let check = |(name, tensor): (String, _)| {
            let tensor = if self.is_reshaped { with_axes(tensor, shape) } else { tensor };
            check_floats(&name, &tensor, shape).map(|()| tensor)
        };
        self.tensors.remove(&role).map(check).transpose()
    }

    /// A module with a row for each token is told the path of the `embedding`.
    fn into_change(
        mut self,
        shape: Shape,
        embedding: Option<&str>,
        config: &Config,
    ) -> Result<Change, String> {
        let mut change =
            Change { weight: self.take(Role::Weight, &shape.of_weight())?, ..Change::default() };
        if change.weight.is_some() {
            self.tensors.remove(&Role::Shadowed);
        }
        if !matches!(shape, Shape::Embedding { .. }) {
            change.bias = self.take(Role::Bias, &[shape.outputs()])?;
        }
        if !matches!(shape, Shape::Norm { .. }) {
            change.low_rank = self.take_low_rank(shape, config)?;
        }
        if let Some(embedding) = embedding
            && self.tensors.contains_key(&Role::Rows)
        {
            let table = shape.of_weight();
            let ids = config.trainable_tokens(&self.path).or(config.trainable_tokens(embedding));
            let ids = ids.filter(|ids| ids.iter().all(|&id| (id as usize) < table[0]));
            let ids = ids.ok_or(format!(
                "trainable_token_indices must list rows of {}, which has {}",
                self.path, table[0]
            ))?;
            change.rows = self.take(Role::Rows, &[ids.len(), table[1]])?.map(|rows| (ids, rows));
        }
        match self.tensors.into_values().next() {
            Some((name, _)) => Err(format!("{name} does not go with its layer and its config")),
            None => Ok(change),
        }
    }

    fn take_low_rank(&mut self, shape: Shape, config: &Config) -> Result<Option<LowRank>, String> {
        let path = config.target(&self.path);
        let (inputs, outputs) = shape.sides();
        let rank = config.rank(&path);
        let a = self.take(Role::A, &[rank, inputs])?;
        let b = self.take(Role::B, &[outputs, rank])?;
        let (a, b) = match (a, b) {
            (Some(a), Some(b)) => (a, b),
            (None, None) => return Ok(None),
            _ => return Err(format!("{path} has only one of lora_A and lora_B")),
        };
        let mut pair = LowRank { a, b, scale: config.scale(&path), bias: None, magnitude: None };
        if config.uses_dora {
            let magnitude = self.take(Role::Magnitude, &[outputs])?;
            pair.magnitude = Some(magnitude.ok_or(format!("{path} has no lora_magnitude_vector"))?);
        } else {
            pair.bias = self.take(Role::BBias, &[outputs])?;
        }
        Ok(Some(pair))
    }
}
