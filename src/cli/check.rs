//! `berth check`: load and probe as `serve` does, then say what was found.

use std::sync::Arc;

use berth_config::{Batching, Origin, Settings};
use berth_core::{
    error::{Result, listed},
    units::Size,
};
use berth_runtime::service::TensorInfo;
use berth_serve::registry::{self, Model};

use super::{curl, handlers::FILES, replay::known_answers::examine, terminal::print};

pub async fn run(settings: Arc<Settings>) -> Result<()> {
    let app = berth_serve::start(settings.clone(), FILES, Some(examine)).await?;
    let mut lines = Vec::new();
    if settings.multi_model {
        lines.push("a multi-model server starts with no model".to_owned());
    }
    for model in app.registry.all() {
        lines.extend(report(&model, app.registry.is_default(&model), &settings).await?);
    }
    if let Some(memory) = registry::resident_memory() {
        lines.push(format!("memory: {memory} resident with every model loaded"));
    }
    print(&lines.join("\n"));
    Ok(())
}

async fn report(model: &Model, is_default: bool, settings: &Settings) -> Result<Vec<String>> {
    let info = &model.services.info;
    let tensors = model.tensor_info();
    let version =
        model.version.as_ref().map(|version| format!(", version {version}")).unwrap_or_default();
    let mut lines = vec![format!("model {}{version}", model.name)];
    let mut fact =
        |name: &str, value: &dyn std::fmt::Display| lines.push(format!("  {name:<10}{value}"));
    fact("kind", &info.platform);
    if model.services.infer.is_some() {
        let size = Size(model.file.metadata().map_or(0, |about| about.len()));
        fact("file", &format_args!("{} ({size})", model.file.display()));
    } else {
        fact("folder", &model.file.display());
    }
    for (name, value) in tensors.iter().flat_map(tensor_facts).chain(info.facts.clone()) {
        fact(name, &value);
    }
    fact("adapters", &adapter_names(model));
    let graph = model.graph();
    match graph {
        Some(graph) => {
            for (index, line) in graph.drawing().iter().enumerate() {
                fact(if index == 0 { "graph" } else { "" }, line);
            }
        }
        None => fact("device", &model.placement),
    }
    for (device_id, share) in model.placement.device_ids.iter().cycle().zip(&model.shares) {
        let parts = [
            (share.weights, "weights"),
            (share.kv_cache, "KV cache"),
            (share.adapters, "adapters"),
        ];
        let parts = parts.iter().filter(|(size, _)| size.0 > 0);
        let parts = parts.map(|(size, what)| format!("{size} for {what}"));
        fact("memory", &format_args!("on {device_id}, {}", listed(parts)));
    }
    match &info.unbatched_because {
        _ if graph.is_some() => fact("batching", &"as each of its models has it"),
        Some(reason) => fact("batching", &format_args!("off, because {reason}")),
        None if model.settings.batching == Batching::On || tensors.is_none() => {
            fact("batching", &"on")
        }
        None => fact("batching", &"on, unless callers' rows turn out to depend on one another"),
    }
    let shows_all = settings.layers.is_on("all-settings")?;
    lines.push(
        if shows_all {
            "  settings"
        } else {
            "  settings that were set (--all-settings shows the rest)"
        }
        .into(),
    );
    for (name, value, origin) in model.settings.layers.effective(model.settings.kind) {
        if shows_all || *origin != Origin::Default {
            lines.push(format!("    {name:<20} {value:<12} ({origin})"));
        }
    }
    let command =
        model.example(is_default).await.and_then(|example| curl::command(&example, settings));
    match command {
        Some(command) => lines.extend(["  try it".into(), format!("    {command}")]),
        None => {
            lines.push("  there is no curl line, because no input that it answers is known".into())
        }
    }
    lines.push(String::new());
    Ok(lines)
}

fn tensor_facts(known: &TensorInfo) -> Vec<(&'static str, String)> {
    let mut facts = Vec::new();
    for input in &known.inputs {
        let unknown = format!("{} (shape unknown: set inputs or sample)", input.name);
        facts.push(("input", if known.inputs_known { input.to_string() } else { unknown }));
    }
    facts.extend(known.outputs.iter().map(|output| ("output", output.to_string())));
    if known.outputs.is_empty() {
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
    if model.adapters.as_ref().is_some_and(|adapters| adapters.default_name.is_some()) {
        names.insert(0, "its own, which answers by default".into());
    }
    if names.is_empty() { "none".into() } else { listed(names) }
}
