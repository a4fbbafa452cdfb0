//! TorchServe's archives, and stores of them.

use std::path::Path;

use berth_config::{
    Given, Origin,
    torchserve::{ServerConfig, read_model_config},
};
use berth_core::{
    error::{Error, Result},
    kind::ModelKind,
    path::confined,
    text,
};
use serde::Deserialize;

use super::{
    code::{Code, Dialect},
    found::{Found, Label, Version},
};

const MANIFEST: &str = "MAR-INF/MANIFEST.json";

#[derive(Deserialize)]
struct File {
    model: Manifest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    model_name: String,
    model_version: Option<String>,
    handler: String,
    serialized_file: Option<String>,
    model_file: Option<String>,
    requirements_file: Option<String>,
    config_file: Option<String>,
}

/// The model of an unpacked archive, if this is one.
pub fn find(folder: &Path) -> Result<Option<Found>> {
    let path = folder.join(MANIFEST);
    if !path.exists() {
        return Ok(None);
    }
    let bytes = std::fs::read(&path).map_err(|error| Error::io(&path, error))?;
    let File { model } = serde_json::from_str(&text::decode(&bytes)?)
        .map_err(|error| Error::bad_file(&path, error))?;
    let file = |name: &Option<String>| {
        let missing = |name: &String| {
            Error::bad_file(&path, format_args!("it names {name}, which the archive lacks"))
        };
        let inside = |name: &String| {
            confined(Path::new(name)).map(|name| folder.join(name)).filter(|path| path.exists())
        };
        name.as_ref().map(|name| inside(name).ok_or_else(|| missing(name))).transpose()
    };
    let mut given =
        file(&model.config_file)?.as_deref().map_or(Ok(Vec::new()), read_model_config)?;
    let script = file(&model.serialized_file)?.filter(|file| {
        model.model_file.is_none() && file.extension().is_some_and(|end| end == "pt")
    });
    let found = match script {
        Some(script)
            if model.handler == "image_classifier"
                && !folder.join("image_classifier.py").exists() =>
        {
            let steps = [
                ("task", "image-classification"),
                ("invocations-format", "pytorch"),
                ("image-resize", "256"),
                ("image-crop", "224"),
            ];
            for (name, value) in steps {
                let origin = Origin::Implied("the handler image_classifier");
                given.push(Given { name, value: value.into(), origin });
            }
            Found::of_file(script)
        }
        _ => {
            let code = Code {
                entry: model.handler,
                requirements: file(&model.requirements_file)?,
                ..Code::built_in(Dialect::TorchServe, folder, folder)
            };
            Found { code: Some(code), ..Found::new(ModelKind::Python, folder.to_owned()) }
        }
    };
    let version = model.model_version.as_deref().map(Version::new);
    let label = Label { name: model.model_name, version, is_fixed: false };
    Ok(Some(Found { given, label: Some(label), ..found }))
}

/// An archive's own settings beat the server's.
pub fn configure(found: &mut [Found], config: &ServerConfig) {
    let labels: Vec<Label> = found.iter().filter_map(|model| model.label.clone()).collect();
    for Found { label, given, code, .. } in found {
        let Some(Label { name, version, .. }) = label else { continue };
        let text = version.as_ref().map(|version| version.text.clone()).unwrap_or_default();
        given.extend(config.settings_for(name, &text));
        code.iter_mut().for_each(|code| code.options.extend(config.handler_options()));
        if config.is_default(name, &text)
            && labels.iter().any(|other| other.name == *name && other.version > *version)
        {
            tracing::warn!(
                "defaultVersion in {} has no effect: the highest version of {name} answers by default",
                config.path.display()
            );
        }
    }
}
