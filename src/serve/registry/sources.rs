//! The sources that may be loaded at run time.

use berth_config::Settings;
use berth_core::error::{Error, Kind, Result, quoted};
use berth_store::{local_path, plain_link};

use super::folder::resolved;

/// Returns the source with its links resolved, so that they cannot be turned elsewhere later.
pub fn confine<'a>(
    source: &str,
    settings: &'a Settings,
    more: impl Iterator<Item = &'a String>,
) -> Result<String> {
    let platform_folders = [settings.platform.base_folder(), "/mnt/models".into()]
        .map(|folder| folder.display().to_string());
    let given: Vec<_> = more
        .chain(&settings.model_dir)
        .chain(&settings.more_sources)
        .chain(&settings.allowed_sources)
        .collect();
    if let Some(inside) = within(source, given.into_iter().chain(&platform_folders)) {
        return Ok(inside);
    }
    let source = quoted(source);
    let message =
        format!("{source} is outside the sources that may be loaded; --allow-source adds one");
    Err(Error::new(Kind::Forbidden, message))
}

/// The source with its links resolved, if it is under one of the roots.
pub fn within<'a>(source: &str, mut roots: impl Iterator<Item = &'a String>) -> Option<String> {
    let Some(path) = local_path(source) else {
        return roots.any(|root| is_under(source, root)).then(|| source.to_owned());
    };
    let path = resolved(path)?;
    let mut roots = roots.filter_map(|root| resolved(local_path(root)?));
    roots.any(|root| path.starts_with(root)).then(|| path.display().to_string())
}

/// For a request's image or recording. Returns it as it is to be fetched.
pub fn confine_link(link: &str, settings: &Settings) -> Result<String> {
    let is_allowed =
        |link: &String| settings.allowed_sources.iter().any(|root| is_under(link, root));
    plain_link(link).filter(is_allowed).ok_or_else(|| {
        Error::bad_input("berth fetches no URLs that --allow-source does not cover; send the file itself, or its base64")
    })
}

fn is_under(url: &str, root: &str) -> bool {
    let Some(rest) = url.strip_prefix(root.strip_suffix('/').unwrap_or(root)) else { return false };
    let is_revision = rest.starts_with(['@', ':']) && root.starts_with("hf://");
    (rest.is_empty() || rest.starts_with('/') || is_revision)
        && !url.split('/').any(|step| step == "..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_must_be_under_an_allowed_one() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().display();
        std::fs::create_dir(format!("{root}/models")).unwrap();
        std::os::unix::fs::symlink(&folder, format!("{root}/models/link")).unwrap();
        let allowed = "--allow-source=s3://bucket/models --allow-source=hf://org/name";
        let line = format!("berth {root}/models {allowed} --threads=1 --shutdown-delay=1s");
        let arguments = line.split(' ').map(String::from);
        let layers = berth_config::parse_arguments(arguments, &Default::default()).layers;
        let settings = Settings::read(layers, Default::default()).unwrap();
        for (start, inside, outside) in [
            (&*format!("{root}/models"), "/not/yet", &["2", "/../a", "/a/../../b", "/link/a"][..]),
            ("s3://bucket/models", "/a", &["2", "/../a", "@v2"][..]),
            ("hf://org/name", "@v2", &["2"][..]),
        ] {
            let confine = |end: &str| confine(&format!("{start}{end}"), &settings, [].iter());
            confine(inside).unwrap();
            for &end in outside {
                assert_eq!(confine(end).unwrap_err().kind, Kind::Forbidden, "{start}{end}");
            }
        }
    }
}
