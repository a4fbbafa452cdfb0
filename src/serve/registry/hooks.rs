//! Finds and starts the hooks of a model or an adapter: DJL's formatters, and the overrides of AWS's
//! hosting standards.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_checkpoint::adapter::SCRIPT;
use berth_config::{ModelSettings, Platform, Settings};
use berth_core::{
    bad_input, bail,
    device::Device,
    error::Result,
    format::{InvocationsFormat, StreamFormat},
    kind::ModelKind,
    memory::Ledger,
};
use berth_engine::DeviceSlot;
use berth_runtime::{
    Context,
    metrics::ModelMetrics,
    python::{Hooks, Interpreter, Launch, Package, Program, absolute},
    service::HookService,
};
use berth_store::Store;
use serde_json::json;

use super::{
    code::{mentions, refuse_from_hub},
    found::{Found, HookScript},
};

const SIGNS: [&str; 6] = [
    "input_formatter",
    "output_formatter",
    "prediction_handler",
    "init_handler",
    "custom_sagemaker_",
    "model_hosting_container_standards",
];

pub fn are_in(script: &str) -> bool {
    SIGNS.iter().any(|sign| script.contains(sign))
}

fn script_in(folder: &Path, platform: &Platform) -> PathBuf {
    folder.join(platform.custom_script_filename.as_deref().unwrap_or(SCRIPT))
}

pub fn find(folder: &Path, platform: &Platform) -> Option<HookScript> {
    let path = script_in(folder, platform);
    mentions(&path, &SIGNS).then_some(HookScript { path, is_from_hub: false })
}

/// Adds those that the variables ask for, and refuses hooks that could not run.
pub fn settle(found: &mut Found, server: &Settings) -> Result<()> {
    let platform = &server.platform;
    let named_folder = platform.sagemaker_model_path.as_deref();
    let elsewhere = named_folder.filter(|_| found.hooks.is_none() && found.code.is_none());
    found.hooks = elsewhere.and_then(|folder| find(folder, platform)).or(found.hooks.take());
    let variable = platform.hook_variable.as_deref();
    let variable =
        variable.or(platform.custom_script_filename.as_ref().map(|_| "CUSTOM_SCRIPT_FILENAME"));
    let cause = match (&found.hooks, variable) {
        _ if found.graph.is_some() => return Ok(()),
        (Some(script), _) => format!("{} has hooks", script.path.display()),
        (None, Some(variable)) => format!("{variable} asks for hooks"),
        (None, None) => return Ok(()),
    };
    if found.kind != ModelKind::Decoder || found.code.is_some() {
        return Err(bad_input!(
            "{cause}, which run only around a model that berth generates text with"
        )
        .advise("move their work into a handler script"));
    }
    let folder =
        named_folder.or(found.folders.first().map(PathBuf::as_path)).unwrap_or(&found.file);
    let path = script_in(folder, platform);
    if found.hooks.is_none() && platform.custom_script_filename.is_some() && !path.is_file() {
        bail!("CUSTOM_SCRIPT_FILENAME names {}, which is missing", path.display());
    }
    let is_from_hub = found.is_from_hub && path.starts_with(&found.file) && path.exists();
    let script = found.hooks.get_or_insert(HookScript { path, is_from_hub });
    let usual = script.path.with_file_name(SCRIPT);
    if script.path != usual && mentions(&usual, &SIGNS) {
        tracing::warn!(
            "CUSTOM_SCRIPT_FILENAME names another file, so the hooks in {} do not run",
            usual.display()
        );
    }
    if script.is_from_hub && !server.trusts_remote_code {
        return Err(refuse_from_hub(script.path.display()));
    }
    Ok(())
}

/// All that it takes to start one model's hooks, or its adapters'.
#[derive(Clone)]
pub struct Launcher {
    pub server: Arc<Settings>,
    package: Package,
    name: String,
    settings: ModelSettings,
    metrics: Arc<ModelMetrics>,
    ledger: Arc<Ledger>,
    kind: ModelKind,
    weights: PathBuf,
    script: Option<PathBuf>,
}

impl Launcher {
    pub fn new(found: &Found, server: Arc<Settings>, package: Package, context: &Context) -> Self {
        Self {
            server,
            package,
            name: context.name.clone(),
            settings: context.settings.clone(),
            metrics: context.metrics.clone(),
            ledger: context.ledger.clone(),
            kind: found.kind,
            weights: absolute(&found.file),
            script: found.hooks.as_ref().map(|script| absolute(&script.path)),
        }
    }

    /// This blocks. `of_adapter` is the text of an adapter's script.
    pub fn start(&self, of_adapter: Option<&str>, store: &Store) -> Result<Arc<dyn HookService>> {
        if self.kind != ModelKind::Decoder {
            bail!("hooks run only around a model that berth generates text with");
        }
        let mut files = store.fork();
        let mut interpreter = Interpreter::find(&self.server.python, self.package, &mut files)?;
        let folder = self.script.as_deref().and_then(Path::parent).unwrap_or(&self.weights);
        let requirements = folder.join("requirements.txt");
        if self.script.is_some() && requirements.is_file() {
            interpreter.add_requirements(&requirements, folder, &mut files)?;
        }
        let text = &self.settings.text;
        let is_lmi = text.generation_format() == InvocationsFormat::Lmi;
        let setup = json!({
            "name": self.name,
            "weights": self.weights.to_string_lossy(),
            "script": self.script.as_deref().map(Path::to_string_lossy),
            "adapter_script": of_adapter,
            "has_hook_variable": self.server.platform.hook_variable.is_some(),
            "streams_lines": text.stream_format.map_or(is_lmi, |format| format == StreamFormat::JsonLines),
        });
        let launch = Launch {
            program: Program::Hooks(interpreter),
            model: self.name.clone(),
            folder: folder.to_owned(),
            slot: DeviceSlot::whole(Device::Cpu, 1),
            load_timeout: self.settings.load_timeout.clone(),
            setup,
            allowance: 0,
            ledger: self.ledger.clone(),
        };
        Ok(Arc::new(Hooks::start(launch, self.settings.clone(), self.metrics.clone(), files)?))
    }
}
