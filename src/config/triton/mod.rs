//! Triton's `config.pbtxt`.

mod refusals;
mod schema;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use berth_core::{
    bad_input,
    error::{Error, Place, Result},
    path::confined,
    ports::{Port, Ports},
    tensor::TensorSpec,
};
pub use schema::{to_protobuf, with_defaults};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Given, Origin,
    files::{read_text, warn_of_unused},
};

pub const CONFIG_FILE: &str = "config.pbtxt";

#[derive(Deserialize)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    /// All of it, as Triton's API gives it.
    #[serde(skip)]
    pub json: Value,
    pub name: String,
    pub default_model_filename: String,
    pub ensemble_scheduling: Option<Ensemble>,
    max_batch_size: usize,
    input: Vec<Tensor>,
    output: Vec<Tensor>,
    instance_group: Vec<InstanceGroup>,
}

#[derive(Deserialize)]
struct Tensor {
    name: String,
    data_type: String,
    dims: Vec<i64>,
    reshape: Option<Reshape>,
    #[serde(default)]
    label_filename: String,
}

#[derive(Deserialize)]
struct Reshape {
    shape: Vec<i64>,
}

#[derive(Deserialize)]
struct InstanceGroup {
    kind: String,
    gpus: Vec<i32>,
    passive: bool,
}

#[derive(Deserialize)]
pub struct Ensemble {
    pub step: Vec<EnsembleStep>,
}

/// Each map goes from the model's name for a tensor to the ensemble's.
#[derive(Deserialize)]
pub struct EnsembleStep {
    pub model_name: String,
    /// The highest, unless it is above zero.
    pub model_version: i64,
    pub input_map: BTreeMap<String, String>,
    pub output_map: BTreeMap<String, String>,
}

pub(crate) fn is_origin(origin: &Origin) -> bool {
    matches!(origin, Origin::Key(_, file) if file.ends_with(CONFIG_FILE))
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let json = schema::text_to_json(&read_text(path)?);
        let json = json.map_err(|cause| Error::bad_file(path, cause))?;
        refusals::check(&json).map_err(|error| error.at(Place::File(path.to_owned())))?;
        warn_of_unused(path, &refusals::unused(&json));
        let config = Self::deserialize(&json).map_err(|error| Error::bad_file(path, error))?;
        Ok(Self { path: path.to_owned(), json, ..config })
    }

    /// Of the versions that there are, lowest first. `None` if it has no policy.
    pub fn versions_among(&self, all: &[u64]) -> Result<Option<Vec<u64>>> {
        let policy = &self.json["version_policy"];
        if let Some(count) = policy["latest"]["num_versions"].as_u64() {
            return Ok(Some(all[all.len().saturating_sub(count as usize)..].to_vec()));
        }
        let Some(listed) = policy["specific"]["versions"].as_array() else {
            return Ok(policy.get("all").map(|_| all.to_vec()));
        };
        let is_there = |version: &&Value| version.as_u64().is_some_and(|one| all.contains(&one));
        if let Some(missing) = listed.iter().find(|version| !is_there(version)) {
            let cause = format!("version_policy names version {missing}, which has no folder");
            return Err(Error::bad_file(&self.path, cause));
        }
        Ok(Some(all.iter().copied().filter(|one| listed.contains(&json!(one))).collect()))
    }

    pub fn ports(&self) -> Result<Ports> {
        let ports = |tensors: &[Tensor]| {
            tensors.iter().map(|tensor| self.port(tensor)).collect::<Result<Vec<_>>>()
        };
        let is_batched = Some(self.max_batch_size > 0);
        Ok(Ports { inputs: ports(&self.input)?, outputs: ports(&self.output)?, is_batched })
    }

    fn port(&self, tensor: &Tensor) -> Result<Port> {
        let Tensor { name, data_type, dims, reshape, label_filename } = tensor;
        let refuse = |cause: String| Error::bad_file(&self.path, format!("{name}: {cause}"));
        let datatype = data_type.trim_start_matches("TYPE_").parse();
        let datatype = datatype.map_err(|_| refuse(format!("{data_type} is not supported")))?;
        let with_rows = |dims: &[i64]| {
            let rows = (self.max_batch_size > 0).then_some(-1);
            Vec::from_iter(rows.into_iter().chain(dims.iter().copied()))
        };
        let spec = TensorSpec { name: name.clone(), datatype, shape: with_rows(dims) };
        let inner_shape = reshape.as_ref().map(|reshape| with_rows(&reshape.shape));
        let mut labels = Vec::new();
        if !label_filename.is_empty() {
            let file = confined(Path::new(label_filename));
            let file = file.ok_or_else(|| refuse("its label file is outside the folder".into()))?;
            let text = read_text(&self.path.with_file_name("").join(file))?;
            labels.extend(text.lines().map(String::from));
        }
        let port = Port { spec, inner_shape, labels };
        if !port.is_consistent() {
            return Err(
                bad_input!("{name}: reshape does not fit dims").at(Place::File(self.path.clone()))
            );
        }
        Ok(port)
    }

    /// Whether it asks for a GPU, and not for any one of them.
    pub fn wants_any_gpu(&self) -> bool {
        self.instance_group.iter().any(|group| group.kind == "KIND_GPU" && group.gpus.is_empty())
    }

    /// One copy on a device serves all of its instances.
    fn devices(&self) -> String {
        let groups = || self.instance_group.iter().filter(|group| !group.passive);
        if groups().next().is_some() && groups().all(|group| group.kind == "KIND_CPU") {
            return "cpu".into();
        }
        let mut gpus = Vec::from_iter(groups().flat_map(|group| &group.gpus));
        gpus.sort();
        gpus.dedup();
        gpus.retain(|_| !self.wants_any_gpu());
        Vec::from_iter(gpus.iter().map(|gpu| format!("cuda:{gpu}"))).join(",")
    }

    pub fn settings(&self, ports: &Ports) -> Vec<Given> {
        let batching = &self.json["dynamic_batching"];
        let above_zero = |number: &Value, unit: &str| {
            let number = number.as_u64().filter(|&number| number > 0);
            number.map(|number| format!("{number}{unit}")).unwrap_or_default()
        };
        let input = |port: &Port| {
            let TensorSpec { name, datatype, shape } = &port.spec;
            let shape = port.inner_shape.as_ref().unwrap_or(shape);
            json!({"name": name, "datatype": datatype.name(), "shape": shape})
        };
        let inputs = ports.inputs.iter().map(input).collect::<Value>().to_string();
        let queue_size = &batching["default_queue_policy"]["max_queue_size"];
        let delay = &batching["max_queue_delay_microseconds"];
        let settings = [
            ("input", "inputs", if ports.inputs.is_empty() { String::new() } else { inputs }),
            ("max_batch_size", "max-batch-size", above_zero(&self.json["max_batch_size"], "")),
            ("max_queue_delay_microseconds", "max-batch-delay", above_zero(delay, "us")),
            ("max_queue_size", "max-queue", above_zero(queue_size, "")),
            ("instance_group", "devices", self.devices()),
        ];
        let given = |(key, name, value): (&str, &'static str, String)| Given {
            name,
            value,
            origin: Origin::Key(key.into(), self.path.clone()),
        };
        settings.into_iter().map(given).collect()
    }
}
