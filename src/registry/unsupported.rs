//! Refuses, by name, what a folder asks for and berth cannot do. Serving its weights with the
//! default handler instead would give wrong answers.

use std::path::Path;

use super::discover::entries;
use crate::error::Failure;

const DEFAULT_PROGRAM: &str = "inference.py";

pub fn refuse_code(folder: &Path, program: Option<&str>) -> Result<(), Failure> {
    let mentions = |file: &str, text: &str| {
        std::fs::read(folder.join(file))
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    };
    let programs = program.into_iter().chain([DEFAULT_PROGRAM]);
    let mut scripts: Vec<_> =
        programs.flat_map(|name| [folder.join("code").join(name), folder.join(name)]).collect();
    scripts.extend(mentions("model.py", "def handle(").then(|| folder.join("model.py")));
    if let Some(script) = scripts.iter().find(|script| script.is_file()) {
        return Err(Failure::io(script, "this is a handler script, and berth does not run Python")
            .line("remove it to serve the model's tensors with the default handler"));
    }
    let code = folder.join("code");
    if entries(&code).is_ok_and(|names| names.iter().any(|name| name.ends_with(".py"))) {
        tracing::warn!("the scripts in {} are not run", code.display());
    }
    let manifest = folder.join("MAR-INF/MANIFEST.json");
    if manifest.exists() {
        return Err(Failure::io(
            &manifest,
            "a TorchServe archive has a handler, and berth does not run Python",
        )
        .line("serve the TorchScript file from the archive by itself"));
    }
    let adapters = folder.join("adapters");
    if entries(&adapters).is_ok_and(|adapters| !adapters.is_empty()) {
        return Err(Failure::io(&adapters, "adapters cannot be applied to a TorchScript model")
            .line("merge them before tracing"));
    }
    for file in ["serving.properties", "config.properties"]
        .into_iter()
        .filter(|file| folder.join(file).exists())
    {
        let path = folder.join(file);
        if let Some(key) =
            ["option.model_id", "option.entryPoint"].into_iter().find(|key| mentions(file, key))
        {
            return Err(Failure::io(&path, format_args!("{key} is not supported")));
        }
        tracing::warn!("{} is not read; put its settings in berth.toml", path.display());
    }
    Ok(())
}

/// Call this once no folder has turned out to hold the program.
pub fn report_missing_program(program: Option<&str>) -> Result<(), Failure> {
    match program {
        // The platform sets this name whether or not there is a script.
        Some(DEFAULT_PROGRAM) => tracing::warn!(
            "SAGEMAKER_PROGRAM names {DEFAULT_PROGRAM}, which the model lacks, so the default handler is used"
        ),
        Some(other) => {
            return Err(Failure::new(format!(
                "SAGEMAKER_PROGRAM names {other}, which the model lacks"
            )));
        }
        None => {}
    }
    Ok(())
}

/// For a folder with no TorchScript file.
pub fn refuse_other_weights(folder: &Path, files: &[&str]) -> Result<(), Failure> {
    let kinds = [
        (".safetensors", "a Hugging Face checkpoint"),
        ("pytorch_model.bin", "a Hugging Face checkpoint"),
        (".pt2", "an exported program"),
        (".onnx", "an ONNX model"),
    ];
    for (ending, kind) in kinds {
        if let Some(file) = files.iter().find(|file| file.ends_with(ending)) {
            return Err(Failure::io(
                &folder.join(file),
                format_args!("this is {kind}, and berth serves TorchScript"),
            )
            .line("save the model with torch.jit.trace or torch.jit.script"));
        }
    }
    Ok(())
}
