//! Which of a commit's files serving reads.

use berth_core::error::Result;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::client::Client;

const SMALL_FILES: [&str; 8] =
    [".py", ".model", ".spm", ".json", ".jinja", ".txt", ".toml", ".properties"];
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

pub fn files_to_serve(client: &Client, commit: &str) -> Result<Vec<HubFile>> {
    let top: Vec<HubFile> = client.list(&format!("tree/{commit}"))?;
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

fn choose(mut files: Vec<HubFile>) -> Vec<HubFile> {
    let is_of = |file: &HubFile, (start, end): (&str, &str)| {
        file.path.rsplit('/').next().is_some_and(|name| name.starts_with(start))
            && file.path.ends_with(end)
    };
    let weights = WEIGHTS.into_iter().find(|&kind| files.iter().any(|file| is_of(file, kind)));
    let is_adapter = files.iter().any(|file| is_of(file, ADAPTER));
    let weights = weights.filter(|(start, _)| !(is_adapter && start.is_empty()));
    files.retain(|file| match file.path.strip_suffix(".index.json") {
        Some(indexed) => weights.is_some_and(|(_, end)| indexed.ends_with(end)),
        None => {
            let small = SMALL_FILES.iter().any(|end| file.path.ends_with(end));
            small || is_of(file, ADAPTER) || weights.is_some_and(|kind| is_of(file, kind))
        }
    });
    files
}
