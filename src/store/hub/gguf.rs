//! A repository of GGUF files has one model in many quantisations, of which a source names one.

use std::path::{Path, PathBuf};

use berth_core::{
    bad_input,
    error::{Result, listed},
};

/// Such as `Q4_K_M`, `IQ4_XS` or `BF16`.
pub fn is_quantisation(text: &str) -> bool {
    let kind = text.to_uppercase();
    let bits =
        ["UD-Q", "UD-IQ", "IQ", "Q", "BF", "F"].iter().find_map(|start| kind.strip_prefix(start));
    bits.is_some_and(|bits| bits.starts_with(|first: char| first.is_ascii_digit()))
}

/// What a model's file has at the end of its name, before the number of any part.
fn quantisation_of(path: &str) -> Option<&str> {
    let name = path.strip_suffix(".gguf").filter(|name| !name.contains("mmproj"))?;
    let name = name
        .rsplit_once("-of-")
        .and_then(|(start, _)| start.rsplit_once('-'))
        .map_or(name, |(start, _)| start);
    let starts = name.rmatch_indices(['-', '.', '_', '/']).map(|(at, _)| at + 1).chain([0]);
    Some(
        starts
            .map(|start| &name[start..])
            .take_while(|end| !end.contains(['.', '/']))
            .filter(|end| is_quantisation(end))
            .last()
            .unwrap_or(name),
    )
}

fn is_of(path: &str, wanted: &str) -> bool {
    quantisation_of(path).is_some_and(|own| own.eq_ignore_ascii_case(wanted))
}

/// Unless there is only one, it must be named. With no such files, there are none to choose.
pub fn choose<F>(mut files: Vec<F>, path: fn(&F) -> &str, wanted: Option<&str>) -> Result<Vec<F>> {
    let mut kinds = Vec::from_iter(
        files.iter().filter_map(|file| Some(quantisation_of(path(file))?.to_owned())),
    );
    kinds.sort();
    kinds.dedup();
    let choice = match (wanted, &kinds[..]) {
        (None, []) => return Ok(Vec::new()),
        (None, [only]) => only,
        (Some(wanted), _) if kinds.iter().any(|kind| kind.eq_ignore_ascii_case(wanted)) => wanted,
        (Some(wanted), []) => return Err(bad_input!("it has no GGUF file, so none in {wanted}")),
        _ => {
            return Err(bad_input!("its GGUF files are in {}", listed(&kinds))
                .advise("name one, as in hf://org/name:Q4_K_M"));
        }
    };
    files.retain(|file| is_of(path(file), choice));
    Ok(files)
}

/// The file, or its first part, in a copy that may have others too.
pub fn file_in(folder: &Path, wanted: &str) -> Option<PathBuf> {
    let entries = [folder.to_owned(), folder.join(wanted)]
        .into_iter()
        .flat_map(std::fs::read_dir)
        .flatten()
        .flatten();
    entries
        .filter(|entry| is_of(&entry.file_name().to_string_lossy(), wanted))
        .map(|entry| entry.path())
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_quantisation() {
        for (path, wanted) in [
            ("Qwen3-8B-Q4_K_M.gguf", Some("Q4_K_M")),
            ("llama-2-7b.Q8_0.gguf", Some("Q8_0")),
            ("smollm2-360m-instruct-q8_0.gguf", Some("q8_0")),
            ("Qwen3-8B-UD-Q4_K_XL.gguf", Some("UD-Q4_K_XL")),
            ("BF16/gemma-BF16-00002-of-00003.gguf", Some("BF16")),
            ("model.gguf", Some("model")),
            ("mmproj-F16.gguf", None),
            ("README.md", None),
        ] {
            assert_eq!(quantisation_of(path), wanted);
        }
    }
}
