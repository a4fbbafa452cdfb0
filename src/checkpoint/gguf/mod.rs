//! A GGUF file as the config and the tensors that transformers would have, so that families,
//! shards and adapters need not know of it.

mod architecture;
mod architectures;
mod config;
mod file;
mod tensors;

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use berth_core::error::Result;
use file::File;

use crate::{json_file::JsonFile, weights::Tensors};

pub struct Gguf {
    pub metadata: JsonFile,
    pub config: JsonFile,
    pub generation: JsonFile,
    pub tensors: Tensors,
}

fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Ollama's and the Hub's caches name such a file by its hash.
pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    let mut read = || std::fs::File::open(path)?.read_exact(&mut start);
    path.is_file() && (has_extension(path) || (read().is_ok() && start == *b"GGUF"))
}

/// Whether a file of this name is a model's only one, or its first.
pub fn starts_a_model(name: &str) -> bool {
    let is_later = name.rsplit_once("-of-").is_some_and(|(start, _)| {
        start
            .rsplit('-')
            .next()
            .and_then(|number| number.parse().ok())
            .is_some_and(|number: u32| number > 1)
    });
    has_extension(Path::new(name)) && !is_later && !name.contains("mmproj")
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let File { metadata, tensors: mut entries } = File::map(path)?;
        let parts = later_parts(&metadata)?;
        let architecture = architectures::of(&metadata)?;
        for part in parts {
            entries.extend(File::map(&part)?.tensors);
        }
        let mut tensors = tensors::map(entries, path)?;
        let mut config = config::of_model(&metadata, architecture, &mut tensors)?;
        (architecture.restore)(&mut config, &mut tensors)?;
        let renamed =
            tensors.by_name.into_iter().map(|(name, tensor)| (architecture.rename(&name), tensor));
        tensors.by_name = renamed.collect();
        Ok(Self { generation: config::of_generation(&metadata), metadata, config, tensors })
    }
}

fn later_parts(metadata: &JsonFile) -> Result<Vec<PathBuf>> {
    let count @ 2.. = metadata.or("split.count", 0_u16)? else { return Ok(Vec::new()) };
    let ending = |number: u16| format!("-{number:05}-of-{count:05}.gguf");
    let path = metadata.path.to_string_lossy();
    let start = path.strip_suffix(&ending(1)).ok_or_else(|| {
        metadata
            .refuse(format_args!("it is one of {count} parts"))
            .advise(format!("serve the one whose name ends in {}", ending(1)))
    })?;
    Ok((2..=count).map(|number| format!("{start}{}", ending(number)).into()).collect())
}
