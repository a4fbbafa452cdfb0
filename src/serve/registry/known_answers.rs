//! A model must give its known answers before any caller can reach it.

use std::{path::PathBuf, sync::Arc};

use berth_core::{bad_input, error::Result};
use futures_util::future::BoxFuture;

use super::{Model, Registry, waiting::within};

const USUAL_FILE: &str = "known-answers.jsonl";

fn file_of(model: &Model) -> Result<Option<PathBuf>> {
    let beside = |name: &str| {
        model.folders.iter().map(|folder| folder.join(name)).find(|path| path.exists())
    };
    match model.settings.known_answers.as_deref() {
        None => Ok(beside(USUAL_FILE)),
        Some("off") => Ok(None),
        Some(name) => {
            let file = beside(name).or(Some(PathBuf::from(name)).filter(|path| path.exists()));
            file.map(Some).ok_or_else(|| bad_input!("its known answers, {name}, are missing"))
        }
    }
}

impl Registry {
    /// Another registry, in which this is the default model and its only version. The other models
    /// stay, for a workflow.
    pub(crate) fn with_only(&self, model: Arc<Model>) -> Arc<Self> {
        let name = model.name.clone();
        let mut models = self.all();
        models.retain(|other| other.name != name);
        models.push(model);
        Self::new(self.loader.clone(), self.examiner.clone(), models, Some(name))
    }

    pub(super) async fn examine(&self, candidates: &[Arc<Model>]) -> Result<()> {
        for model in candidates {
            // A trial costs as much as the registry is large.
            if model.workflow.is_some() || !matches!(file_of(model), Ok(None)) {
                (self.examiner)(self.with_only(model.clone()), model.clone()).await?;
            }
        }
        Ok(())
    }
}

/// `examine` puts a file of them to the model.
pub async fn check(
    model: &Model,
    examine: impl FnOnce(PathBuf) -> BoxFuture<'static, Result<()>>,
) -> Result<()> {
    let exam = async {
        let Some(file) = file_of(model)? else { return Ok(()) };
        within(&model.settings.load_timeout, "giving its known answers", examine(file)).await
    };
    exam.await.map_err(|error| error.under(format!("cannot serve model {:?}", model.name)))
}
