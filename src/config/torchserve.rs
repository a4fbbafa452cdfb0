//! TorchServe's settings: `config.properties`, and an archive's `model-config.yaml`.

use std::path::{Path, PathBuf};

use berth_core::error::{Error, Result};
use serde_json::{Map, Value};
use yaml_rust2::{Yaml, YamlLoader};

use crate::{
    Given, Origin, Properties,
    files::{read_text, warn_of_unused},
};

/// A key of a model's own, the setting that it gives, and the unit of its number. Strongest first.
const MODEL_KEYS: [(&str, &str, &str); 9] = [
    ("maxWorkers", "usual-workers", ""),
    ("minWorkers", "usual-workers", ""),
    ("batchSize", "max-batch-requests", ""),
    ("maxBatchDelay", "max-batch-delay", "ms"),
    ("responseTimeout", "worker-timeout", "s"),
    ("startupTimeout", "load-timeout", "s"),
    ("jobQueueSize", "max-queue", ""),
    ("clientTimeoutInMills", "request-timeout", "ms"),
    ("deviceType", "devices", ""),
];
const SERVER_KEYS: [(&str, &str, &str); 4] = [
    ("default_workers_per_model", "usual-workers", ""),
    ("default_response_timeout", "worker-timeout", "s"),
    ("default_startup_timeout", "load-timeout", "s"),
    ("job_queue_size", "max-queue", ""),
];
/// The worker reads these.
const HANDLER_KEYS: [&str; 2] = ["decode_input_request", "service_envelope"];
/// These are read below, or ask for what berth does anyway. Its ports come from its own flags.
const MET_ALREADY: [&str; 10] = [
    "load_models",
    "model_snapshot",
    "model_store",
    "models",
    "install_py_dep_per_model",
    "enable_envvars_config",
    "enable_metrics_api",
    "metrics_format",
    "metrics_mode",
    "disable_token_authorization",
];
/// A handler that needs one of these would answer wrongly without it.
const UNSUPPORTED: [&str; 3] = ["continuousBatching", "sequenceBatching", "parallelType"];

/// `value` gives a key's text.
fn translate(
    keys: &[(&str, &'static str, &str)],
    value: impl Fn(&str) -> Option<String>,
    file: &Path,
) -> Vec<Given> {
    let given = |&(key, name, unit): &(&str, &'static str, &str)| {
        // Zero is how it says no limit, and a GPU is used wherever there is one.
        let value = value(key)
            .filter(|value| (value != "0" || key == "maxBatchDelay") && value != "gpu")?;
        Some(Given { name, value: value + unit, origin: Origin::Key(key.into(), file.into()) })
    };
    keys.iter().filter_map(given).collect()
}

/// The settings in a call of the management API, from each parameter's value.
pub fn of_registration(value: impl Fn(&str) -> Option<String>) -> Vec<Given> {
    const PARAMETERS: [(&str, &str, &str); 6] = [
        ("min_worker", "usual-workers", ""),
        ("initial_workers", "usual-workers", ""),
        ("batch_size", "max-batch-requests", ""),
        ("max_batch_delay", "max-batch-delay", "ms"),
        ("response_timeout", "worker-timeout", "s"),
        ("startup_timeout", "load-timeout", "s"),
    ];
    translate(&PARAMETERS, value, Path::new("the request"))
}

pub fn read_model_config(path: &Path) -> Result<Vec<Given>> {
    let documents = YamlLoader::load_from_str(&read_text(path)?);
    let documents = documents.map_err(|error| Error::bad_file(path, error))?;
    let config = documents.into_iter().next().unwrap_or(Yaml::Null);
    let value = |key: &str| match &config[key] {
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Boolean(true) => Some("true".to_owned()),
        _ => None,
    };
    let is_set = |key: &&str| value(key).is_some_and(|value| !["", "none"].contains(&&*value));
    if let Some(key) = UNSUPPORTED.into_iter().find(is_set) {
        return Err(Error::bad_file(path, format_args!("{key} is not supported")));
    }
    let mut given = translate(&MODEL_KEYS, value, path);
    let ids = config["deviceIds"].as_vec().into_iter().flatten().filter_map(Yaml::as_i64);
    let value = Vec::from_iter(ids.map(|id| format!("cuda:{id}"))).join(",");
    let origin = Origin::Key("deviceIds".into(), path.into());
    given.push(Given { name: "devices", value, origin });
    Ok(given)
}

/// What TorchServe's own command line has said.
#[derive(Debug, Default)]
pub struct Launch {
    pub config: Option<PathBuf>,
    /// As `load_models` has them.
    pub models: Option<String>,
    /// The source is its `--model-store`, of which only what is listed is loaded.
    pub names_store: bool,
}

/// A `config.properties`, which KServe keeps in `config/`.
pub struct ServerConfig {
    pub path: PathBuf,
    properties: Properties,
    /// From names to versions to their settings.
    models: Map<String, Value>,
    to_load: Option<String>,
    is_snapshot: bool,
}

/// An archive that is to be served.
pub struct Listed {
    pub file: String,
    pub name: Option<String>,
}

impl ServerConfig {
    pub fn read(folder: &Path, launch: &Launch) -> Result<Option<Self>> {
        if let Some(path) = &launch.config {
            path.metadata().map_err(|error| Error::io(path, error))?;
        }
        let paths = ["config.properties", "config/config.properties"].map(|name| folder.join(name));
        let path = launch.config.clone().or(paths.into_iter().find(|path| path.exists()));
        let in_flag = launch.models.as_ref().map(|_| "--models".into());
        let Some(path) = path.or(in_flag) else { return Ok(None) };
        let properties = Properties::read(&path)?;
        let to_load = launch.models.as_deref().or(properties.get("load_models")).map(String::from);
        let parse = |key: &str| {
            let parsed =
                properties.get(key).map(serde_json::from_str::<Map<String, Value>>).transpose();
            parsed.map_err(|error| {
                Error::bad_file(&path, format_args!("{key} is not a JSON object: {error}"))
            })
        };
        let snapshot = parse("model_snapshot")?
            .and_then(|mut snapshot| snapshot.remove("models"))
            .and_then(|models| serde_json::from_value(models).ok());
        let is_known = |key: &str| {
            key.ends_with("_address")
                || key.ends_with("_port")
                || SERVER_KEYS.iter().any(|(known, ..)| *known == key)
                || HANDLER_KEYS.contains(&key)
                || MET_ALREADY.contains(&key)
        };
        let keys = properties.all().map(|(key, _)| key);
        warn_of_unused(&path, &Vec::from_iter(keys.filter(|key| !is_known(&key.to_lowercase()))));
        let is_snapshot = snapshot.is_some() && launch.models.is_none();
        let models = snapshot.or(parse("models")?).unwrap_or_default();
        Ok(Some(Self { path, properties, models, to_load, is_snapshot }))
    }

    pub fn lists_models(&self) -> bool {
        self.is_snapshot || self.to_load.is_some()
    }

    /// The folder with the archives. The file's own path is for another machine.
    pub fn store(&self, folder: &Path) -> PathBuf {
        let path = self.properties.get("model_store");
        let names = path.and_then(|path| Path::new(path).file_name()?.to_str()).into_iter();
        let mut stores = names.chain(["model-store", "model_store"]).map(|name| folder.join(name));
        stores.find(|store| store.is_dir()).unwrap_or(folder.to_owned())
    }

    /// `None` for all that the store has.
    pub fn listed(&self) -> Option<Vec<Listed>> {
        if self.is_snapshot {
            let versions = self.models.iter().flat_map(|(name, versions)| {
                versions.as_object().into_iter().flatten().map(move |(_, keys)| (name, keys))
            });
            let listed = |(name, keys): (&String, &Value)| Listed {
                file: keys["marName"].as_str().map_or(format!("{name}.mar"), str::to_owned),
                name: Some(name.clone()),
            };
            return Some(versions.map(listed).collect());
        }
        let names = self.to_load.as_ref()?;
        if ["all", "standalone"].contains(&names.to_lowercase().as_str()) {
            return None;
        }
        let listed = |entry: &str| match entry.split_once('=') {
            Some((name, file)) => {
                Listed { file: file.trim().into(), name: Some(name.trim().into()) }
            }
            None => Listed { file: entry.trim().into(), name: None },
        };
        Some(names.split(',').map(listed).collect())
    }

    pub fn settings_for(&self, name: &str, version: &str) -> Vec<Given> {
        let versions = self.models.get(name).and_then(Value::as_object);
        let keys = versions
            .and_then(|all| all.get(version).or(all.values().next().filter(|_| all.len() == 1)));
        let value = |key: &str| {
            keys?
                .get(key)
                .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        };
        let general =
            translate(&SERVER_KEYS, |key| self.properties.get(key).map(str::to_owned), &self.path);
        [translate(&MODEL_KEYS, value, &self.path), general].concat()
    }

    pub fn is_default(&self, name: &str, version: &str) -> bool {
        self.models.get(name).is_some_and(|versions| versions[version]["defaultVersion"] == true)
    }

    pub fn handler_options(&self) -> impl Iterator<Item = (String, String)> {
        HANDLER_KEYS
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), self.properties.get(key)?.to_owned())))
    }
}
