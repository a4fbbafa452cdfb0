//! What the platform and the launch line say about where the process runs, and about its model.

use std::path::PathBuf;

use serde::Deserialize;

use crate::{offer::JobSettings, servers::Like};

/// Where the process runs, and what the platform says about the model.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    #[serde(rename = "sagemaker_base_dir")]
    base_dir: Option<PathBuf>,
    /// The handler script that SageMaker expects to run.
    #[serde(rename = "sagemaker_program")]
    pub program: Option<String>,
    pub option_entrypoint: Option<String>,
    /// DJL's `OPTION_*` variables, under the names that its handlers know.
    #[serde(skip)]
    pub options: Vec<(String, String)>,
    /// Those of AWS's hosting standards: where its script is, and a variable that names a hook.
    pub sagemaker_model_path: Option<PathBuf>,
    pub custom_script_filename: Option<String>,
    #[serde(skip)]
    pub hook_variable: Option<String>,
    option_model_id: Option<String>,
    hf_model_id: Option<String>,
    option_revision: Option<String>,
    hf_model_revision: Option<String>,
    hf_revision: Option<String>,
    /// The weights and the revision that another server's launch line names.
    #[serde(skip)]
    pub(super) launched_weights: Option<String>,
    #[serde(skip)]
    pub(super) launched_revision: Option<String>,
    #[serde(skip)]
    pub like: Option<Like>,
    #[serde(skip)]
    pub torchserve: crate::torchserve::Launch,
    #[serde(skip)]
    pub is_batch_job: bool,
    #[serde(skip)]
    pub job: JobSettings,
    /// KServe may link the model's folder only after the process has started.
    #[serde(skip)]
    pub model_comes_late: bool,
    #[serde(skip)]
    pub is_sagemaker: bool,
    /// A variable which shows that SageMaker, KServe or Kubernetes started the process.
    #[serde(skip)]
    pub evidence: Option<String>,
}

impl Platform {
    pub fn default_folders(&self) -> [PathBuf; 2] {
        [self.base_folder().join("model"), "/mnt/models".into()]
    }

    pub fn base_folder(&self) -> PathBuf {
        self.base_dir.clone().unwrap_or("/opt/ml".into())
    }

    /// Of weights that come from the Hub.
    pub fn revision(&self) -> Option<&str> {
        [&self.option_revision, &self.hf_model_revision, &self.hf_revision, &self.launched_revision]
            .into_iter()
            .find_map(Option::as_deref)
    }

    /// For a flag, which beats the variables.
    pub(super) fn forget_weights(&mut self) {
        self.option_model_id = None;
        self.hf_model_id = None;
    }

    /// Where the weights are, when that is not the model's folder.
    pub fn weights_source(&self) -> Option<&str> {
        [&self.option_model_id, &self.hf_model_id, &self.launched_weights]
            .into_iter()
            .find_map(Option::as_deref)
    }
}
