//! One version of a model, ready to answer.

use std::{fmt, path::PathBuf, sync::Arc};

use berth_codec::workflow::Graph;
use berth_config::{ModelSettings, triton};
use berth_core::{
    error::Result, format::InvocationsFormat, ports::Ports, task::Task, tensor::Datatype,
};
use berth_runtime::{
    metrics::ModelMetrics,
    service::{HookService, Services, TensorInfo},
};
use berth_store::Store;
use bytes::Bytes;

use super::{
    adapters::Adapters, code::Dialect, locate::Origin, memory::Share, placement::Placement, sample,
};
use crate::pool::ModelTurns;

/// It is freed when its last request has ended.
pub struct Model {
    pub name: String,
    pub version: Option<String>,
    /// Its Hub id or its path, which OpenAI clients of other servers use as its name.
    pub alias: Option<String>,
    pub file: PathBuf,
    /// Those whose settings and files apply to it, strongest first.
    pub folders: Vec<PathBuf>,
    pub(super) sample_folders: Vec<PathBuf>,
    pub settings: ModelSettings,
    pub metrics: Arc<ModelMetrics>,
    pub services: Services,
    pub ports: Arc<Ports>,
    pub triton: Option<Arc<triton::Config>>,
    /// In place of services, where other models do its work.
    pub workflow: Option<Workflow>,
    /// `None` for a model that cannot have any.
    pub adapters: Option<Arc<Adapters>>,
    /// Every request for text must pass through them.
    pub hooks: Option<Arc<dyn HookService>>,
    pub(crate) turns: ModelTurns,
    pub(super) origin: Origin,
    pub placement: Placement,
    /// One for each of its shards and replicas.
    pub shares: Vec<Share>,
    /// Keeps the cached files in place, since an evicted adapter is read from them again.
    pub(super) _files: Arc<Store>,
}

/// Its steps find their models by name for each request, so that those can be reloaded.
pub struct Workflow {
    pub graph: Arc<Graph>,
    /// Set if only tensors flow through it, so that it is asked as any model of tensors is.
    pub(super) tensors: Option<TensorInfo>,
    /// For the inputs on whose datatype every reader agrees. An empty name stands for any.
    pub(super) datatypes: Vec<(String, Datatype)>,
}

/// What a request is translated for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Infer,
    Generate,
    /// With the task that is done when no adapter is named.
    Task(Task),
    Raw,
    Workflow,
}

impl Model {
    /// The service that answers its requests. A model of images also has [`Service::Infer`].
    pub fn service(&self) -> Service {
        match (&self.services, &self.workflow) {
            (Services { task: Some(service), .. }, _) => Service::Task(service.task(None)),
            (Services { generate: Some(_), .. }, _) => Service::Generate,
            (Services { raw: Some(_), .. }, _) => Service::Raw,
            (_, Some(Workflow { tensors: None, .. })) => Service::Workflow,
            _ => Service::Infer,
        }
    }

    /// Whether it, or any of its adapters, could have hooks.
    pub fn may_have_hooks(&self) -> bool {
        let for_adapters = self.adapters.as_ref().is_some_and(|all| all.may_have_hooks());
        self.hooks.is_some() || (for_adapters && self.services.generate.is_some())
    }

    pub fn is_sagemaker_script(&self) -> bool {
        self.services.info.platform == Dialect::SageMaker.names().1
    }

    pub fn is_tabular(&self) -> bool {
        self.services.info.platform == Dialect::Tabular.names().1
    }

    pub fn takes_tensors(&self) -> bool {
        self.services.infer.is_some() || self.service() == Service::Infer
    }

    pub fn takes_images_and_tensors(&self) -> bool {
        self.services.infer.is_some() && self.service().takes_images()
    }

    /// What it does when no adapter is named, if that has a name.
    pub fn task(&self) -> Option<Task> {
        self.services
            .task
            .as_ref()
            .map(|service| service.task(None))
            .or(self.services.info.generates)
    }

    /// Whose replies `/invocations` gives, if it generates.
    pub fn generation_format(&self) -> InvocationsFormat {
        self.settings.text.format_for(self.services.info.generates.unwrap_or(Task::TextGeneration))
    }

    pub fn tensor_info(&self) -> Option<TensorInfo> {
        let of_service = self.services.infer.as_ref().map(|service| service.info());
        of_service.or_else(|| self.workflow.as_ref()?.tensors.clone())
    }

    /// Its tensors, as v2's callers know them.
    pub fn port_info(&self) -> Option<TensorInfo> {
        let mut info = self.tensor_info()?;
        for (specs, ports) in
            [(&mut info.inputs, &self.ports.inputs), (&mut info.outputs, &self.ports.outputs)]
        {
            if !ports.is_empty() {
                *specs = ports.iter().map(|port| port.spec.clone()).collect();
            }
        }
        Some(info)
    }

    /// The name that its replies have.
    pub fn shown_name(&self) -> &str {
        self.origin.served_names.first().unwrap_or(&self.name)
    }

    /// Those that OpenAI's list of models has.
    pub fn listed_names(&self) -> &[String] {
        let served = &self.origin.served_names;
        if served.is_empty() { std::slice::from_ref(&self.name) } else { served }
    }

    pub(super) fn also_goes_by(&self, name: &str) -> bool {
        self.origin.served_names.iter().chain(&self.origin.other_names).any(|own| own == name)
    }

    /// The datatype for untyped numbers sent under this name, at this position, if it is known.
    pub fn datatype_of(&self, name: &str, position: usize) -> Option<Datatype> {
        let Some(workflow) = &self.workflow else {
            return self.services.infer.as_ref()?.datatype_of(name, position);
        };
        let found = workflow.datatypes.iter().find(|(known, _)| known == name || known.is_empty());
        found.map(|(_, datatype)| *datatype)
    }

    pub fn graph(&self) -> Option<&Arc<Graph>> {
        self.workflow.as_ref().map(|workflow| &workflow.graph)
    }

    /// The content type and the body of the request that its `sample` setting gives.
    pub(crate) fn sample(&self) -> Option<Result<(String, Bytes)>> {
        Some(sample::with_content_type(self.settings.sample.as_ref()?, &self.sample_folders))
    }

    pub fn url(&self) -> String {
        self.origin.url.clone().unwrap_or_else(|| self.file.display().to_string())
    }
}

impl Service {
    pub fn takes_images(self) -> bool {
        matches!(self, Self::Task(task) if task.takes_images())
    }

    /// Whether it gets a body as it came, since only its own code or steps know how to read it.
    pub fn reads_bodies(self) -> bool {
        matches!(self, Self::Raw | Self::Workflow)
    }
}

/// What follows a model's name in a sentence.
impl fmt::Display for Service {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Infer => formatter.write_str("takes tensors"),
            Self::Generate => formatter.write_str("generates text"),
            Self::Task(task) => write!(formatter, "does {task}"),
            Self::Raw => formatter.write_str("runs in Python"),
            Self::Workflow => formatter.write_str("is a workflow"),
        }
    }
}
