//! Flags, variables and `berth.toml` become typed settings.

mod adapters;
mod devices;
mod djl;
mod files;
mod flags;
mod images;
mod launch;
mod layers;
mod model_file;
mod offer;
mod origin;
mod other_servers;
mod platform;
mod python;
mod records;
mod reference;
pub mod replay;
mod servers;
mod shard;
mod table;
mod text_models;
pub mod torchserve;
pub mod transform;
pub mod triton;
mod values;
mod variables;

use std::{path::PathBuf, time::Duration};

pub use adapters::AdapterSettings;
use berth_core::{
    device::DeviceId,
    error::{Error, Result},
    format::Format,
    image::ImageSettings,
    kind::ModelKind,
    records::RecordSettings,
    tensor::TensorSpec,
    units::{Limit, Size},
};
pub use devices::Degree;
pub use djl::PROPERTIES_FILE;
pub use files::Properties;
pub use flags::{Command, CommandLine, parse_arguments};
pub use layers::{Given, Layers};
pub use model_file::{MODEL_FILE, read_graph, read_weights};
pub use offer::Speed;
pub use origin::Origin;
pub use platform::Platform;
pub use servers::{Choice, Like};
pub use table::default_of;
pub use text_models::TextSettings;
pub use values::{Batching, LogFormat, signature};
pub use variables::Variables;

/// The settings of the process.
pub struct Settings {
    pub model_dir: Option<String>,
    /// The sources after the first.
    pub more_sources: Vec<String>,
    pub model_name: Option<String>,
    pub served_names: Vec<String>,
    /// The models of the source to start with, if not all.
    pub start_with: Option<Vec<String>>,
    pub default_model: Option<String>,
    pub example_if_empty: bool,
    pub multi_model: bool,
    pub host: String,
    pub http_port: u16,
    pub grpc_port: Option<u16>,
    pub management_port: Option<u16>,
    pub metrics_port: Option<u16>,
    pub allowed_origins: Vec<String>,
    pub allows_credentials: bool,
    /// `None` if sessions are off.
    pub max_sessions: Option<Limit<usize>>,
    pub session_timeout: Duration,
    pub max_request_size: Limit<Size>,
    pub request_memory: Option<Size>,
    pub max_connections: Limit<usize>,
    pub stall_timeout: Duration,
    pub default_accept: Option<Format>,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    pub require_gpu: bool,
    pub threads: usize,
    pub cpu_lanes: Option<usize>,
    pub memory_limit: Option<Size>,
    pub enable_management: bool,
    pub allowed_sources: Vec<String>,
    pub cache_dir: Option<PathBuf>,
    pub cache_size: Size,
    pub api_key: Option<String>,
    pub python: String,
    /// Whether it was given, which lets transformers run a generator that berth has no code for.
    pub names_python: bool,
    pub trusts_remote_code: bool,
    /// For where no model's own `berth.toml` can be read yet.
    pub usual: ModelSettings,
    pub platform: Platform,
    pub layers: Layers,
}

/// The settings that a model's `berth.toml` can also give.
#[derive(Clone)]
pub struct ModelSettings {
    /// That of the model that they were read for.
    pub kind: ModelKind,
    pub batching: Batching,
    pub max_batch_size: usize,
    /// Nobody has set that size, and nobody waits for a single answer.
    pub may_grow_batch: bool,
    pub max_batch_requests: Option<usize>,
    pub max_batch_delay: Duration,
    pub max_queue: Limit<usize>,
    pub request_timeout: Limit<Duration>,
    pub load_timeout: Limit<Duration>,
    pub inputs: Option<Vec<TensorSpec>>,
    /// Their names are Triton's, which may stand for a position.
    pub has_positional_inputs: bool,
    pub sample: Option<String>,
    pub csv_header: Option<Vec<String>>,
    /// Empty for the usual ones.
    pub devices: Vec<DeviceId>,
    pub tensor_parallel: Degree,
    pub records: RecordSettings,
    pub text: TextSettings,
    pub python: python::PythonSettings,
    pub images: ImageSettings,
    pub max_image_pixels: Limit<usize>,
    pub max_images: Limit<usize>,
    pub max_audio_duration: Limit<Duration>,
    pub adapters: AdapterSettings,
    pub known_answers: Option<String>,
    pub closeness: replay::Closeness,
    pub layers: Layers,
}

/// Read ahead of the other settings, so that their errors are logged in the right form.
pub struct LogSettings {
    pub format: Option<LogFormat>,
    pub level: tracing::Level,
}

impl LogSettings {
    pub fn read(layers: &Layers) -> Result<Self> {
        Ok(Self {
            format: layers.optional("log-format", values::log_format)?,
            level: layers.required("log-level", values::log_level)?,
        })
    }
}

impl Settings {
    pub fn read(layers: Layers, mut platform: Platform) -> Result<Self> {
        if let Some((first, others)) = layers.refusals.split_first() {
            return Err(others.iter().fold(Error::bad_input(first), Error::advise));
        }
        let mut sources = launch::read(&layers, &mut platform)?.into_iter();
        let model_dir = sources.next();
        let max_sessions = layers.limit("max-sessions", values::count)?;
        Ok(Self {
            served_names: launch::served_names(&layers, &platform, model_dir.as_deref())?,
            model_dir,
            more_sources: sources.collect(),
            start_with: launch::start_with(&layers)?,
            management_port: layers.required("management-port", values::port_or_off)?,
            metrics_port: layers.required("metrics-port", values::port_or_off)?,
            allowed_origins: layers.every("allow-origin", values::text)?,
            allows_credentials: layers.is_on("allow-credentials")?,
            max_sessions: layers.is_on("sessions")?.then_some(max_sessions),
            session_timeout: layers.required("session-timeout", values::timeout)?,
            model_name: layers.optional("model-name", values::model_name)?,
            default_model: layers.optional("default-model", values::text)?,
            example_if_empty: layers.required("example-if-empty", values::boolean)?,
            host: layers.required("host", values::text)?,
            http_port: layers.required("http-port", values::port)?,
            grpc_port: layers.required("grpc-port", values::port_or_off)?,
            multi_model: layers.required("multi-model", values::boolean)?,
            max_request_size: layers.limit("max-request-size", values::size)?,
            request_memory: layers.optional("request-memory", values::size)?,
            max_connections: layers.limit("max-connections", values::count)?,
            stall_timeout: layers.required("stall-timeout", values::timeout)?,
            default_accept: layers.optional("default-accept", values::format)?,
            shutdown_delay: layers.required("shutdown-delay", values::duration)?,
            shutdown_timeout: layers.required("shutdown-timeout", values::duration)?,
            require_gpu: layers.required("require-gpu", values::boolean)?,
            threads: layers.required("threads", values::threads)?,
            cpu_lanes: layers.optional("cpu-lanes", values::threads)?,
            memory_limit: layers.optional("memory-limit", values::size)?,
            enable_management: layers.required("enable-management", values::boolean)?,
            allowed_sources: layers.every("allow-source", values::text)?,
            cache_dir: layers.optional("cache-dir", values::text)?.map(PathBuf::from),
            cache_size: layers.required("cache-size", values::size)?,
            api_key: layers.optional("api-key", values::text)?,
            python: layers.required("python", values::text)?,
            names_python: layers.is_given("python"),
            trusts_remote_code: layers.required("trust-remote-code", values::boolean)?,
            usual: ModelSettings::read(layers.clone(), ModelKind::Tensors)?,
            platform,
            layers,
        })
    }

    /// `folders` may hold the model's settings files, and the first is the strongest. `given` beats
    /// `berth.toml`, and `weaker` yields to it. The adapter flags are left out unless it `takes_adapter_flags`.
    pub fn for_model(
        &self,
        folders: &[PathBuf],
        given: &[Given],
        weaker: &[Given],
        kind: ModelKind,
        takes_adapter_flags: bool,
    ) -> Result<ModelSettings> {
        let mut layers = self.layers.clone();
        let files =
            |name| folders.iter().map(move |folder| folder.join(name)).filter(|file| file.exists());
        files(PROPERTIES_FILE).try_for_each(|file| djl::add_file(&file, kind, &mut layers))?;
        given.iter().for_each(|Given { name, value, origin }| layers.add(name, value, origin));
        if !takes_adapter_flags {
            layers.forget(&["adapter", "adapters", "pin-adapters"]);
        }
        files(MODEL_FILE).try_for_each(|file| model_file::read(&file, kind, &mut layers))?;
        weaker.iter().for_each(|Given { name, value, origin }| layers.add(name, value, origin));
        if kind == ModelKind::Decoder && layers.is_given("usual-tensor-parallel") {
            layers.set_default("tensor-parallel", "max");
        }
        if kind == ModelKind::Decoder && !self.platform.is_batch_job {
            layers.set_default("request-timeout", "15m");
        }
        // A worker's time leaves out the queue, and the others of its batch need time for a retry.
        let worker_timeout = layers.optional("worker-timeout", values::timeout)?;
        if let Some(timeout) = worker_timeout.filter(|_| !self.platform.is_batch_job) {
            let timeout = humantime::format_duration((3 * timeout).max(Duration::from_secs(60)));
            layers.set_default("request-timeout", &timeout.to_string());
        }
        let may_grow_batch = self.platform.is_batch_job && !layers.is_given("max-batch-size");
        Ok(ModelSettings { may_grow_batch, ..ModelSettings::read(layers, kind)? })
    }

    /// Whether any of them could have transformers run a model.
    pub fn may_use_transformers(&self) -> bool {
        ["python", "pipeline", "task"].iter().any(|name| self.layers.is_given(name))
    }
}

impl ModelSettings {
    fn read(layers: Layers, kind: ModelKind) -> Result<Self> {
        Ok(Self {
            kind,
            batching: layers.required("batching", values::batching)?,
            max_batch_size: layers.required("max-batch-size", values::count)?,
            may_grow_batch: false,
            max_batch_requests: layers.optional("max-batch-requests", values::count)?,
            max_batch_delay: layers.required("max-batch-delay", values::duration)?,
            max_queue: layers.limit("max-queue", values::count)?,
            request_timeout: layers.limit("request-timeout", values::timeout)?,
            load_timeout: layers.limit("load-timeout", values::timeout)?,
            inputs: layers.optional("inputs", values::signature)?,
            has_positional_inputs: layers.origin_of("inputs").is_some_and(triton::is_origin),
            sample: layers.optional("sample", values::text)?,
            csv_header: layers.optional("csv-header", values::names)?,
            devices: layers.optional("devices", devices::device_ids)?.unwrap_or_default(),
            tensor_parallel: layers.required("tensor-parallel", devices::degree)?,
            records: records::read(&layers)?,
            text: TextSettings::read(&layers)?,
            python: python::PythonSettings::read(&layers)?,
            images: images::read(&layers)?,
            max_image_pixels: layers.limit("max-image-pixels", values::count)?,
            max_images: layers.limit("max-images", values::count_from_zero)?,
            max_audio_duration: layers.limit("max-audio-duration", values::timeout)?,
            adapters: AdapterSettings::read(&layers)?,
            known_answers: layers.optional("known-answers", values::text)?,
            closeness: replay::Closeness::read(&layers)?,
            layers,
        })
    }
}
