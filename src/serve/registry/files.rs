//! Which of a folder's files is its model.

use std::path::{Path, PathBuf};

use berth_checkpoint::gguf;
use berth_core::error::{Error, Result, listed};

use super::{found::Found, tabular};

pub const TORCH_EXTENSIONS: [&str; 5] = [".pt", ".pth", ".pt2", ".ts", ".torchscript"];
const WAR_ADVICE: &str =
    "unpack it, serve its .mar files, and write its dag as steps in a berth.toml";

/// A file that has been named as the model.
pub fn model_in(file: PathBuf) -> Result<Found> {
    if file.extension().is_some_and(|extension| extension == "war") {
        return Err(refuse_workflow(&file));
    }
    Ok(if tabular::is_model(&file) { tabular::model_in(&file) } else { Found::of_file(file) })
}

pub fn refuse_workflow(file: &Path) -> Error {
    Error::bad_file(file, "TorchServe's .war workflows are not supported").advise(WAR_ADVICE)
}

/// The only one that `fits`, or else the one with the `usual` name.
fn choose(
    folder: &Path,
    files: &[&str],
    fits: impl Fn(&str) -> bool,
    usual: &str,
    advice: &str,
) -> Result<Option<PathBuf>> {
    match &Vec::from_iter(files.iter().copied().filter(|name| fits(name)))[..] {
        [] => Ok(None),
        [only] => Ok(Some(folder.join(only))),
        several if several.contains(&usual) => Ok(Some(folder.join(usual))),
        several => {
            let problem = format!("any of these could be the model: {}", listed(several));
            Err(Error::bad_file(folder, problem).advise(advice))
        }
    }
}

pub fn choose_torch(folder: &Path, files: &[&str]) -> Result<Option<PathBuf>> {
    let fits = |name: &str| TORCH_EXTENSIONS.iter().any(|end| name.to_lowercase().ends_with(end));
    let advice =
        "name one model.pt, give each its own subfolder, or add the script that loads them";
    choose(folder, files, fits, "model.pt", advice)
}

/// For a folder with no PyTorch file.
pub fn choose_other(folder: &Path, files: &[&str]) -> Result<Option<PathBuf>> {
    let advice = "name the file, or give each its own subfolder";
    let is_onnx = |name: &str| name.ends_with(".onnx");
    let is_pickle = |name: &str| name.ends_with(".pkl") && tabular::is_model(&folder.join(name));
    if let Some(file) = choose(folder, files, gguf::starts_a_model, "", advice)? {
        return Ok(Some(file));
    }
    if let Some(file) = choose(folder, files, is_onnx, "model.onnx", advice)? {
        return Ok(Some(file));
    }
    let pickle = choose(folder, files, is_pickle, "model.pkl", advice)?;
    if pickle.is_some() { Ok(pickle) } else { refuse_others(folder, files).map(|()| None) }
}

/// Such files also stand beside other models, as their scalers do, so below the top of a source
/// only one that is named `model` counts.
pub fn choose_tabular(folder: &Path, files: &[&str], is_top: bool) -> Result<Option<PathBuf>> {
    let fits = |name: &str| {
        (is_top || name.starts_with("model.")) && tabular::is_model(&folder.join(name))
    };
    choose(folder, files, fits, "model.joblib", "name the file, or give each its own subfolder")
}

fn refuse_others(folder: &Path, files: &[&str]) -> Result<()> {
    let save = "serve the folder that transformers' save_pretrained writes, or add a code/inference.py that loads it";
    let kinds = [
        (".safetensors", "these weights have no model.safetensors.index.json", save),
        (".gguf", "this is only part of a model", "add its first GGUF file"),
        (
            ".pkl",
            "this is a pickle, and no code comes with it",
            "add a code/inference.py that loads it",
        ),
    ];
    for (ending, problem, fix) in kinds {
        if let Some(file) = files.iter().find(|file| file.ends_with(ending)) {
            return Err(Error::bad_file(&folder.join(file), problem).advise(fix));
        }
    }
    Ok(())
}
