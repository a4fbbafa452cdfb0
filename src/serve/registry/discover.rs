//! Finds the models, and their versions, in a folder.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_checkpoint::adapter;
use berth_codec::workflow::Graph;
use berth_config::{
    Like, MODEL_FILE, PROPERTIES_FILE, Platform, Properties, read_graph, read_weights,
    torchserve::{Launch, Listed, ServerConfig},
    triton::{CONFIG_FILE, Config},
};
use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed},
    kind::ModelKind,
};
use berth_runtime::python::absolute;
use berth_store::{
    Check, Store, archive_names, archive_stem, is_model_name, is_repository_name, local_path,
};

use super::{
    code::{self, Code, Dialect},
    files,
    folder::{NOT_MODELS, entries, is_archive, is_same_file, resolved},
    found::{Found, Version},
    hooks, torchserve, triton,
};

/// Enough for an archive of a whole path. It also ends loops of links and of archives.
const MAX_DEPTH: usize = 8;

/// Refuses a source that a model's files may not point to.
pub type Guard<'a> = &'a dyn Fn(&str) -> Result<()>;

pub struct Search<'a> {
    pub platform: &'a Platform,
    pub store: &'a mut Store,
    /// Where the platform says that the weights are.
    pub weights: Option<&'a str>,
    /// The one subfolder or archive of the source to look in.
    pub only: Option<&'a str>,
    pub guard: Guard<'a>,
    /// For a checkpoint on the Hub, unless the server's settings may have transformers run it.
    pub check: Option<Check>,
    /// Where the source is, once it has been fetched. Its files may point anywhere within it.
    pub root: Option<PathBuf>,
}

impl Search<'_> {
    /// With no `source`, there must be `weights`.
    pub fn run(&mut self, source: Option<&str>) -> Result<Vec<Found>> {
        let archives: Vec<String> = self.only.into_iter().flat_map(archive_names).collect();
        let needed = archives.iter().map(String::as_str).chain(self.only);
        let needed: Vec<_> =
            needed.chain([MODEL_FILE, PROPERTIES_FILE, "code", "adapters"]).collect();
        let needed = self.only.map(|_| &needed[..]);
        let path = source
            .map(|source| self.store.fetch_checked(source, needed, self.check))
            .transpose()?;
        self.root.clone_from(&path);
        let mut found = match (path, self.weights) {
            (Some(path), weights) if path.is_dir() || is_archive(&path) => {
                self.search(&path, weights, 0)?
            }
            (_, Some(weights)) => self.follow(weights, None, Path::new("."), 0)?,
            (Some(file), None) => {
                let beside = [MODEL_FILE, "inference.py", "code"];
                for name in beside.into_iter().filter(|name| file.with_file_name(name).exists()) {
                    tracing::warn!(
                        "the {name} beside {} applies only when its folder is served",
                        file.display()
                    );
                }
                vec![files::model_in(file)?]
            }
            (None, None) => Vec::new(),
        };
        for model in &mut found {
            if source.is_some_and(|source| source.starts_with("hf://")) {
                model.mark_as_from_hub();
            }
            let labelled = model.label.as_ref().and_then(|label| label.version.clone());
            model.version = model.version.take().or(labelled);
        }
        let dialects = found.iter().filter_map(|model| Some(model.code.as_ref()?.dialect));
        code::report_missing(self.platform, &Vec::from_iter(dialects))?;
        Ok(found)
    }

    /// `weights` is a URL, a Hub id, or a path from `folder` or from here.
    fn source_of(&self, weights: &str, revision: Option<&str>, folder: &Path) -> Result<String> {
        let revision = revision.or(self.platform.revision()).unwrap_or("main");
        let source = match local_weights(weights, folder) {
            Some(path) => path.display().to_string(),
            None if is_model_name(weights) => format!("hf://{weights}@{revision}"),
            None => weights.to_owned(),
        };
        let path = local_path(&source).and_then(resolved);
        let mut roots = self.root.as_deref().into_iter().chain([folder]).filter_map(resolved);
        if !path.is_some_and(|path| roots.any(|root| path.starts_with(root))) {
            (self.guard)(&source)?;
        }
        tracing::info!("the weights come from {source}");
        Ok(source)
    }

    /// The folder's code, with the weights that it is to load.
    fn with_weights(
        &mut self,
        mut code: Code,
        weights: Option<&str>,
        revision: Option<&str>,
    ) -> Result<Found> {
        let mut file = code.folder.clone();
        let source = weights.map(|weights| self.source_of(weights, revision, &file)).transpose()?;
        match weights.zip(source.as_ref()) {
            // A DJL handler fetches a Hub id itself.
            Some((id, _))
                if code.dialect == Dialect::Djl
                    && is_repository_name(id)
                    && local_weights(id, &file).is_none() =>
            {
                code.options.insert("model_id".into(), id.to_owned());
            }
            Some((weights, source)) => {
                let fetched = self.store.fetch(source, None);
                let fetched = fetched.and_then(|path| {
                    if is_archive(&path) { self.store.unpack(&path) } else { Ok(path) }
                });
                let path = fetched.map_err(|error| {
                    error.under(format!("cannot load the weights from {weights}"))
                })?;
                file = if path.is_dir() { path } else { path.with_file_name("") };
                code.options.insert("model_id".into(), absolute(&file).display().to_string());
            }
            None => {}
        }
        Ok(Found {
            code: Some(code),
            followed: Vec::from_iter(source),
            ..Found::new(ModelKind::Python, file)
        })
    }

    /// The models in `weights`.
    fn follow(
        &mut self,
        weights: &str,
        revision: Option<&str>,
        folder: &Path,
        depth: usize,
    ) -> Result<Vec<Found>> {
        let source = self.source_of(weights, revision, folder)?;
        let has_settings =
            [MODEL_FILE, PROPERTIES_FILE].iter().any(|name| folder.join(name).exists());
        let check = self.check.filter(|_| !has_settings && depth == 0);
        let found = match self.store.fetch_checked(&source, None, check) {
            Ok(path) if path.is_dir() || is_archive(&path) => self.search(&path, None, depth + 1),
            file => file.and_then(files::model_in).map(|found| vec![found]),
        };
        let mut found = found
            .map_err(|error| error.under(format!("cannot load the weights from {weights}")))?;
        if found.is_empty() {
            bail!("there is no model in {weights}");
        }
        for model in &mut found {
            model.alias = Some(weights.to_owned());
            model.followed.push(source.clone());
            if source.starts_with("hf://") {
                model.mark_as_from_hub();
            }
            // A sole model's steps would be taken for those of the folder that points to it.
            model.steps.retain(|_| model.name.is_some());
        }
        Ok(found)
    }

    /// `weights` is where the platform says that this folder's weights are.
    fn search(&mut self, path: &Path, weights: Option<&str>, depth: usize) -> Result<Vec<Found>> {
        if depth > MAX_DEPTH {
            return Ok(Vec::new());
        }
        let folder = if path.is_dir() { path.to_owned() } else { self.store.unpack(path)? };
        let properties = Properties::read(&folder.join(PROPERTIES_FILE))?;
        let is_here = |weights: &&str| {
            local_weights(weights, &folder).is_some_and(|path| is_same_file(&path, &folder))
        };
        let in_model_file = read_weights(&folder)?;
        let weights = properties.get("option.model_id").or(weights).or(in_model_file.as_deref());
        let weights = weights.filter(|weights| !is_here(weights));
        let revision = properties.get("option.revision");
        let is_adapter = folder.join(adapter::CONFIG_FILE).exists();
        let kind = berth_checkpoint::kind_in(&folder).filter(|_| !folder.join("model.pt").exists());

        let is_elsewhere = weights.is_some() || (is_adapter && kind.is_none());
        let archive = torchserve::find(&folder)?;
        let launch = if depth == 0 { &self.platform.torchserve } else { &Launch::default() };
        let config = ServerConfig::read(&folder, launch)?;
        let code =
            if archive.is_none() { code::find(&folder, self.platform, &properties)? } else { None };
        // Its code loads the adapter, if that is what the folder holds.
        let is_adapter = is_adapter && archive.is_none() && code.is_none();
        let has_code = archive.is_some() || code.is_some();
        let hooks = hooks::find(&folder, self.platform).filter(|_| !has_code && !is_adapter);
        let mut found = match weights {
            _ if let Some(archive) = archive => vec![archive],
            _ if let Some(code) = code => vec![self.with_weights(code, weights, revision)?],
            Some(weights) => self.follow(weights, revision, &folder, depth)?,
            None if let Some(kind) = kind => vec![Found::new(kind, folder.clone())],
            None if is_adapter => self.find_base(&folder, depth)?,
            None if let Some(config) = &config
                && let Some(found) = self.search_store(&folder, config, depth)? =>
            {
                found
            }
            None if folder.join(CONFIG_FILE).is_file() => {
                let config = Config::read(&folder.join(CONFIG_FILE))?;
                let keeps_to_latest = self.platform.like == Some(Like::Triton);
                triton::find(config, keeps_to_latest, |inner| match inner == folder.as_path() {
                    true => self.search_entries(inner, depth),
                    false => self.search(inner, None, depth + 1),
                })?
            }
            None => self.search_entries(&folder, depth)?,
        };
        config.iter().for_each(|config| torchserve::configure(&mut found, config));
        if !found.is_empty()
            && !has_code
            && !is_adapter
            && hooks.is_none()
            && self.platform.hook_variable.is_none()
        {
            code::warn_of_scripts(&folder, code::USUAL_PROGRAM);
        }
        for model in &mut found {
            if is_elsewhere || model.hooks.is_none() {
                model.hooks = hooks.clone().or(model.hooks.take());
            }
            // A folder that points to weights is stronger than theirs; one that holds them is weaker.
            let position = if is_elsewhere { 0 } else { model.folders.len() };
            model.folders.insert(position, folder.clone());
            // The base's name must not get the adapter's answers.
            model.alias.take_if(|_| is_adapter);
            if is_adapter && model.default_adapter.replace(folder.clone()).is_some() {
                let error =
                    Error::bad_file(&folder, "the base of this adapter is itself an adapter");
                return Err(error.advise("merge that one into its own base with PEFT"));
            }
        }
        Ok(found)
    }

    fn find_base(&mut self, folder: &Path, depth: usize) -> Result<Vec<Found>> {
        let found = match adapter::recorded_base(folder)? {
            Some((base, revision)) => self.follow(&base, Some(&revision), folder, depth),
            None => Err(bad_input!("it records no base_model_name_or_path")),
        };
        let shown = folder.display();
        found.map_err(|error| {
            error
                .under(format!("{shown} is an adapter, and its base cannot be found"))
                .advise(format!("name the base yourself: berth serve BASE --adapter NAME={shown}"))
        })
    }

    /// `None` if the folder has no archives.
    fn search_store(
        &mut self,
        folder: &Path,
        config: &ServerConfig,
        depth: usize,
    ) -> Result<Option<Vec<Found>>> {
        let store = config.store(folder);
        let archives = entries(&store)?.into_iter().filter(|name| name.ends_with(".mar"));
        let all = archives.map(|file| Listed { file, name: None }).collect();
        let mut found = Vec::new();
        for Listed { file, name } in config.listed().unwrap_or(all) {
            let path = store.join(Path::new(&file).file_name().unwrap_or_default());
            if !path.exists() {
                let problem = format!("it lists {file}, which is not in {}", store.display());
                return Err(Error::bad_file(&config.path, problem));
            }
            for mut model in self.search(&path, None, depth + 1)? {
                if let (Some(label), Some(name)) = (&mut model.label, &name) {
                    label.name = name.clone();
                    label.is_fixed = true;
                }
                found.push(model);
            }
        }
        let are_several = found.len() > 1;
        found.iter_mut().filter(|_| are_several).for_each(Found::name_after_label);
        Ok((!found.is_empty()).then_some(found))
    }

    fn search_entries(&mut self, folder: &Path, depth: usize) -> Result<Vec<Found>> {
        let mut names = entries(folder)?;
        if let Some(only) = self.only.filter(|_| depth == 0) {
            names.retain(|name| name == only || archive_stem(name) == Some(only));
        }
        let names = names.iter().map(String::as_str).filter(|name| !NOT_MODELS.contains(name));
        let (subfolders, files): (Vec<&str>, Vec<&str>) =
            names.partition(|name| folder.join(name).is_dir());
        if let Some(file) = files::choose_torch(folder, &files)? {
            return Ok(vec![Found::of_file(file)]);
        }
        let graph = Graph::read(read_graph(folder)?);
        if let Some(graph) = graph.map_err(|why| Error::bad_file(&folder.join(MODEL_FILE), why))? {
            let graph = Some(Arc::new(graph));
            return Ok(vec![Found { graph, ..Found::new(ModelKind::Workflow, folder.to_owned()) }]);
        }
        if let Some(file) = files::choose_other(folder, &files)? {
            return Ok(vec![files::model_in(file)?]);
        }
        let found =
            self.search_each(folder, subfolders.into_iter().map(|name| (name, name)), depth)?;
        if !found.is_empty() {
            return Ok(found);
        }
        let archives = files.iter().filter_map(|name| Some((*name, archive_stem(name)?)));
        let found = self.search_each(folder, archives, depth)?;
        let workflow = files.iter().find(|name| name.ends_with(".war"));
        match workflow.map(|name| files::refuse_workflow(&folder.join(name))) {
            Some(error) if found.is_empty() && depth == 0 => return Err(error),
            Some(error) => tracing::warn!("{error}"),
            None => {}
        }
        if !found.is_empty() {
            return Ok(found);
        }
        let file = files::choose_tabular(folder, &files, depth == 0)?;
        file.map(files::model_in).into_iter().collect()
    }

    /// `children` are entries of `folder`, each with the name that it gives its model.
    fn search_each<'n>(
        &mut self,
        folder: &Path,
        children: impl Iterator<Item = (&'n str, &'n str)>,
        depth: usize,
    ) -> Result<Vec<Found>> {
        let mut groups = Vec::new();
        let mut without_model = Vec::new();
        for (entry, name) in children {
            match self.search(&folder.join(entry), None, depth + 1)? {
                found if found.is_empty() => without_model.push(entry),
                found => groups.push((name, entry.ends_with(".mar"), found)),
            }
        }
        if !groups.is_empty() && !without_model.is_empty() {
            let names = listed(without_model);
            tracing::warn!(
                "these hold no model, and are left out of {}: {names}",
                folder.display()
            );
        }
        let are_several = groups.len() > 1;
        let mut all = Vec::new();
        for (name, is_labelled, group) in groups {
            let version = name.parse::<u64>().ok().map(|number| Version::new(&number.to_string()));
            for mut found in group {
                if is_labelled && are_several {
                    found.name_after_label();
                }
                if version.is_some() && found.version.is_none() {
                    found.version = version.clone();
                } else {
                    found.steps.insert(0, name.to_owned());
                    found.name = found.name.or(are_several.then(|| name.to_owned()));
                }
                all.push(found);
            }
        }
        Ok(all)
    }
}

fn local_weights(weights: &str, folder: &Path) -> Option<PathBuf> {
    let paths = [folder.join(weights), weights.into(), folder.join("..").join(weights)];
    paths.into_iter().find(|path| path.exists())
}
