//! Finds the code that a model's folder brings. It outranks native loading, since the weights
//! without it would give other answers.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use berth_config::{Platform, Properties};
use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed},
};
use berth_runtime::python::absolute;

use super::folder::entries;

const BERTH_HANDLER: &str = "berth_handler.py";
pub const USUAL_PROGRAM: &str = "inference.py";
const HOOKS: [&str; 5] = ["model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn"];

/// No server runs these, or only for a class that `config.json` names.
const HARMLESS_STARTS: [&str; 8] = [
    "__init__",
    "configuration_",
    "convert",
    "modeling_",
    "setup",
    "tokenization_",
    "train",
    "zero_to_fp32",
];

/// Each has a module in `handlers/berth/_dialects`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Berth,
    SageMaker,
    TorchServe,
    Djl,
    Pipeline,
    CausalLm,
    Exported,
    Tabular,
}

#[derive(Clone)]
pub struct Code {
    pub dialect: Dialect,
    /// A script's path, or TorchServe's name for a handler.
    pub entry: String,
    pub folder: PathBuf,
    pub requirements: Option<PathBuf>,
    pub options: BTreeMap<String, String>,
}

impl Dialect {
    /// Its module, and the platform that model metadata names.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Berth => ("own", "python_berth"),
            Self::SageMaker => ("sagemaker", "python_sagemaker"),
            Self::TorchServe => ("torchserve", "python_torchserve"),
            Self::Djl => ("djl", "python_djl"),
            Self::Pipeline => ("pipeline", "python_transformers"),
            Self::CausalLm => ("causal_lm", "python_transformers"),
            Self::Exported => ("exported", "pytorch_export"),
            Self::Tabular => ("tabular", "python_tabular"),
        }
    }
}

impl Code {
    pub fn built_in(dialect: Dialect, entry: &Path, folder: &Path) -> Self {
        let entry = absolute(entry).display().to_string();
        Self { dialect, entry, folder: folder.into(), requirements: None, options: BTreeMap::new() }
    }

    fn of_script(dialect: Dialect, script: &Path, folder: &Path) -> Self {
        let files =
            [script.with_file_name("requirements.txt"), folder.join("code/requirements.txt")];
        let requirements = files.into_iter().find(|file| file.is_file());
        Self { requirements, ..Self::built_in(dialect, script, folder) }
    }
}

pub fn refuse_from_hub(script: impl Display) -> Error {
    bad_input!("{script} is code from the Hub").advise("read it, and then set --trust-remote-code")
}

pub fn mentions(script: &Path, words: &[&str]) -> bool {
    std::fs::read(script).is_ok_and(|bytes| {
        words.iter().any(|word| memchr::memmem::find(&bytes, word.as_bytes()).is_some())
    })
}

/// Any but a TorchServe archive's, which its manifest names.
pub fn find(folder: &Path, platform: &Platform, properties: &Properties) -> Result<Option<Code>> {
    let in_folder = |name: &str| {
        [folder.join("code").join(name), folder.join(name)].into_iter().find(|path| path.is_file())
    };
    if let Some(script) = in_folder(BERTH_HANDLER) {
        return Ok(Some(Code::of_script(Dialect::Berth, &script, folder)));
    }
    let program = platform.program.as_deref().unwrap_or(USUAL_PROGRAM);
    if let Some(script) = in_folder(program).or_else(|| in_folder(&format!("{program}.py"))) {
        // Published models often come with a demonstration of this name.
        if script != folder.join(USUAL_PROGRAM) || mentions(&script, &HOOKS) {
            return Ok(Some(Code::of_script(Dialect::SageMaker, &script, folder)));
        }
        tracing::warn!("{} has none of SageMaker's hooks, so it is not run", script.display());
    }
    let entry_point = properties.get("option.entrypoint");
    let script = match entry_point.or(platform.option_entrypoint.as_deref()) {
        // DJL's own handlers do what berth does natively.
        Some(name) if name.starts_with("djl_python.") => None,
        Some(name) if entry_point.is_some() && !folder.join(name).is_file() => {
            bail!("option.entryPoint names {name}, which {} lacks", folder.display());
        }
        Some(name) => Some(folder.join(name)).filter(|script| script.is_file()),
        None => Some(folder.join("model.py")).filter(|script| mentions(script, &["def handle("])),
    };
    if let Some(script) = script {
        let from_file = properties.all().filter_map(|(key, value)| {
            Some((key.strip_prefix("option.")?.to_owned(), value.to_owned()))
        });
        let options = platform.options.iter().cloned().chain(from_file).collect();
        return Ok(Some(Code { options, ..Code::of_script(Dialect::Djl, &script, folder) }));
    }
    // DJL runs these too.
    let script = folder.join("model.py");
    if HOOKS.iter().any(|hook| mentions(&script, &[&format!("def {hook}(")])) {
        return Ok(Some(Code::of_script(Dialect::SageMaker, &script, folder)));
    }
    let code = folder.join("code");
    if entries(&code).is_ok_and(|names| names.iter().any(|name| name.ends_with(".py"))) {
        let code = code.display();
        tracing::warn!("the scripts in {code} are not run; SAGEMAKER_PROGRAM can name one");
    }
    Ok(None)
}

/// For a folder with no code that runs. `except` has been seen to.
pub fn warn_of_scripts(folder: &Path, except: &str) {
    let is_harmless =
        |name: &str| name == except || HARMLESS_STARTS.iter().any(|start| name.starts_with(start));
    let mut names = entries(folder).unwrap_or_default();
    names.retain(|name| name.ends_with(".py") && !is_harmless(name));
    if !names.is_empty() {
        tracing::warn!(
            "these scripts in {} have no handler or hook that berth knows, and are not run: {}",
            folder.display(),
            listed(names)
        );
    }
}

/// Call this with the dialects of every model in a source.
pub fn report_missing(platform: &Platform, found: &[Dialect]) -> Result<()> {
    let lacks =
        |variable: &str, name: &str| bad_input!("{variable} names {name}, which the model lacks");
    let entry_point =
        platform.option_entrypoint.as_deref().filter(|name| !name.starts_with("djl_python."));
    if let Some(name) = entry_point.filter(|_| !found.contains(&Dialect::Djl)) {
        return Err(lacks("OPTION_ENTRYPOINT", name));
    }
    match platform.program.as_deref().filter(|_| !found.contains(&Dialect::SageMaker)) {
        // The platform sets this name whether or not there is a script.
        Some(USUAL_PROGRAM) => tracing::warn!(
            "SAGEMAKER_PROGRAM names {USUAL_PROGRAM}, which the model lacks, so the default handler is used"
        ),
        Some(other) => return Err(lacks("SAGEMAKER_PROGRAM", other)),
        None => {}
    }
    Ok(())
}
