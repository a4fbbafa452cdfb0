//! Loads and probes a Hugging Face checkpoint, and the adapters that are checked at start.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_checkpoint::{Shard, Stored, decoder, encoder};
use berth_codec::tasks::options;
use berth_config::{AdapterSettings, ModelSettings};
use berth_core::{
    bad_input, bail,
    device::DeviceId,
    error::{Error, Place, Result},
    format::InvocationsFormat,
    kind::ModelKind,
    task::Task,
    tensor::Datatype,
    units::Size,
};
use berth_engine::Precision;
use berth_runtime::{
    AdapterLoader, Allowance, Context, EncoderModel, Generator, Transcriber,
    service::{Adapter, Services},
};
use berth_store::{Store, archive_stem, local_path};

use super::{
    Adapters, Registration,
    folder::{entries, is_archive, is_same_file},
    found::Found,
    hooks::Launcher,
    memory::{Demand, Share, Want},
    placement::Placement,
};

pub enum Checkpoint {
    Decoder(Box<decoder::Checkpoint>, Task),
    Encoder(Box<encoder::Checkpoint>),
}

enum Loaded {
    Decoder(Box<Generator>, AdapterLoader),
    Speech(Transcriber, AdapterLoader),
    Encoder(Box<EncoderModel>),
}

impl Checkpoint {
    pub fn open(found: &Found, settings: &ModelSettings, shards: usize) -> Result<Self> {
        let text = &settings.text;
        let quantize =
            |stored: &mut Stored| text.quantization.map_or(Ok(()), |kind| stored.quantize(kind));
        if found.kind == ModelKind::Encoder {
            let task = text.task_among(|task| !task.needs_generator())?;
            let mut checkpoint = encoder::Checkpoint::open(&found.file, task, text.pooling)?;
            quantize(&mut checkpoint.stored)?;
            return Ok(Self::Encoder(checkpoint.into()));
        }
        let mut checkpoint = decoder::Checkpoint::open(
            &found.file,
            (settings.max_images.value > 0).then_some(shards),
        )?;
        let tasks = checkpoint.tasks();
        let task = text.task_among(|task| tasks.contains(&task))?.unwrap_or(tasks[0]);
        checkpoint.text.set_template(text.chat_template.as_deref(), &text.template_variables)?;
        quantize(&mut checkpoint.stored)?;
        Ok(Self::Decoder(checkpoint.into(), task))
    }

    fn stored(&self) -> &Stored {
        match self {
            Self::Decoder(checkpoint, _) => &checkpoint.stored,
            Self::Encoder(checkpoint) => &checkpoint.stored,
        }
    }

    fn precision(&self, settings: &ModelSettings, is_on_cpu: bool) -> Result<Precision> {
        let text = &settings.text;
        let half = self.stored().half.filter(|_| !is_on_cpu);
        let datatype = text.dtype.or(half).unwrap_or(Datatype::Fp32);
        Precision::new(self.stored(), datatype, text.quantization, text.gpu_kernels, is_on_cpu)
    }

    pub fn demands(
        &self,
        name: &str,
        settings: &ModelSettings,
        placement: &Placement,
    ) -> Result<Vec<Demand>> {
        let precision = self.precision(settings, placement.is_on_cpu())?;
        let stored = self.stored();
        let degree = placement.degree;
        Shard::check_count(&stored.spec, degree)?;
        let kv_cache = match (self, settings.text.kv_cache_size) {
            (Self::Encoder(_), _) => Want::Nothing,
            (Self::Decoder(..), Some(size)) => Want::Exactly(Size(size.0 / degree as u64)),
            (Self::Decoder(..), None) => Want::Spare,
        };
        let demand = |(index, device_id): (usize, &DeviceId)| {
            let shard = Shard::new(&stored.spec, index % degree, degree);
            Demand {
                can_halve: precision.datatype == Datatype::Fp32
                    && stored.half.is_none()
                    && stored.format.is_none()
                    && settings.text.quantization.is_none(),
                kv_cache,
                adapters: settings.adapters.memory.map_or(Want::Spare, Want::Exactly),
                ..Demand::of_weights(name, device_id.device(), precision.size_of(stored, &shard))
            }
        };
        Ok(placement.device_ids.iter().enumerate().map(demand).collect())
    }

    /// `has_adapters` says whether any could bring a head that the checkpoint lacks.
    async fn load(self, shares: &[Share], context: Context, has_adapters: bool) -> Result<Loaded> {
        let settings = &context.settings.text;
        let precision = self.precision(&context.settings, context.is_on_cpu())?;
        let task = match &self {
            Self::Decoder(_, task) => *task,
            Self::Encoder(checkpoint) => checkpoint.task_config.task,
        };
        let format = settings.format_for(task);
        if format == InvocationsFormat::Pytorch {
            let message = format!("the pytorch format is for tensors, and this model does {task}");
            let advice = "set --invocations-format to lmi, huggingface or tgi";
            return Err(Error::bad_input(message).advise(advice));
        }
        tracing::info!(model = context.name, %task, "/invocations answers in the {} format", format.name());
        let in_setting = |error: Error| error.at(Place::Named("the setting parameters".to_owned()));
        Ok(match self {
            Self::Decoder(mut checkpoint, _) => {
                let speech = checkpoint.speech.take();
                let checked = match speech {
                    Some(_) => options::check_defaults(&settings.parameters, task),
                    None => berth_codec::generation::defaults::check(&settings.parameters),
                };
                checked.map_err(in_setting)?;
                // Each shard caches its own heads of every token.
                let shards = context.replicas[0].slots.len() as u64;
                let kv_cache = Size(least(shares, |share| share.kv_cache).0 * shards);
                let allowance = Allowance { precision, kv_cache };
                let (generator, loader) =
                    Generator::load(*checkpoint, task, allowance, context).await?;
                match speech {
                    Some(config) => Loaded::Speech(Transcriber::new(generator, config), loader),
                    None => Loaded::Decoder(generator.into(), loader),
                }
            }
            Self::Encoder(checkpoint) => {
                if let Some(part) = checkpoint.task_config.lacks.as_ref().filter(|_| !has_adapters)
                {
                    return Err(bad_input!("{task} needs {part}, which this checkpoint lacks")
                        .advise("serve a checkpoint that was fine-tuned for it, add adapters that bring a head, or set another --task"));
                }
                options::check_defaults(&settings.parameters, task).map_err(in_setting)?;
                if task == Task::ZeroShot && checkpoint.task_config.labels.entailment().is_none() {
                    tracing::warn!(
                        model = context.name,
                        "no label is named entailment, so the last one is taken for it"
                    );
                }
                Loaded::Encoder(EncoderModel::load(*checkpoint, precision, context).await?.into())
            }
        })
    }
}

/// What the device with the least room allows.
fn least(shares: &[Share], part: fn(&Share) -> Size) -> Size {
    shares.iter().map(part).min().unwrap_or(Size(0))
}

impl Loaded {
    async fn probe(&self, adapter: Option<Arc<Adapter>>) -> Result<()> {
        match self {
            Self::Decoder(model, _) => model.probe(adapter).await,
            Self::Speech(model, _) => model.probe(adapter).await,
            Self::Encoder(model) => model.probe(adapter).await,
        }
    }
}

/// `model_names` are those that no adapter may take.
pub async fn load(
    found: &Found,
    checkpoint: Checkpoint,
    shares: &[Share],
    context: Context,
    store: &Store,
    launcher: Launcher,
    model_names: &[String],
) -> Result<(Services, Option<Arc<Adapters>>)> {
    let settings = context.settings.adapters.clone();
    let mut start_up = start_up_adapters(found, &settings)?;
    if let Some(taken) = model_names.iter().find(|name| start_up.contains_key(*name)) {
        bail!("an adapter and a model are both named {taken:?}");
    }
    let mut default = None;
    if let Some(folder) = &found.default_adapter {
        start_up.insert(context.name.clone(), folder.display().to_string());
        default = Some(context.name.clone());
    }

    let metrics = context.metrics.with_adapters();
    let has_adapters = !start_up.is_empty() || settings.source.is_some() || settings.may_be_added;
    let model = checkpoint.load(shares, context, has_adapters).await?;
    model.probe(None).await?;

    let loader = match &model {
        Loaded::Decoder(_, loader) | Loaded::Speech(_, loader) => loader.clone(),
        Loaded::Encoder(model) => model.adapter_loader.clone(),
    };
    let pinned: Vec<_> = settings.pinned.iter().chain(&default).cloned().collect();
    let memory = least(shares, |share| share.adapters);
    let own = start_up.clone();
    let adapters =
        Adapters::open((loader, launcher), store.fork(), settings, memory, default, own, metrics)
            .await?;
    for name in &pinned {
        let unknown = || bad_input!("--pin-adapters names {name:?}, and there is no such adapter");
        if !start_up.contains_key(name) {
            start_up.insert(name.clone(), adapters.source_of(name).ok_or_else(unknown)?);
        }
    }
    // Pinned ones last, so that they cannot keep the others from being checked.
    let mut start_up = Vec::from_iter(start_up);
    start_up.sort_by_key(|(name, _)| pinned.contains(name));
    for (name, source) in start_up {
        let registration = Registration { source, preload: true, pin: pinned.contains(&name) };
        adapters.register(&name, registration).await?;
        let probe = model.probe(Some(adapters.get(&name).await?)).await;
        probe.map_err(|error| error.under(format!("adapter {name:?} cannot answer")))?;
    }
    let services = match model {
        Loaded::Decoder(model, _) => model.into_services(),
        Loaded::Speech(model, _) => model.into_services(),
        Loaded::Encoder(model) => model.into_services(),
    };
    Ok((services, Some(adapters)))
}

/// Sources by name. `--adapter` beats the `adapters/` folders.
fn start_up_adapters(
    found: &Found,
    settings: &AdapterSettings,
) -> Result<BTreeMap<String, String>> {
    let mut sources = BTreeMap::new();
    for (name, source) in &settings.named {
        if sources.insert(name.clone(), source.clone()).is_some_and(|earlier| earlier != *source) {
            bail!("--adapter gives two sources for {name:?}");
        }
    }
    let on_demand = settings.source.as_deref().and_then(local_path);
    let folders = found.folders.iter().map(|folder| folder.join("adapters"));
    let is_eager = |folder: &PathBuf| {
        folder.is_dir() && !on_demand.is_some_and(|source| is_same_file(source, folder))
    };
    for folder in folders.filter(is_eager) {
        for entry in entries(&folder)? {
            let path = folder.join(&entry);
            if entry.starts_with("adapter_") && path.is_file() {
                let problem = "each adapter needs its own folder: adapters/NAME/";
                return Err(Error::bad_file(&path, problem));
            }
            if path.is_dir() || is_archive(&path) {
                let name = archive_stem(&entry).filter(|_| !path.is_dir()).unwrap_or(&entry);
                let source = sources.entry(name.to_owned()).or_insert(path.display().to_string());
                if Path::new(source) != path {
                    let path = path.display();
                    tracing::warn!("adapter {name:?} comes from {source}, and not from {path}");
                }
            }
        }
    }
    Ok(sources)
}
