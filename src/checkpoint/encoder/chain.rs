//! `modules.json`: the modules that sentence-transformers runs, one after another.

use std::path::{Path, PathBuf};

use berth_core::{
    error::{Error, Result},
    path::confined,
    words::is_among,
};
use serde::Deserialize;

use super::{pooling::HostStage, splade};
use crate::{
    activation::Activation,
    json_file::{JsonFile, read_json},
    modules::Modules,
    spec::{Splade, Stage, Verdict},
    weights::Tensors,
};

pub const FILE: &str = "modules.json";

// The keys of each module's config that are honoured, or that change no vector of `encode`.
const DENSE_KEYS: &str = "activation_function bias in_features module_input_name \
    module_output_name out_features use_residual";
const VERDICT_KEYS: &str = "false_token_id module_input_name true_token_id";

/// The entries of `modules.json`: the last part of each one's type, and its folder.
pub struct Chain(Vec<(String, PathBuf)>);

impl Chain {
    /// A folder without the file has none.
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: PathBuf,
        }
        let path = folder.join(FILE);
        if !path.exists() {
            return Ok(Self(Vec::new()));
        }
        let entries: Vec<Entry> = read_json(&path)?;
        let mut chain = Vec::new();
        for (index, Entry { r#type, path: mut inside }) in entries.into_iter().enumerate() {
            let kind = r#type.rsplit('.').next().unwrap_or_default();
            let expected: &[&str] = match index {
                0 => &["Transformer", "MLMTransformer"],
                1 => &["Pooling", "LogitScore", "SpladePooling"],
                _ if matches!(&chain[1], (kind, _) if kind != "Pooling") => &[],
                _ => &["Dense", "Normalize"],
            };
            if !expected.contains(&kind) || !r#type.starts_with("sentence_transformers.") {
                let cause = format!("module {index}, {type}, is not implemented");
                let known = "berth runs a Transformer, and then a LogitScore, a SpladePooling, or a Pooling and any Dense and Normalize";
                return Err(Error::bad_file(&path, cause).advise(known));
            }
            if !inside.as_os_str().is_empty() {
                let cause = format!("module {index} is outside the folder");
                inside = confined(&inside).ok_or_else(|| Error::bad_file(&path, cause))?;
            }
            chain.push((kind.to_owned(), folder.join(inside)));
        }
        Ok(Self(chain))
    }

    pub fn has_pooling(&self) -> bool {
        self.folder_of("Pooling").is_some()
    }

    pub fn folder_of(&self, kind: &str) -> Option<&Path> {
        self.0.iter().find(|module| module.0 == kind).map(|(_, folder)| folder.as_path())
    }

    /// That of its LogitScore, for a model with so many tokens.
    pub fn verdict(&self, vocabulary: usize) -> Result<Option<Verdict>> {
        let Some(folder) = self.folder_of("LogitScore") else { return Ok(None) };
        let config = JsonFile::read(&folder.join("config.json"))?;
        config.warn_of_others(|key| is_among(key, &[VERDICT_KEYS]));
        let yes = config.required("true_token_id")?;
        let no = config.get("false_token_id")?;
        if no.max(Some(yes)) >= Some(vocabulary) {
            return Err(config.refuse(format_args!("the model has only {vocabulary} tokens")));
        }
        Ok(Some(Verdict { yes, no }))
    }

    pub fn splade(&self) -> Result<Option<Splade>> {
        let read = |folder: &Path| splade::read(&JsonFile::read(&folder.join("config.json"))?);
        self.folder_of("SpladePooling").map(read).transpose()
    }

    /// As [`Self::stages`], for an adapter.
    pub fn host_stages(&self, mut width: usize) -> Result<Vec<HostStage>> {
        let stage = |(kind, folder): &(String, PathBuf)| {
            let config = stage_config(folder)?;
            if kind == "Normalize" {
                Ok(HostStage::UnitLength)
            } else {
                HostStage::dense(folder, &config, &mut width)
            }
        };
        self.0.iter().skip(2).map(stage).collect()
    }

    pub fn transformer(&self) -> Option<&Path> {
        self.0.first().map(|(_, folder)| folder.as_path())
    }

    /// What follows the pooling, whose vectors have this width. Their weights join `tensors`.
    pub fn stages(
        &self,
        mut width: usize,
        modules: &mut Modules,
        tensors: &mut Tensors,
    ) -> Result<Vec<Stage>> {
        let mut stages = Vec::new();
        for (index, (kind, folder)) in self.0.iter().enumerate().skip(2) {
            let config = stage_config(folder)?;
            if kind == "Normalize" {
                stages.push(Stage::UnitLength);
                continue;
            }
            for (name, tensor) in Tensors::map_checkpoint(folder)?.by_name {
                tensors.by_name.insert(format!("{index}.{name}"), tensor);
            }
            let outputs = config.size("out_features")?;
            let mut scope = modules.under(format!("{index}."));
            let mut add = |name, has_bias| scope.linear(name, width, outputs, has_bias);
            let linear = add("linear", config.or("bias", true)?);
            let activation = Activation::read(&config, "activation_function", Activation::Tanh)?;
            stages.push(if config.or("use_residual", false)? {
                let bypass = (width != outputs).then(|| add("residual", false));
                Stage::Residual(linear, activation, bypass)
            } else {
                Stage::Linear(linear, activation)
            });
            width = outputs;
        }
        Ok(stages)
    }
}

fn stage_config(folder: &Path) -> Result<JsonFile> {
    let config = JsonFile::read_if_present(&folder.join("config.json"))?;
    config.warn_of_others(|key| is_among(key, &[DENSE_KEYS]));
    for key in ["module_input_name", "module_output_name"] {
        config.refuse_other(key, "sentence_embedding".to_owned())?;
    }
    Ok(config)
}
