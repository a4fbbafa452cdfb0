//! Checks an ensemble or a workflow against its models, and works out what it takes and gives.

use std::{collections::BTreeSet, sync::Arc};

use berth_codec::workflow::{Graph, INPUT, Reference, Step, Template};
use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed},
    tensor::{Datatype, TensorSpec},
};
use berth_runtime::service::TensorInfo;
use serde_json::Value;

use super::{Model, Service, model::Workflow};

/// `names` are those of every model, and `graph_of` gives the graph of one that has any.
pub fn check_names<'a>(
    name: &str,
    graph: &'a Graph,
    names: &[String],
    graph_of: &dyn Fn(&str) -> Option<&'a Graph>,
) -> Result<()> {
    if let Some(step) = graph.steps.iter().find(|step| !names.contains(&step.model)) {
        let others = BTreeSet::from_iter(names.iter().filter(|other| *other != name));
        let known = if others.is_empty() {
            "serve the folder that holds both".to_owned()
        } else {
            format!("the server has {}", listed(others))
        };
        return Err(bad_input!("there is no model {}", step.model).advise(known));
    }
    let mut seen = Vec::new();
    let mut left = vec![graph];
    while let Some(next) = left.pop() {
        for Step { model, .. } in &next.steps {
            if model == name {
                bail!("its steps lead back to itself, which is a cycle");
            }
            if !seen.contains(&model) {
                seen.push(model);
                left.extend(graph_of(model));
            }
        }
    }
    Ok(())
}

/// One input of a step that takes tensors, and where it comes from.
struct Edge<'a> {
    name: String,
    position: usize,
    from: &'a Reference,
}

fn edges<'a>(template: &'a Template, name: &str, found: &mut Vec<Edge<'a>>) {
    match template {
        Template::Reference(from) => {
            found.push(Edge { name: name.to_owned(), position: found.len(), from })
        }
        Template::Map(entries) => {
            entries.iter().for_each(|(key, item)| edges(item, &joined(name, key), found))
        }
        Template::List(items) => {
            for (index, item) in items.iter().enumerate() {
                edges(item, &joined(name, &index.to_string()), found);
            }
        }
        Template::Fixed(_) | Template::Text(_) => {}
    }
}

fn joined(outer: &str, inner: &str) -> String {
    [outer, inner].join(if outer.is_empty() || inner.is_empty() { "" } else { "." })
}

/// Names have dots between their parts.
fn is_part_of(part: &str, name: &str) -> bool {
    format!(".{name}.").contains(&format!(".{part}."))
}

fn takes_only_tensors(model: &Model) -> bool {
    model.service() == Service::Infer
}

/// One input of a step that comes from the request.
struct Reader {
    step: String,
    spec: TensorSpec,
    datatype: Option<Datatype>,
}

/// `members` has the model of each step.
struct Wiring<'a> {
    graph: &'a Graph,
    members: Vec<(Arc<Model>, TensorInfo)>,
}

impl Wiring<'_> {
    /// The tensors that a reference to a step stands for, named from there. Empty if not known.
    fn outputs_at(&self, reference: &Reference) -> Result<Vec<TensorSpec>> {
        let step = self.graph.steps.iter().position(|step| step.name == reference.source);
        let member =
            step.map(|step| &self.members[step]).filter(|(model, _)| takes_only_tensors(model));
        let outputs = member.map_or(&[][..], |(_, about)| &about.outputs);
        let path = reference.path.join(".");
        let within = |spec: &TensorSpec| {
            let rest = match spec.name.strip_prefix(&path)? {
                "output_0" if outputs.len() == 1 => "",
                rest if path.is_empty() || rest.is_empty() => rest,
                rest => rest.strip_prefix('.')?,
            };
            Some(TensorSpec { name: rest.to_owned(), ..spec.clone() })
        };
        let found: Vec<_> = outputs.iter().filter_map(within).collect();
        let is_by_place =
            reference.path.iter().any(|key| key == "*" || key.parse::<usize>().is_ok());
        if found.is_empty() && !outputs.is_empty() && !is_by_place {
            let names = listed(outputs.iter().map(|spec| &spec.name));
            bail!("there is no {reference}; {} gives {names}", reference.source);
        }
        Ok(found)
    }

    /// Holds a step's inputs to its model. Returns what it reads of the request.
    fn check_step(
        &self,
        step: &Step,
        (model, about): &(Arc<Model>, TensorInfo),
    ) -> Result<Vec<Reader>> {
        for reference in step.references() {
            self.outputs_at(reference)?;
        }
        let mut all = Vec::new();
        let mut readers = Vec::new();
        edges(&step.input, "", &mut all);
        let has_several = takes_only_tensors(model) && about.inputs.len() > 1;
        match &step.input {
            Template::Map(entries) if has_several && about.inputs_known => {
                let is_given =
                    |spec: &&TensorSpec| entries.iter().any(|(key, _)| is_part_of(key, &spec.name));
                if let Some(missing) = about.inputs.iter().find(|spec| !is_given(spec)) {
                    bail!("it gives {} no input {}", model.name, missing.name);
                }
            }
            Template::List(items) if has_several && items.len() == about.inputs.len() => {
                all.clear();
                for (item, spec) in items.iter().zip(&about.inputs) {
                    edges(item, &spec.name, &mut all);
                }
            }
            _ => {}
        }
        for Edge { name, position, from } in all.into_iter().filter(|_| takes_only_tensors(model)) {
            let is_named = |spec: &&TensorSpec| {
                name.is_empty() || about.inputs.len() == 1 || is_part_of(&name, &spec.name)
            };
            let fed: Vec<_> = about.inputs.iter().filter(is_named).collect();
            if fed.is_empty() && about.inputs_known {
                let names = listed(about.inputs.iter().map(|spec| &spec.name));
                bail!("{} has no input {name}; it takes {names}", model.name);
            }
            for given in self.outputs_at(from)? {
                let wanted = model.datatype_of(&joined(&name, &given.name), position);
                if let Some(wanted) = wanted.filter(|&wanted| wanted != given.datatype) {
                    bail!("{from} is {}, and {} takes {wanted} there", given.datatype, model.name);
                }
            }
            for (position, spec) in fed.into_iter().enumerate().filter(|_| from.source == INPUT) {
                let name =
                    if from.path.is_empty() { spec.name.clone() } else { from.path.join(".") };
                let datatype = model.datatype_of(&spec.name, position);
                let spec = TensorSpec { name, ..spec.clone() };
                readers.push(Reader { step: step.name.clone(), spec, datatype });
            }
        }
        Ok(readers)
    }

    fn outputs(&self) -> Result<Vec<TensorSpec>> {
        let mut all = Vec::new();
        let mut outputs = Vec::new();
        edges(&self.graph.output, "", &mut all);
        let each =
            all.iter().map(|edge| self.outputs_at(edge.from)).collect::<Result<Vec<_>, _>>()?;
        if self.graph.takes_mean {
            let fits = |a: &TensorSpec, b: &TensorSpec| {
                a.name == b.name
                    && a.shape.len() == b.shape.len()
                    && a.shape.iter().zip(&b.shape).all(|(a, b)| a == b || a.min(b) < &0)
            };
            let mut known = all.iter().zip(&each).filter(|(_, specs)| !specs.is_empty());
            let Some((first, usual)) = known.next() else { return Ok(outputs) };
            if let Some((odd, specs)) = known.find(|(_, specs)| {
                specs.len() != usual.len() || !specs.iter().zip(usual).all(|(a, b)| fits(a, b))
            }) {
                bail!(
                    "there is no mean of {}, which gives {}, and {}, which gives {}",
                    first.name,
                    listed(usual),
                    odd.name,
                    listed(specs)
                );
            }
            for spec in usual {
                outputs.push(TensorSpec { datatype: spec.datatype.of_mean(), ..spec.clone() });
            }
        } else if each.iter().all(|specs| !specs.is_empty()) {
            for (edge, specs) in all.iter().zip(each) {
                let below = |spec: TensorSpec| {
                    let inner = spec.name.strip_prefix("output_").filter(|_| !edge.name.is_empty());
                    let inner = inner.filter(|index| index.parse::<usize>().is_ok());
                    TensorSpec { name: joined(&edge.name, inner.unwrap_or(&spec.name)), ..spec }
                };
                outputs.extend(specs.into_iter().map(below));
            }
        }
        for spec in outputs.iter_mut().filter(|spec| spec.name.is_empty()) {
            spec.name = "output_0".into();
        }
        Ok(outputs)
    }
}

async fn member_of(
    step: &Step,
    graph: &Graph,
    models: &[Arc<Model>],
) -> Result<(Arc<Model>, TensorInfo)> {
    let name = &step.model;
    let is_meant = |model: &&Arc<Model>| {
        model.name == *name && (step.version.is_none() || model.version == step.version)
    };
    let version = step.version.as_deref().unwrap_or("that is loaded");
    let missing = || bad_input!("model {name} has no version {version}");
    let model = models.iter().rfind(is_meant).ok_or_else(missing)?;
    let has_adapter = match (&step.adapter, &model.adapters) {
        (Some(Template::Fixed(Value::String(name))), Some(adapters)) => {
            adapters.exists(name).await?
        }
        (adapter, adapters) => adapter.is_none() || adapters.is_some(),
    };
    if let Some(adapter) = step.adapter.as_ref().filter(|_| !has_adapter) {
        bail!("model {name} has no adapter {adapter}");
    }
    if step.content_type.is_some() && model.services.raw.is_none() {
        bail!("content_type is for a model that runs in Python, and {name} does not");
    }
    if graph.takes_mean && !model.takes_tensors() && !model.service().reads_bodies() {
        return Err(bad_input!("there is no mean of the answers of {name}, a model of text")
            .advise("set combine to all"));
    }
    let info = if step.uses_ports { model.port_info() } else { model.tensor_info() };
    Ok((model.clone(), info.unwrap_or_default()))
}

impl Workflow {
    /// A model's versions are lowest first in `models`.
    pub async fn new(graph: Arc<Graph>, models: &[Arc<Model>]) -> Result<Self> {
        let in_step = |step: &Step, error: Error| error.under(format!("in step {}", step.name));
        let mut wiring = Wiring { graph: &graph, members: Vec::new() };
        for step in &graph.steps {
            let member = member_of(step, &graph, models).await;
            wiring.members.push(member.map_err(|error| in_step(step, error))?);
        }
        let mut readers = Vec::new();
        // Models with one input each take it under any name.
        let mut takes_one = true;
        for (step, member) in graph.steps.iter().zip(&wiring.members) {
            let of_step = wiring.check_step(step, member).map_err(|error| in_step(step, error))?;
            let reads_whole =
                step.references().iter().all(|each| each.source != INPUT || each.path.is_empty());
            takes_one &= of_step.is_empty() || (of_step.len() == 1 && reads_whole);
            readers.extend(of_step);
        }
        takes_one |= graph.sole_field().is_some();
        let mut inputs = Vec::<TensorSpec>::new();
        let mut datatypes = Vec::new();
        for Reader { spec, .. } in &readers {
            let is_same = |other: &TensorSpec| takes_one || other.name == spec.name;
            if inputs.iter().any(is_same) {
                continue;
            }
            let group = Vec::from_iter(readers.iter().filter(|reader| is_same(&reader.spec)));
            let known = group.iter().filter_map(|reader| Some((&reader.step, reader.datatype?)));
            let known = Vec::from_iter(known);
            let Some(&(first, datatype)) = known.first() else {
                inputs.push(spec.clone());
                continue;
            };
            if let Some((second, other)) = known.iter().find(|(_, other)| *other != datatype) {
                bail!(
                    "step {first} takes the input {} as {datatype}, and step {second} as {other}",
                    spec.name
                );
            }
            if known.len() == group.len() {
                let name = if takes_one { String::new() } else { spec.name.clone() };
                datatypes.push((name, datatype));
            }
            inputs.push(TensorSpec { datatype, ..spec.clone() });
        }

        let are_tensors = wiring.members.iter().all(|(model, _)| takes_only_tensors(model))
            && graph.steps.iter().all(|step| step.when.is_none())
            && !graph.output.has_text();
        let first = wiring.members.first().map(|(_, about)| about);
        let mut warmed_with =
            first.filter(|_| takes_one).and_then(|about| about.warmed_with.clone());
        if let Some(request) = &mut warmed_with {
            request.inputs.truncate(inputs.len());
            for (input, spec) in request.inputs.iter_mut().zip(&inputs) {
                input.name = spec.name.clone();
            }
        }
        let outputs = wiring.outputs().map_err(|error| error.under("in its output"))?;
        let inputs_known = first.is_some_and(|about| about.inputs_known);
        let tensors =
            are_tensors.then_some(TensorInfo { inputs, inputs_known, outputs, warmed_with });
        Ok(Self { graph: graph.clone(), tensors, datatypes })
    }
}
