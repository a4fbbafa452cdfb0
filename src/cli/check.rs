//! `berth check`: load and probe as `serve` does, then say what was found.

use std::{io::Write, sync::Arc};

use super::curl;
use crate::{
    config::{Batching, Models, Settings, Size},
    error::{Failure, listed},
    generation::Facts,
    metrics::Metrics,
    registry::{self, Model},
    servable::Description,
    task::Performer,
};

pub async fn run(settings: Arc<Settings>) -> Result<(), Failure> {
    let registry = super::load_models(&settings, &Metrics::new(), &Arc::default()).await?;
    let mut lines = Vec::new();
    lines.extend(
        settings.multi_model.then(|| "a multi-model server starts with no model".to_owned()),
    );
    for model in registry.all() {
        lines.extend(report(&model, &settings).await);
    }
    lines.extend(
        registry::resident_memory()
            .map(|memory| format!("memory: {memory} resident with every model loaded")),
    );
    // A closed pipe is the reader's choice.
    _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
    Ok(())
}

async fn report(model: &Model, settings: &Settings) -> Vec<String> {
    let description = model.servable.describe();
    let version =
        model.version.as_ref().map(|version| format!(", version {version}")).unwrap_or_default();
    let mut lines = vec![format!("model {}{version}", model.name)];
    let mut fact =
        |name: &str, value: &dyn std::fmt::Display| lines.push(format!("  {name:<10}{value}"));
    fact("kind", &description.platform);
    match model.servable.generation() {
        Some(facts) => generation_facts(model, facts),
        None if model.kind != Models::Tensors => vec![("folder", model.file.display().to_string())],
        None => tensor_facts(model, &description),
    }
    .into_iter()
    .chain(model.servable.performer().into_iter().flat_map(Performer::facts))
    .chain(description.notes.clone())
    .chain([("adapters", adapter_names(model))])
    .for_each(|(name, value)| fact(name, &value));
    let graph = model.servable.graph();
    match graph {
        Some(graph) => graph
            .drawing()
            .iter()
            .zip(["graph"].into_iter().chain(std::iter::repeat("")))
            .for_each(|(line, name)| fact(name, line)),
        None => fact("device", &model.placement),
    }
    for (site, share) in model.placement.sites.iter().cycle().zip(&model.shares) {
        let parts = [
            (share.weights, "weights"),
            (share.kv_cache, "KV cache"),
            (share.adapters, "adapters"),
        ];
        let parts = parts
            .iter()
            .filter(|(size, _)| size.0 > 0)
            .map(|(size, what)| format!("{size} for {what}"));
        fact("memory", &format_args!("on {site}, {}", listed(parts)));
    }
    match &description.unbatched_because {
        _ if graph.is_some() => fact("batching", &"as each of its models has it"),
        Some(reason) => fact("batching", &format_args!("off, because {reason}")),
        None if model.settings.batching == Batching::On || model.kind != Models::Tensors => {
            fact("batching", &"on")
        }
        None => fact("batching", &"on, unless callers' rows turn out to depend on one another"),
    }
    lines.push("  settings".into());
    lines.extend(
        model
            .settings
            .layers
            .effective(if graph.is_some() { Models::Workflow } else { model.kind })
            .map(|(name, value, origin)| format!("    {name:<20} {value:<12} ({origin})")),
    );
    let command = match model.kind {
        Models::Decoder => Some(curl::text_command(model, settings)),
        Models::Python | Models::Workflow => curl::sample_command(model, settings),
        Models::Encoder => curl::task_command(model, settings).await,
        Models::Tensors => description
            .warmed_with
            .map(|request| curl::tensor_command(model, &request, settings))
            .or_else(|| curl::sample_command(model, settings)),
    };
    match command {
        Some(command) => lines.extend(["  try it".into(), format!("    {command}")]),
        None => {
            lines.push("  there is no curl line, because no input that it answers is known".into())
        }
    }
    lines.push(String::new());
    lines
}

fn tensor_facts(model: &Model, description: &Description) -> Vec<(&'static str, String)> {
    let size = Size(model.file.metadata().map_or(0, |about| about.len()));
    let mut facts = match model.servable.graph() {
        Some(_) => vec![("folder", model.file.display().to_string())],
        None => vec![("file", format!("{} ({size})", model.file.display()))],
    };
    facts.extend(description.inputs.iter().map(|input| match description.inputs_known {
        true => ("input", input.to_string()),
        false => ("input", format!("{} (shape unknown: set inputs or sample)", input.name)),
    }));
    facts.extend(description.outputs.iter().map(|output| ("output", output.to_string())));
    if description.outputs.is_empty() {
        facts.push(("output", "unknown until the model has answered".into()));
    }
    facts
}

fn adapter_names(model: &Model) -> String {
    const MAX_PRINTED: usize = 20;
    let known = model.adapters.iter().flat_map(|adapters| adapters.list("", usize::MAX));
    let mut names: Vec<String> = known.map(|(name, _)| name).collect();
    if names.len() > MAX_PRINTED {
        names[MAX_PRINTED] = format!("and {} more", names.len() - MAX_PRINTED);
        names.truncate(MAX_PRINTED + 1);
    }
    if model.adapters.as_ref().is_some_and(|adapters| adapters.own.is_some()) {
        names.insert(0, "its own, which answers by default".into());
    }
    if names.is_empty() { "none".into() } else { listed(names) }
}

fn generation_facts(model: &Model, facts: &Facts) -> Vec<(&'static str, String)> {
    let Facts { architecture, precision, max_length, weights, kv_cache } = facts;
    vec![
        ("folder", model.file.display().to_string()),
        ("weights", format!("{architecture}, {weights} {precision}")),
        ("input", format!("text, up to {max_length} tokens with its answer")),
        (
            "output",
            format!(
                "text, in the {} format on /invocations",
                model.settings.text.generation_format().name()
            ),
        ),
        ("KV cache", format!("grows up to {kv_cache}")),
    ]
}
