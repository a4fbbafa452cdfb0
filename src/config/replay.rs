//! The flags of `berth compare` and `berth bench`, and how close two answers must be.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use berth_core::{bad_input, bail, error::Result};

use crate::{
    layers::Layers,
    origin::Origin,
    table::{self, Flag},
    values::{self, Parsed},
};

const REQUESTS: &str =
    "Data Capture files, KServe's logged events or JSON Lines: a file, a folder or s3://";
const LIMIT: Flag = ("limit", "N", "Take only the first N requests");
const VERSION: Flag =
    ("use-version", "VERSION", "The version of MODEL that answers [default: the highest]");
const ADAPTER: Flag = ("use-adapter", "NAME", "The adapter that answers");
const REPORT: Flag = ("report", "FILE", "Write an HTML page with plots");
const JSON: Flag = ("json", "", "Print the outcome as JSON");

#[rustfmt::skip]
pub(super) const COMPARE_FLAGS: [Flag; 10] = [
    ("requests", "SOURCE", REQUESTS),
    ("against", "OTHER", "Another model, a URL, version=N, adapter=NAME, or a setting such as dtype=bf16; repeatable [default: the recorded replies]"),
    VERSION,
    ADAPTER,
    ("ignore", "KEY", "A key of the replies to leave out, beside ids and times; repeatable"),
    ("concurrency", "N", "Requests at once [default: 1]"),
    LIMIT,
    ("save", "FILE", "Write the requests with MODEL's replies, as known answers"),
    REPORT,
    JSON,
];

#[rustfmt::skip]
pub(super) const BENCH_FLAGS: [Flag; 9] = [
    ("requests", "SOURCE", "The requests to send, as for compare [default: made-up ones]"),
    ("p99", "DURATION", "Find the most callers at which 99 of 100 answers take at most this long"),
    ("concurrency", "N", "The most callers [default: 256]"),
    ("step-time", "DURATION", "How long each load is held [default: 5s]"),
    VERSION,
    ADAPTER,
    LIMIT,
    REPORT,
    JSON,
];

const MAX_CALLERS: usize = 4096;

/// For `berth compare`, and for a model's known answers.
#[derive(Clone)]
pub struct Closeness {
    pub tolerance: f64,
    pub min_cosine: f64,
}

/// Which of a model's versions and adapters answers.
#[derive(Clone, Default)]
pub struct Variant {
    pub version: Option<String>,
    /// An empty name is the base model. With none, each request has its own.
    pub adapter: Option<String>,
}

pub enum Against {
    Recorded,
    Url(String),
    /// With the settings of another load, unless it is the same one.
    Model(Option<Layers>, Variant),
}

pub struct ReplaySettings {
    pub requests: Option<String>,
    pub against: Against,
    /// As it was given.
    pub against_name: String,
    pub variant: Variant,
    pub ignored: Vec<String>,
    pub concurrency: Option<usize>,
    pub limit: usize,
    pub p99: Option<Duration>,
    pub step_time: Duration,
    pub save: Option<PathBuf>,
    pub report: Option<PathBuf>,
    pub is_json: bool,
}

impl Closeness {
    pub(super) fn read(layers: &Layers) -> Result<Self> {
        Ok(Self {
            tolerance: layers.required("tolerance", fraction)?,
            min_cosine: layers.required("min-cosine", fraction)?,
        })
    }
}

impl ReplaySettings {
    pub fn read(layers: &Layers) -> Result<Self> {
        let variant = Variant {
            version: layers.optional("use-version", values::text)?,
            adapter: layers.optional("use-adapter", values::text)?,
        };
        let others = layers.every("against", values::text)?;
        Ok(Self {
            requests: layers.optional("requests", values::text)?,
            against: against(&others, layers, variant.clone())?,
            against_name: others.join(" "),
            variant,
            ignored: layers.every("ignore", values::text)?,
            concurrency: layers.optional("concurrency", callers)?,
            limit: layers.optional("limit", values::count)?.unwrap_or(usize::MAX),
            p99: layers.optional("p99", values::timeout)?,
            step_time: layers
                .optional("step-time", values::timeout)?
                .unwrap_or(Duration::from_secs(5)),
            save: layers.optional("save", local_file)?,
            report: layers.optional("report", local_file)?,
            is_json: layers.is_on("json")?,
        })
    }
}

/// The other side is like ours, but for what is said.
fn against(others: &[String], ours: &Layers, mut variant: Variant) -> Result<Against> {
    let is_url = |other: &String| other.starts_with("http://") || other.starts_with("https://");
    match others {
        [] => return Ok(Against::Recorded),
        [url] if is_url(url) => return Ok(Against::Url(url.clone())),
        _ if others.iter().any(is_url) => bail!("--against takes a URL by itself"),
        _ => {}
    }
    let origin = &Origin::Flag("against");
    let mut changes = None;
    for other in others {
        let named = |value: &str| (!value.is_empty()).then(|| value.to_owned());
        match other.split_once('=').filter(|(name, _)| !name.contains('/')) {
            Some(("version", version)) => variant.version = named(version),
            Some(("adapter", adapter)) => variant.adapter = Some(adapter.to_owned()),
            Some((name, value)) => {
                let name = name.trim_start_matches('-').replace('_', "-");
                let setting = table::find(&name).ok_or_else(|| {
                    bad_input!(
                        "--against names {name}, which is neither version, adapter nor a setting"
                    )
                })?;
                if value.trim().is_empty() {
                    bail!("--against gives no value for {name}");
                }
                changes.get_or_insert_with(Layers::default).add(setting.name, value, origin);
            }
            None if is_host_and_port(other) && !Path::new(other).exists() => {
                return Err(bad_input!("--against {other} is neither a path nor a URL")
                    .advise(format!("for a server, write http:// before it: http://{other}")));
            }
            None => changes.get_or_insert_with(Layers::default).add("model-dir", other, origin),
        }
    }
    let changed = |changes| {
        let mut layers = ours.clone();
        layers.add_stronger(changes);
        layers
    };
    Ok(Against::Model(changes.map(changed), variant))
}

/// Such as `localhost:8080` or `[::1]:8080/invocations`: a URL without its scheme.
fn is_host_and_port(text: &str) -> bool {
    let authority = text.split('/').next().unwrap_or(text);
    let parts = authority.rsplit_once(':');
    parts.is_some_and(|(host, port)| !host.is_empty() && values::port(port).is_ok())
}

fn local_file(text: &str) -> Parsed<PathBuf> {
    if text.contains("://") { Err("give a local file".into()) } else { Ok(text.into()) }
}

fn fraction(text: &str) -> Parsed<f64> {
    let number = text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
    number.ok_or("give a number from 0 to 1".into())
}

fn callers(text: &str) -> Parsed<usize> {
    let count = values::count(text).ok().filter(|&count| count <= MAX_CALLERS);
    count.ok_or(format!("give a number from 1 to {MAX_CALLERS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal_of(other: &str) -> Option<String> {
        let outcome = against(&[other.to_owned()], &Layers::default(), Variant::default());
        outcome.err().map(|error| error.to_string())
    }

    #[test]
    fn a_host_and_port_is_told_to_add_its_scheme() {
        for other in ["localhost:8080", "127.0.0.1:80", "[::1]:8080", "host:8080/invocations"] {
            let refusal = refusal_of(other).unwrap();
            assert!(refusal.ends_with(&format!("write http:// before it: http://{other}")));
        }
        for other in ["http://localhost:8080", "./model:2", "hf://org/name:1", "adapter=a:1", "m"] {
            assert_eq!(refusal_of(other), None, "{other}");
        }
    }
}
