//! A folder of a Triton repository: a `config.pbtxt`, and a numbered folder for each version.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_codec::workflow::{Graph, INPUT, Reference, Step, Template};
use berth_config::triton::{Config, Ensemble};
use berth_core::{
    error::{Error, Result},
    kind::ModelKind,
    path::confined,
    ports::Ports,
};

use super::{
    folder::entries,
    found::{Found, Version},
};

const USUAL_FILES: [&str; 2] = ["model.pt", "model.onnx"];

/// `search` finds the models in a folder that is not laid out as Triton has it. With no policy,
/// every version is served, unless it `keeps_to_latest`.
pub fn find(
    config: Config,
    keeps_to_latest: bool,
    mut search: impl FnMut(&Path) -> Result<Vec<Found>>,
) -> Result<Vec<Found>> {
    let folder = config.path.with_file_name("");
    let ports = config.ports()?;
    let number = |name: String| Some((name.parse::<u64>().ok()?, folder.join(name)));
    let mut folders = Vec::from_iter(entries(&folder)?.into_iter().filter_map(number));
    folders.retain(|(_, path)| path.is_dir());
    folders.sort();
    let all = Vec::from_iter(folders.iter().map(|(number, _)| *number));
    let usual = all[if keeps_to_latest { all.len().saturating_sub(1) } else { 0 }..].to_vec();
    let chosen = config.versions_among(&all)?.unwrap_or(usual);
    folders.retain(|(number, _)| chosen.contains(number));

    let mut in_folder = |inner: &Path| match (&config.ensemble_scheduling, file_in(inner, &config)?)
    {
        (Some(ensemble), _) => {
            let graph =
                graph_of(ensemble, &ports).map_err(|why| Error::bad_file(&config.path, why))?;
            let graph = Some(Arc::new(graph));
            Ok(vec![Found { graph, ..Found::new(ModelKind::Workflow, folder.clone()) }])
        }
        (None, Some(file)) => {
            Ok(vec![Found { folders: vec![inner.into()], ..Found::of_file(file) }])
        }
        (None, None) => search(inner),
    };
    let mut found = if all.is_empty() { in_folder(&folder)? } else { Vec::new() };
    for (number, inner) in folders {
        let version = Some(Version::new(&number.to_string()));
        found.extend(
            in_folder(&inner)?.into_iter().map(|one| Found { version: version.clone(), ..one }),
        );
    }
    if found.is_empty() {
        let cause = "there is no version with a model.pt or a model.onnx";
        return Err(Error::bad_file(&config.path, cause));
    }
    if config.wants_any_gpu() && berth_engine::every_gpu()?.is_empty() {
        tracing::warn!("{} asks for KIND_GPU, and there is no GPU", config.path.display());
    }
    let config = Arc::new(config);
    for model in &mut found {
        // It is added again, with every folder that the search has passed.
        model.folders.retain(|own| *own != folder);
        model.weaker = if model.graph.is_none() { config.settings(&ports) } else { Vec::new() };
        model.ports = ports.clone();
        model.triton = Some(config.clone());
    }
    Ok(found)
}

fn file_in(folder: &Path, config: &Config) -> Result<Option<PathBuf>> {
    let name = &config.default_model_filename;
    if name.is_empty() || config.ensemble_scheduling.is_some() {
        return Ok(USUAL_FILES.iter().map(|name| folder.join(name)).find(|file| file.is_file()));
    }
    let file =
        confined(Path::new(name)).map(|name| folder.join(name)).filter(|file| file.is_file());
    let missing =
        || Error::bad_file(folder, format_args!("it lacks {name}, which its config names"));
    file.ok_or_else(missing).map(Some)
}

fn graph_of(ensemble: &Ensemble, ports: &Ports) -> Result<Graph, String> {
    // A model may be used twice.
    let name_of = |index: usize| format!("{}-{}", ensemble.step[index].model_name, index + 1);
    let source_of = |tensor: &str| {
        let produced = ensemble.step.iter().enumerate().find_map(|(index, step)| {
            let (own, _) = step.output_map.iter().find(|(_, known)| *known == tensor)?;
            Some((name_of(index), own.clone()))
        });
        let is_input = ports.inputs.iter().any(|port| port.spec.name == tensor);
        let (source, key) = produced
            .or(is_input.then(|| (INPUT.to_owned(), tensor.to_owned())))
            .ok_or(format!("{tensor} is neither an input of the ensemble nor a step's output"))?;
        Ok::<_, String>(Template::Reference(Reference { source, path: vec![key] }))
    };
    let mut steps = Vec::new();
    for (index, step) in ensemble.step.iter().enumerate() {
        let inputs =
            step.input_map.iter().map(|(own, tensor)| Ok((own.clone(), source_of(tensor)?)));
        steps.push(Step {
            name: name_of(index),
            model: step.model_name.clone(),
            version: (step.model_version > 0).then(|| step.model_version.to_string()),
            input: Template::Map(inputs.collect::<Result<_, String>>()?),
            uses_ports: true,
            adapter: None,
            when: None,
            content_type: None,
        });
    }
    let names = ports.outputs.iter().map(|port| &port.spec.name);
    let outputs = names.map(|name| Ok((name.clone(), source_of(name)?)));
    Graph::new(steps, Template::Map(outputs.collect::<Result<_, String>>()?))
}
