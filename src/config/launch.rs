//! What the launch line says of the models: their sources and their names.

use std::path::{Path, PathBuf};

use berth_core::error::{Result, listed};

use crate::{
    Layers, Like, Origin, Platform, Properties,
    servers::{self, SERVERS},
    values::{self, Parsed},
};

pub fn like(text: &str) -> Parsed<Like> {
    let server = servers::named(text).map(|server| server.like);
    server.ok_or_else(|| format!("give one of {}", listed(SERVERS.map(|server| server.name))))
}

/// Returns the sources, and tells `platform` the rest.
pub fn read(layers: &Layers, platform: &mut Platform) -> Result<Vec<String>> {
    platform.like = layers.optional("like", like)?;
    platform.launched_weights = layers.optional("weights", values::text)?;
    platform.launched_revision = layers.optional("revision", values::text)?;
    if matches!(layers.origin_of("weights"), Some(Origin::Argument(_))) {
        platform.forget_weights();
    }
    let models = layers.every("torchserve-models", values::text)?;
    platform.torchserve.models = (!models.is_empty()).then(|| models.join(","));
    platform.torchserve.config =
        layers.optional("torchserve-config", values::text)?.map(PathBuf::from);
    platform.torchserve.names_store = layers.is_on("torchserve-store")?;

    let mut sources = Vec::from_iter(layers.optional("model-dir", values::text)?);
    sources.extend(layers.every("source", values::text)?);
    if let Some(config) = platform.torchserve.config.as_ref().filter(|_| sources.is_empty()) {
        sources.extend(Properties::read(config)?.get("model_store").map(String::from));
        platform.torchserve.names_store = !sources.is_empty();
    }
    // vLLM takes a Hub id as it is.
    if let ([sole], Some(Like::Vllm)) = (&sources[..], platform.like)
        && !sole.contains("://")
        && !Path::new(sole).exists()
        && !sole.starts_with(['/', '.'])
    {
        platform.forget_weights();
        platform.launched_weights = sources.pop();
    }
    Ok(sources)
}

/// Some servers name a model after its source, unless they are told otherwise.
pub fn served_names(
    layers: &Layers,
    platform: &Platform,
    source: Option<&str>,
) -> Result<Vec<String>> {
    let mut names = layers.every("served-name", values::text)?;
    let names_after_source = matches!(platform.like, Some(Like::Vllm | Like::Tgi | Like::Tei));
    let is_named = matches!(layers.origin_of("model-name"), Some(Origin::Flag(_)));
    if names.is_empty() && names_after_source && !is_named && !layers.is_given("source") {
        let source = platform.weights_source().or(source);
        names.extend(source.map(|source| source.trim_start_matches("hf://").to_owned()));
    }
    Ok(names)
}

pub fn start_with(layers: &Layers) -> Result<Option<Vec<String>>> {
    let names = layers.every("load-model", values::text)?;
    let is_chosen = !names.is_empty() || layers.is_on("starts-empty")?;
    Ok(Some(names).filter(|names| is_chosen && !names.iter().any(|name| name == "*")))
}
