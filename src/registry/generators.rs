//! Loads and probes a decoder, and the adapters that are checked at start.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use super::{
    Adapters, Registration,
    discover::{Found, entries, is_archive},
    memory::{Demand, Share, Want},
};
use crate::{
    checkpoint::Checkpoint,
    config::{AdapterSettings, Device, InvocationsFormat, ModelSettings},
    error::Failure,
    handler::{Allowance, Context, Generator},
    servable::Servable,
    store::{Store, archive_stem},
    tensor::Datatype,
};

pub fn demand(
    name: &str,
    checkpoint: &Checkpoint,
    settings: &ModelSettings,
    device: Device,
) -> Demand {
    let datatype = datatype(checkpoint, settings, device);
    Demand {
        name: name.to_owned(),
        device,
        weights: (checkpoint.weight_count() * datatype.size()) as u64,
        can_halve: datatype == Datatype::Fp32,
        kv_cache: settings.text.kv_cache_size.map_or(Want::Spare, Want::Exactly),
        adapters: settings.adapters.memory.map_or(Want::Spare, Want::Exactly),
    }
}

fn datatype(checkpoint: &Checkpoint, settings: &ModelSettings, device: Device) -> Datatype {
    let saved = checkpoint.architecture.half.filter(|_| device != Device::Cpu);
    settings.text.dtype.or(saved).unwrap_or(Datatype::Fp32)
}

/// `model_names` are those that no adapter may take.
pub async fn load(
    found: &Found,
    checkpoint: Checkpoint,
    share: &Share,
    context: Context,
    store: &Store,
    model_names: &[String],
) -> Result<(Box<dyn Servable>, Option<Arc<Adapters>>), Failure> {
    let (name, settings) = (context.name.clone(), context.settings.clone());
    if let Some(task) =
        settings.text.task.as_ref().filter(|task| !task.starts_with("text-generation"))
    {
        return Err(Failure::new(format!(
            "the task is set to {task}, but this model does text-generation"
        )));
    }
    let format = settings.text.generation_format();
    if format == InvocationsFormat::Pytorch {
        return Err(Failure::new(
            "the pytorch format is for tensors, and this model generates text",
        )
        .line("set --invocations-format to lmi, huggingface or tgi"));
    }
    tracing::info!(model = name, "/invocations answers in the {} format", format.name());
    let mut start_up = start_up_adapters(found, &settings.adapters)?;
    if let Some(taken) = model_names.iter().find(|name| start_up.contains_key(*name)) {
        return Err(Failure::new(format!("an adapter and a model are both named {taken:?}")));
    }
    let own = found.own_adapter.as_ref().map(|folder| (name.clone(), folder.display().to_string()));
    start_up.extend(own.clone());

    let metrics = context.metrics.with_adapters();
    let allowance = Allowance {
        datatype: datatype(&checkpoint, &settings, context.device),
        kv_cache: share.kv_cache,
    };
    let generator = Generator::load(checkpoint, allowance, context).await?;
    generator.probe(None).await?;

    let loader = generator.adapter_loader.clone();
    let own_name = own.map(|(name, _)| name);
    let pinned: Vec<_> = settings.adapters.pinned.iter().chain(&own_name).cloned().collect();
    let adapters =
        Adapters::open(loader, store.fork(), settings.adapters, share.adapters, own_name, metrics)
            .await?;
    for name in &pinned {
        let unknown =
            || Failure::new(format!("--pin-adapters names {name:?}, and there is no such adapter"));
        if !start_up.contains_key(name) {
            start_up.insert(name.clone(), adapters.source_of(name).ok_or_else(unknown)?);
        }
    }
    // Pinned ones last, so that they cannot keep the others from being checked.
    let mut start_up = Vec::from_iter(start_up);
    start_up.sort_by_key(|(name, _)| pinned.contains(name));
    for (name, source) in start_up {
        let registration =
            Registration { source, preload: true, pin: pinned.contains(&name), is_late: false };
        adapters.register(&name, registration, true).await?;
        let probe = generator.probe(Some(adapters.get(&name).await?)).await;
        probe.map_err(|error| {
            Failure::from(error).under(format!("adapter {name:?} cannot answer"))
        })?;
    }
    Ok((Box::new(generator), Some(adapters)))
}

/// Sources by name. `--adapter` beats the `adapters/` folders.
fn start_up_adapters(
    found: &Found,
    settings: &AdapterSettings,
) -> Result<BTreeMap<String, String>, Failure> {
    let mut sources = BTreeMap::new();
    for (name, source) in &settings.named {
        if sources.insert(name.clone(), source.clone()).is_some_and(|earlier| earlier != *source) {
            return Err(Failure::new(format!("--adapter gives two sources for {name:?}")));
        }
    }
    let on_demand = settings.source.as_ref().and_then(|source| std::fs::canonicalize(source).ok());
    let folders = found.folders.iter().map(|folder| folder.join("adapters"));
    for folder in
        folders.filter(|folder| folder.is_dir() && folder.canonicalize().ok() != on_demand)
    {
        for entry in entries(&folder)? {
            let path = folder.join(&entry);
            if entry.starts_with("adapter_") && path.is_file() {
                return Err(Failure::io(
                    &path,
                    "each adapter needs its own folder: adapters/NAME/",
                ));
            }
            if path.is_dir() || is_archive(&path) {
                let name = archive_stem(&entry).filter(|_| !path.is_dir()).unwrap_or(&entry);
                let source = sources.entry(name.to_owned()).or_insert(path.display().to_string());
                if Path::new(source) != path {
                    tracing::warn!(
                        "adapter {name:?} comes from {source}, and not from {}",
                        path.display()
                    );
                }
            }
        }
    }
    Ok(sources)
}
