//! Plans, starts and warms the workers of a model that runs in Python.

use std::{path::Path, sync::Arc};

use berth_config::{ModelSettings, Settings};
use berth_core::{
    bad_input,
    device::{Device, DeviceId},
    error::{Error, Result, shortened},
    format::{Format, InvocationsFormat},
    memory::Ledger,
    raw::Message,
};
use berth_engine::DeviceSlot;
use berth_runtime::{
    Context,
    python::{Interpreter, Launch, Package, Program, PythonModel, absolute},
    service::{RawService, Services},
};
use berth_store::Store;
use serde_json::json;

use super::{
    code::{Code, Dialect, refuse_from_hub},
    found::Found,
    host,
    memory::Demand,
    placement::Placement,
    sample,
};

/// An interpreter with torch, before any weights.
const WORKER_OVERHEAD: u64 = 300 << 20;

/// How many workers a model gets, where they run, and how each is started.
pub struct WorkerPoolSpec {
    /// Its slot and its ledger are replaced for each worker.
    launch: Launch,
    pub platform: &'static str,
    /// Where each worker runs.
    workers: Vec<DeviceId>,
    bytes_each: u64,
    /// Why berth does not run the model itself, where transformers does.
    pub instead_of: Option<Error>,
}

pub fn nor_transformers(first: Error, second: &Error) -> Error {
    first.advise(format!("nor can transformers run it: {second}"))
}

fn size_of(path: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(path).follow_links(true).max_depth(3).into_iter().flatten();
    let metadata = entries.filter_map(|entry| entry.path().metadata().ok());
    metadata.filter(|about| about.is_file()).map(|about| about.len()).sum()
}

fn count_workers(
    dialect: Dialect,
    bytes_each: u64,
    placement: &Placement,
    settings: &ModelSettings,
    server: &Settings,
) -> usize {
    let fitting = host::capacity(server.memory_limit)
        .map_or(usize::MAX, |capacity| (capacity * 3 / 4 / bytes_each) as usize);
    let most = server.threads.min(fitting).max(1);
    let is_on_whole_cpu = placement.device_ids == [DeviceId::Whole(Device::Cpu)];
    match (settings.python.workers, &settings.python.usual_workers) {
        _ if dialect == Dialect::Exported => 1,
        (Some(count), _) => count,
        _ if server.multi_model => 1,
        (None, Some((count, origin))) => {
            if *count > most {
                tracing::warn!(
                    "{origin} asks for {count} workers, and the cores and memory allow {most}; --python-workers is never cut"
                );
            }
            (*count).clamp(1, most)
        }
        _ if is_on_whole_cpu
            && [Dialect::SageMaker, Dialect::TorchServe, Dialect::Tabular].contains(&dialect) =>
        {
            most
        }
        _ => 1,
    }
}

impl WorkerPoolSpec {
    /// This blocks, and may install packages, which `store` then holds in the cache.
    #[expect(clippy::too_many_arguments)]
    pub fn new(
        code: &Code,
        found: &Found,
        name: &str,
        placement: &Placement,
        settings: &ModelSettings,
        server: &Settings,
        package: Package,
        store: &mut Store,
    ) -> Result<Self> {
        let is_own = [Dialect::Pipeline, Dialect::CausalLm].contains(&code.dialect);
        if found.is_from_hub && !is_own && !server.trusts_remote_code {
            return Err(refuse_from_hub(&code.entry));
        }
        if settings.adapters.are_given() || found.default_adapter.is_some() {
            let error = bad_input!("adapters cannot be applied to a model that runs in Python");
            return Err(error.advise("merge them, or load them in its handler"));
        }
        let mut interpreter = Interpreter::find(&server.python, package, store)?;
        if let Some(file) = &code.requirements {
            interpreter.add_requirements(file, &code.folder, store)?;
        }
        let bytes_each = WORKER_OVERHEAD + size_of(&found.file);
        let count = count_workers(code.dialect, bytes_each, placement, settings, server);
        // Every device has one, and the rest go round.
        let count = count.max(placement.device_ids.len());
        let workers = placement.device_ids.iter().copied().cycle().take(count).collect();
        let (module, platform) = code.dialect.names();
        let is_hugging_face = match settings.text.format {
            Some(format) => format != InvocationsFormat::Pytorch,
            None => {
                settings.text.task.is_some() || berth_checkpoint::kind_in(&found.file).is_some()
            }
        };
        let folder = absolute(&code.folder);
        let setup = json!({
            "name": name,
            "dialect": module,
            "entry": code.entry,
            "folder": folder.to_string_lossy(),
            "weights": absolute(&found.file).to_string_lossy(),
            "has_gpu": !placement.is_on_cpu(),
            "batch_size": settings.max_batch_requests.unwrap_or(1),
            "batching": format!("{:?}", settings.batching).to_lowercase(),
            "default_accept": server.default_accept.unwrap_or(Format::Json).media_type(),
            "task": settings.text.task,
            "csv_header": settings.csv_header,
            "is_hugging_face": is_hugging_face,
            "trusts_remote_code": server.trusts_remote_code,
            "options": code.options,
        });
        let slot = DeviceSlot::whole(Device::Cpu, 1);
        let load_timeout = settings.load_timeout.clone();
        let launch = Launch {
            program: Program::Python(interpreter),
            model: name.to_owned(),
            folder,
            slot,
            load_timeout,
            setup,
            allowance: bytes_each,
            ledger: Ledger::new(0, 0),
        };
        Ok(Self { launch, platform, workers, bytes_each, instead_of: None })
    }

    pub fn demands(&self) -> Vec<Demand> {
        let demand = |device_id: &DeviceId| Demand {
            is_guess: true,
            ..Demand::of_weights(&self.launch.model, device_id.device(), self.bytes_each)
        };
        self.workers.iter().map(demand).collect()
    }

    pub fn launch_on(&self, slot: DeviceSlot, ledger: &Arc<Ledger>) -> Launch {
        let mut launch = Launch { slot, ledger: ledger.clone(), ..self.launch.clone() };
        // Joining a reply copies it.
        launch.setup["max_reply"] = (ledger.limit() / 2).into();
        launch
    }

    /// The workers that may run on the same cores divide the threads.
    pub fn launches(&self, context: &Context) -> Vec<Launch> {
        let slots = context.replicas.iter().map(|replica| &replica.lane.slot).cycle();
        let launch = |slot: &DeviceSlot| {
            let shares_cores =
                |other: &&DeviceId| slot.cores.is_empty() || **other == slot.device_id;
            let sharing = self.workers.iter().filter(shares_cores).count();
            self.launch_on(
                DeviceSlot { threads: (slot.threads / sharing).max(1), ..slot.clone() },
                &context.ledger,
            )
        };
        slots.take(self.workers.len()).map(launch).collect()
    }

    pub async fn load(self, found: &Found, is_vital: bool, context: Context) -> Result<Services> {
        let name = context.name.clone();
        let sample = context.settings.sample.clone();
        let call = context.probe_call(None);
        tracing::info!(
            model = name,
            kind = self.platform,
            handler = self.launch.setup["entry"].as_str(),
            workers = self.workers.len(),
            "it runs in Python"
        );
        let model =
            PythonModel::load(self.platform, self.launches(&context), is_vital, context).await;
        let model = model.map_err(|error| match self.instead_of {
            Some(first) => nor_transformers(first, &error),
            None => error.under(format!(
                "its handler {} cannot be loaded",
                self.launch.setup["entry"].as_str().unwrap_or_default()
            )),
        })?;
        let Some(sample) = sample else {
            tracing::info!(
                model = name,
                "loaded, but not warmed or probed: no request is known; set sample"
            );
            return Ok(model.into_services());
        };
        let (content_type, body) = sample::with_content_type(&sample, &found.sample_folders())?;
        let headers = vec![("content-type".into(), content_type)];
        let message = Message { body, headers, ..Message::default() };
        let refusal = match model.call(message, call).await {
            Ok(reply) if reply.status < 400 => return Ok(model.into_services()),
            Ok(reply) => shortened(&String::from_utf8_lossy(&reply.body), 300),
            Err(error) => error.to_string(),
        };
        Err(bad_input!("it cannot answer its sample").advise(refusal))
    }
}
