//! Which share of a batch job this machine takes.

use std::path::Path;

use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed},
};
use serde::Deserialize;

use crate::Variables;

/// Kubernetes' and AWS Batch's.
const INDEX_VARIABLES: [&str; 2] = ["JOB_COMPLETION_INDEX", "AWS_BATCH_JOB_ARRAY_INDEX"];
const SAGEMAKER_FILE: &str = "/opt/ml/config/resourceconfig.json";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shard {
    /// Counted from 0.
    pub index: u64,
    pub count: u64,
}

#[derive(Deserialize)]
struct Resources {
    current_host: String,
    hosts: Vec<String>,
}

impl Shard {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub(super) fn read(text: &str, variables: &Variables) -> Result<Self> {
        let invalid = || bad_input!("--shard cannot be {text:?}").advise("give I/N, or auto/N");
        let (index, count) = text.split_once('/').ok_or_else(invalid)?;
        let count: u32 = count.parse().ok().filter(|&count| count > 0).ok_or_else(invalid)?;
        let count = u64::from(count);
        let index = match index {
            "auto" => from_platform(count, variables)?,
            number => number.parse().map_err(|_| invalid())?,
        };
        if index >= count {
            bail!("--shard {text} means shard {index}, but they count from 0 to {}", count - 1);
        }
        Ok(Self { index, count })
    }
}

fn from_platform(count: u64, variables: &Variables) -> Result<u64> {
    if let Some(name) = INDEX_VARIABLES.iter().find(|name| !variables.text(name).is_empty()) {
        let index = variables.text(name);
        return index.parse().map_err(|_| bad_input!("{name} is {index:?}, which is no index"));
    }
    let path = Path::new(SAGEMAKER_FILE);
    let Ok(text) = std::fs::read(path) else {
        let places = listed(INDEX_VARIABLES);
        bail!("--shard auto finds no index in {places} or {SAGEMAKER_FILE}; give I/N");
    };
    let Resources { current_host, mut hosts } =
        serde_json::from_slice(&text).map_err(|error| Error::bad_file(path, error))?;
    if hosts.len() as u64 != count {
        bail!("--shard auto/{count} needs as many instances, and the job has {}", hosts.len());
    }
    // algo-10 comes after algo-9.
    hosts.sort_by_key(|host| (host.len(), host.clone()));
    let index = hosts.iter().position(|host| *host == current_host);
    Ok(index.ok_or_else(|| Error::bad_file(path, "current_host is not among hosts"))? as u64)
}
