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
            .line("remove it to serve the model with the default handler"));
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
    let properties = folder.join("config.properties");
    if properties.exists() {
        tracing::warn!("{} is not read; put its settings in berth.toml", properties.display());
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

/// For a folder with no weights that berth reads.
pub fn refuse_other_weights(folder: &Path, files: &[&str]) -> Result<(), Failure> {
    let trace = "save the model with torch.jit.trace or torch.jit.script";
    let save = "serve the folder that transformers' save_pretrained writes";
    let kinds = [
        (".safetensors", "these weights have no model.safetensors.index.json", save),
        (".gguf", "this is a GGUF file, which berth does not read", save),
        (".pt2", "this is an exported program, which berth does not run", trace),
        (".onnx", "this is an ONNX model, which berth does not run", trace),
    ];
    for (ending, problem, fix) in kinds {
        if let Some(file) = files.iter().find(|file| file.ends_with(ending)) {
            return Err(Failure::io(&folder.join(file), problem).line(fix));
        }
    }
    Ok(())
}
