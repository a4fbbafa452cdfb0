//! A graph of models as plain data. An ensemble is one whose steps all take the input.

mod bodies;
mod datum;
mod mean;
mod template;

use std::collections::HashSet;

use berth_core::{
    bail,
    error::{Result, listed},
    memory::Permit,
};
pub use datum::Datum;
pub use mean::mean;
use serde::Deserialize;
use serde_json::{Value, json};
pub use template::{INPUT, Reference, Template};

pub use crate::decoded::DatatypeOf;
use crate::json_text::as_text;

const MAX_STEPS: usize = 256;

#[derive(Clone)]
pub struct Graph {
    /// Each comes after those that it reads.
    pub steps: Vec<Step>,
    pub output: Template,
    /// The answer is the mean of the output's entries.
    pub takes_mean: bool,
    pub is_ensemble: bool,
}

#[derive(Clone)]
pub struct Step {
    pub name: String,
    pub model: String,
    pub version: Option<String>,
    pub adapter: Option<Template>,
    pub input: Template,
    /// It runs only if the value is one of these.
    pub when: Option<(Template, Vec<Template>)>,
    /// What a Python handler is told that it gets.
    pub content_type: Option<String>,
    /// Its model's tensors go by the names and shapes that v2 gives them.
    pub uses_ports: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenStep {
    name: String,
    model: Option<String>,
    version: Option<Value>,
    adapter: Option<Value>,
    input: Option<Value>,
    when: Option<Condition>,
    content_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Condition {
    value: Value,
    is: Value,
}

impl Step {
    fn read(written: Value) -> Result<Self, String> {
        let WrittenStep { name, model, version, adapter, input, when, content_type } =
            serde_json::from_value(written).map_err(|error| error.to_string())?;
        if name == INPUT || !template::is_name(&name) {
            return Err(format!(
                "{name:?} cannot be its name, which has letters, digits, - and _, and is not {INPUT}"
            ));
        }
        let condition = |Condition { value, is }| {
            let value = Template::read(value)?;
            let among = if let Value::Array(all) = is { all } else { vec![is] };
            if value.references().is_empty() || among.is_empty() {
                return Err(r#"write when as { value = "$step.key", is = … }"#.to_owned());
            }
            Ok((value, among.into_iter().map(Template::read).collect::<Result<_, _>>()?))
        };
        Ok(Self {
            model: model.unwrap_or(name.clone()),
            name,
            version: version.as_ref().map(as_text),
            adapter: adapter.map(Template::read).transpose()?,
            input: input.map_or(Ok(Template::whole(INPUT)), Template::read)?,
            when: when.map(condition).transpose()?,
            content_type,
            uses_ports: false,
        })
    }

    pub fn references(&self) -> Vec<&Reference> {
        let condition = self.when.iter().flat_map(|(value, among)| among.iter().chain([value]));
        let templates = [&self.input].into_iter().chain(&self.adapter).chain(condition);
        templates.flat_map(Template::references).collect()
    }

    /// Its input and its adapter, unless its condition is not met.
    pub fn prepare(
        &self,
        known: &[(String, Datum)],
        memory: &Permit,
    ) -> Result<Option<(Datum, Option<String>)>> {
        if let Some((value, among)) = &self.when {
            let mut value = &value.fill(known, memory)?.to_json()?;
            // One row's answer is a list on some protocols, and bare on others.
            while let Value::Array(items) = value {
                let [only] = &items[..] else {
                    bail!("when needs one value, and has {}; send one row at a time", items.len());
                };
                value = only;
            }
            let among = among.iter().map(|other| other.fill(known, memory)?.to_json());
            let is_equal = |other: &Value| {
                other == value || (other.is_number() && other.as_f64() == value.as_f64())
            };
            if !among.collect::<Result<Vec<_>>>()?.iter().any(is_equal) {
                return Ok(None);
            }
        }
        let adapter = self
            .adapter
            .as_ref()
            .map(|adapter| adapter.fill(known, memory)?.to_text(memory))
            .transpose()?;
        Ok(match self.input.fill(known, memory)? {
            Datum::Skipped => None,
            input => Some((input, adapter.filter(|name| !name.is_empty()))),
        })
    }

    /// The input and the steps that it reads, each once.
    pub fn sources(&self) -> Vec<&str> {
        sources_of(self.references())
    }
}

fn sources_of(references: Vec<&Reference>) -> Vec<&str> {
    let mut sources = Vec::new();
    for Reference { source, .. } in references {
        if !sources.contains(&source.as_str()) {
            sources.push(source);
        }
    }
    sources
}

impl Graph {
    pub fn new(steps: Vec<Step>, output: Template) -> Result<Self, String> {
        Ok(Self { steps: in_order(steps)?, output, takes_mean: false, is_ensemble: false })
    }

    /// `None` unless it has a key that makes a graph.
    pub fn read(
        [ensemble, combine, steps, output]: [Option<Value>; 4],
    ) -> Result<Option<Self>, String> {
        match (ensemble, combine, steps, output) {
            (None, None, None, None) => Ok(None),
            (Some(members), combine, None, None) => Self::of_ensemble(members, combine).map(Some),
            (None, None, Some(steps), output) => Self::of_steps(steps, output).map(Some),
            _ => Err("give either ensemble, which combine may go with, or steps, which output may go with".into()),
        }
    }

    fn of_ensemble(members: Value, combine: Option<Value>) -> Result<Self, String> {
        let members: Vec<String> =
            serde_json::from_value(members).map_err(|_| "ensemble is a list of models' names")?;
        let takes_mean = match combine.unwrap_or(json!("all")).as_str() {
            Some("all") => false,
            Some("mean") => true,
            _ => return Err("combine is all or mean".into()),
        };
        let step = |name: &String| Step {
            name: name.clone(),
            model: name.clone(),
            version: None,
            adapter: None,
            input: Template::whole(INPUT),
            when: None,
            content_type: None,
            uses_ports: false,
        };
        let steps = in_order(members.iter().map(step).collect())?;
        let entries = members.iter().map(|name| (name.clone(), Template::whole(name)));
        let output = Template::Map(entries.collect());
        Ok(Self { steps, output, takes_mean, is_ensemble: true })
    }

    /// Without an output, it answers with the steps that no other reads.
    fn of_steps(steps: Value, output: Option<Value>) -> Result<Self, String> {
        let Value::Array(steps) = steps else {
            return Err("write each step under [[steps]]".into());
        };
        let read =
            |(index, step)| Step::read(step).map_err(|why| format!("step {}: {why}", index + 1));
        let steps = in_order(steps.into_iter().enumerate().map(read).collect::<Result<_, _>>()?)?;
        let is_last =
            |step: &&Step| steps.iter().all(|other| !other.sources().contains(&&step.name[..]));
        let entry = |step: &Step| (step.name.clone(), Template::whole(&step.name));
        let mut last: Vec<_> = steps.iter().filter(is_last).map(entry).collect();
        let output = match output {
            Some(output) => Template::read(output).map_err(|why| format!("output: {why}"))?,
            None if last.len() == 1 => last.remove(0).1,
            None => Template::Map(last),
        };
        check_sources("output", &sources_of(output.references()), &steps)?;
        Ok(Self { steps, output, takes_mean: false, is_ensemble: false })
    }

    /// The field of the input that the graph reads, if it always names the same one.
    pub fn sole_field(&self) -> Option<&str> {
        let all = self.steps.iter().flat_map(Step::references).chain(self.output.references());
        let mut fields = all.filter(|each| each.source == INPUT).map(|each| each.path.first());
        let first = fields.next()??;
        let is_name = first.parse::<usize>().is_err() && first != "*";
        (is_name && fields.all(|other| other == Some(first))).then_some(first)
    }

    /// A line for each step, with an arrow from what it reads.
    pub fn drawing(&self) -> Vec<String> {
        let about = |step: &Step| {
            let notes = [
                (step.model != step.name).then(|| format!("model {}", step.model)),
                step.version.as_ref().map(|version| format!("version {version}")),
                step.adapter.as_ref().map(|adapter| format!("adapter {adapter}")),
                step.when
                    .as_ref()
                    .map(|(value, among)| format!("when {value} is {}", listed(among))),
            ];
            match listed(notes.into_iter().flatten()) {
                notes if notes.is_empty() => step.name.clone(),
                notes => format!("{} ({notes})", step.name),
            }
        };
        let output = if self.takes_mean { "output (their mean)" } else { "output" };
        let arrows = self.steps.iter().map(|step| (step.sources(), about(step)));
        let arrows = arrows.chain([(sources_of(self.output.references()), output.to_owned())]);
        let arrows: Vec<_> = arrows.map(|(sources, end)| (sources.join(" + "), end)).collect();
        let width = arrows.iter().map(|(start, _)| start.chars().count()).max().unwrap_or(0);
        arrows.into_iter().map(|(start, end)| format!("{start:>width$} --> {end}")).collect()
    }
}

fn check_sources(reader: &str, sources: &[&str], steps: &[Step]) -> Result<(), String> {
    let names = || [INPUT].into_iter().chain(steps.iter().map(|step| &step.name[..]));
    match sources.iter().find(|source| !names().any(|name| name == **source)) {
        Some(unknown) => {
            Err(format!("{reader} reads ${unknown}, and there are only {}", listed(names())))
        }
        None => Ok(()),
    }
}

/// As they were written, except that none comes before one that it reads.
fn in_order(mut left: Vec<Step>) -> Result<Vec<Step>, String> {
    if !(1..=MAX_STEPS).contains(&left.len()) {
        return Err(format!("it has {} steps or members, and needs 1 to {MAX_STEPS}", left.len()));
    }
    let mut seen = HashSet::from([INPUT]);
    for step in &left {
        if !seen.insert(&step.name) {
            return Err(format!("the name {} is used twice", step.name));
        }
        check_sources(&format!("step {}", step.name), &step.sources(), &left)?;
    }
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let waits_for =
            |step: &Step| left.iter().position(|other| step.sources().contains(&&other.name[..]));
        let Some(ready) = left.iter().position(|step| waits_for(step).is_none()) else {
            // Each waits for another, so a walk of this length ends inside a cycle.
            let mut walk =
                std::iter::successors(Some(0), |&index| waits_for(&left[index])).skip(left.len());
            let first = walk.next().unwrap_or(0);
            let cycle =
                [first].into_iter().chain(walk.take_while(|&index| index != first)).chain([first]);
            let names = Vec::from_iter(cycle.map(|index| &left[index].name[..]));
            return Err(format!("the steps form a cycle: {}", names.join(" reads ")));
        };
        ordered.push(left.remove(ready));
    }
    Ok(ordered)
}
