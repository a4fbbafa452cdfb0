//! A model that has been found, and not yet loaded.

use std::{path::PathBuf, sync::Arc};

use berth_codec::workflow::Graph;
use berth_config::{Given, triton};
use berth_core::{kind::ModelKind, ports::Ports};

use super::code::Code;

/// A folder's number, or what a manifest calls a version, in the order of its numbers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    numbers: Vec<u64>,
    pub text: String,
}

impl Version {
    pub fn new(text: &str) -> Self {
        let parts = text.split(|letter: char| !letter.is_ascii_digit());
        Self { numbers: parts.filter_map(|part| part.parse().ok()).collect(), text: text.into() }
    }
}

/// What a TorchServe archive calls its model.
#[derive(Clone)]
pub struct Label {
    pub name: String,
    pub version: Option<Version>,
    /// A `config.properties` chose the name, so clients use it.
    pub is_fixed: bool,
}

#[derive(Clone)]
pub struct HookScript {
    /// It need not exist, if variables name the hooks.
    pub path: PathBuf,
    pub is_from_hub: bool,
}

pub struct Found {
    /// `None` for a sole model.
    pub name: Option<String>,
    pub version: Option<Version>,
    pub kind: ModelKind,
    /// A model's file, or the folder of its weights.
    pub file: PathBuf,
    /// The folders whose settings and adapters apply to it, strongest first.
    pub folders: Vec<PathBuf>,
    /// The adapter that was given as the model, and so answers when no other is named.
    pub default_adapter: Option<PathBuf>,
    /// What its weights were called where they were asked for.
    pub alias: Option<String>,
    /// The sources that its files have pointed to.
    pub followed: Vec<String>,
    /// The subfolders and archives on the way to it, without its version's.
    pub steps: Vec<String>,
    pub code: Option<Code>,
    pub hooks: Option<HookScript>,
    /// Its files, and any code among them, are from the Hub.
    pub is_from_hub: bool,
    /// From a TorchServe archive.
    pub label: Option<Label>,
    /// Settings that beat its `berth.toml`, and those that yield to it.
    pub given: Vec<Given>,
    pub weaker: Vec<Given>,
    pub triton: Option<Arc<triton::Config>>,
    pub ports: Ports,
    /// Which of the server's sources has it, if there are several.
    pub source: Option<String>,
    pub graph: Option<Arc<Graph>>,
}

impl Found {
    /// The name is also a step, by which a reload finds it among its siblings.
    pub fn name_after_label(&mut self) {
        if let Some(label) = self.label.as_ref().filter(|_| self.name.is_none()) {
            self.name = Some(label.name.clone());
            self.steps.push(label.name.clone());
        }
    }

    pub fn version_text(&self) -> Option<String> {
        self.version.as_ref().map(|version| version.text.clone())
    }

    pub fn mark_as_from_hub(&mut self) {
        self.is_from_hub = true;
        self.hooks.iter_mut().for_each(|script| script.is_from_hub = true);
    }

    /// Where its sample may be: beside its file, or beside its settings.
    pub fn sample_folders(&self) -> Vec<PathBuf> {
        let beside_file = self.file.is_file().then(|| self.file.with_file_name(""));
        beside_file.into_iter().chain(self.folders.clone()).collect()
    }

    pub fn new(kind: ModelKind, file: PathBuf) -> Self {
        Self {
            name: None,
            version: None,
            kind,
            file,
            folders: Vec::new(),
            default_adapter: None,
            alias: None,
            followed: Vec::new(),
            steps: Vec::new(),
            code: None,
            hooks: None,
            is_from_hub: false,
            label: None,
            given: Vec::new(),
            weaker: Vec::new(),
            triton: None,
            ports: Ports::default(),
            source: None,
            graph: None,
        }
    }

    pub fn of_file(file: PathBuf) -> Self {
        let is_gguf = berth_checkpoint::gguf::is_gguf(&file);
        Self::new(if is_gguf { ModelKind::Decoder } else { ModelKind::Tensors }, file)
    }
}
