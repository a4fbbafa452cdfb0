//! `berth check`: load and probe as `serve` does, then say what was found.

use std::{io::Write, sync::Arc};

use super::curl;
use crate::{
    config::{Batching, Settings, Size},
    error::Failure,
    metrics::Metrics,
    registry::{self, Model},
};

pub async fn run(settings: Arc<Settings>) -> Result<(), Failure> {
    let registry = registry::load_all(&settings, &Metrics::new(), &Arc::default()).await?;
    let mut lines = Vec::new();
    for model in registry.all() {
        lines.extend(report(model, &settings));
    }
    lines.extend(
        resident_memory()
            .map(|memory| format!("memory: {memory} resident with every model loaded")),
    );
    // A closed pipe is the reader's choice.
    _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
    Ok(())
}

fn report(model: &Model, settings: &Settings) -> Vec<String> {
    let description = model.servable.describe();
    let version =
        model.version.as_ref().map(|version| format!(", version {version}")).unwrap_or_default();
    let mut lines = vec![format!("model {}{version}", model.name)];
    let mut fact =
        |name: &str, value: &dyn std::fmt::Display| lines.push(format!("  {name:<10}{value}"));
    let size = model.file.metadata().map_or(0, |about| about.len());
    fact("kind", &description.platform);
    fact("file", &format_args!("{} ({})", model.file.display(), Size(size)));
    fact("device", &description.device);
    for input in &description.inputs {
        match description.inputs_known {
            true => fact("input", input),
            false => {
                fact("input", &format_args!("{} (shape unknown: set inputs or sample)", input.name))
            }
        }
    }
    description.outputs.iter().for_each(|output| fact("output", output));
    if description.outputs.is_empty() {
        fact("output", &"unknown until the model has answered");
    }
    fact("adapters", &"none");
    match &description.unbatched_because {
        Some(reason) => fact("batching", &format_args!("off, because {reason}")),
        None if model.settings.batching == Batching::On => fact("batching", &"on"),
        None => fact("batching", &"on, unless callers' rows turn out to depend on one another"),
    }
    lines.push("  settings".into());
    lines.extend(
        model
            .settings
            .layers
            .effective()
            .map(|(name, value, origin)| format!("    {name:<20} {value:<12} ({origin})")),
    );
    match &description.warmed_with {
        Some(request) => lines.extend([
            "  try it".into(),
            format!("    {}", curl::command(model, request, settings)),
        ]),
        None => {
            lines.push("  there is no curl line, because no input that it answers is known".into())
        }
    }
    lines.push(String::new());
    lines
}

fn resident_memory() -> Option<Size> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(Size(kilobytes.parse::<u64>().ok()? << 10))
}
