//! A model must give its known answers before any caller can reach it.

use std::{path::PathBuf, sync::Arc};

use berth_core::{bad_input, error::Result};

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
        Self::new(self.loader.clone(), None, models, Some(name))
    }

    pub(super) async fn examine(&self, candidates: &[Arc<Model>]) -> Result<()> {
        let Some(examiner) = &self.examiner else { return Ok(()) };
        for model in candidates {
            let heading = format!("cannot serve model {:?}", model.name);
            let Some(file) = file_of(model).map_err(|error| error.under(&heading))? else {
                continue;
            };
            let trial = self.with_only(model.clone());
            let exam = within(
                &model.settings.load_timeout,
                "giving its known answers",
                examiner(trial, file),
            );
            exam.await.map_err(|error| error.under(heading))?;
        }
        Ok(())
    }
}
