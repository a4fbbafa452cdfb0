//! Which of a commit's files serving reads.

use berth_core::error::Result;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{client::Client, gguf};

const SMALL_FILES: [&str; 8] =
    [".py", ".model", ".spm", ".json", ".jinja", ".txt", ".toml", ".properties"];
const CLASS_FILES: [&str; 3] = ["configuration_", "modeling_", "tokenization_"];
const ADAPTER: (&str, &str) = ("adapter_model.", "");
/// How their names start and end. The first kind that a repository has is the only one fetched.
const WEIGHTS: [(&str, &str); 4] =
    [("model", ".safetensors"), ("pytorch_model", ".bin"), ("", ".pt"), ("", ".pth")];
/// What is escaped in one segment of a URL's path, and in a whole path.
pub const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
pub const PATH: &AsciiSet = &SEGMENT.remove(b'/');

#[derive(Deserialize)]
pub struct HubFile {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    pub lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
pub struct LargeFile {
    /// Its SHA-256.
    pub oid: String,
}

pub fn files_to_serve(
    client: &Client,
    commit: &str,
    quantisation: Option<&str>,
) -> Result<Vec<HubFile>> {
    let mut top: Vec<HubFile> = client.list(&format!("tree/{commit}"))?;
    // One that comes in parts may have a folder.
    if let Some(folder) = top
        .iter()
        .find(|file| quantisation.is_some_and(|name| name.eq_ignore_ascii_case(&file.path)))
    {
        top = client.list(&format!("tree/{commit}/{}", utf8_percent_encode(&folder.path, PATH)))?;
    }
    let has_only_gguf = top.iter().any(|file| file.path.ends_with(".gguf"))
        && !top.iter().any(|file| {
            file.path == "code" || WEIGHTS.iter().any(|(_, end)| file.path.ends_with(end))
        });
    if quantisation.is_some() || has_only_gguf {
        return gguf::choose(top, |file| &file.path, quantisation);
    }
    // sentence-transformers keeps its modules in folders such as 1_Pooling.
    let has_modules = top.iter().any(|file| file.path == "modules.json");
    let is_module = |name: &str| match name.split_once('_') {
        Some((index, kind)) => has_modules && index.parse::<u8>().is_ok() && !kind.contains('.'),
        None => false,
    };
    let mut below = Vec::new();
    for folder in top.iter().filter(|file| file.path == "code" || is_module(&file.path)) {
        let folder = utf8_percent_encode(&folder.path, PATH);
        below.extend(choose(client.list(&format!("tree/{commit}/{folder}"))?));
    }
    Ok(choose(top).into_iter().chain(below).collect())
}

/// Takes out `config.json`, if that alone decides how these files are served.
pub fn take_plain_config(files: &mut Vec<HubFile>) -> Option<HubFile> {
    let has_a_say = |file: &HubFile| {
        let is_script = file.path.ends_with(".py")
            && !CLASS_FILES.iter().any(|start| file.path.starts_with(start));
        let ends = [".toml", ".properties", ".pt", ".pth", ".onnx", "modules.json"];
        is_script || file.path.contains('/') || ends.iter().any(|end| file.path.ends_with(end))
    };
    let index = files.iter().position(|file| file.path == "config.json")?;
    (!files.iter().any(has_a_say)).then(|| files.remove(index))
}

fn choose(mut files: Vec<HubFile>) -> Vec<HubFile> {
    let is_of = |file: &HubFile, (start, end): (&str, &str)| {
        file.path.rsplit('/').next().is_some_and(|name| name.starts_with(start))
            && file.path.ends_with(end)
    };
    let weights = WEIGHTS.into_iter().find(|&kind| files.iter().any(|file| is_of(file, kind)));
    let is_adapter = files.iter().any(|file| is_of(file, ADAPTER));
    let weights = weights.filter(|(start, _)| !(is_adapter && start.is_empty()));
    // An ONNX model's weights may be in a file whose name goes on from its own.
    let is_onnx = |file: &HubFile| weights.is_none() && !is_adapter && file.path.contains(".onnx");
    files.retain(|file| match file.path.strip_suffix(".index.json") {
        Some(indexed) => weights.is_some_and(|(_, end)| indexed.ends_with(end)),
        None => {
            let small = SMALL_FILES.iter().any(|end| file.path.ends_with(end));
            let is_weights = is_onnx(file) || weights.is_some_and(|kind| is_of(file, kind));
            small || is_weights || is_of(file, ADAPTER)
        }
    });
    files
}
