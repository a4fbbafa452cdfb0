//! What an output was made from, so that a rerun notices a change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use berth_core::{
    error::{Error, Result, listed},
    words::is_among,
};
use berth_serve::registry::Model;
use berth_store::{Input, local_path};
use serde::{Deserialize, Serialize};

use super::{job::Job, plan::Unit};

/// They change where or how fast a job runs, and no answer beyond its rounding.
const HARMLESS: &str = "adapter-memory adapter-refresh allow-origin allow-source api-key batching \
    cache-dir cache-size cpu-lanes default-accept devices enable-management example-if-empty \
    gpu-kernels grpc-port host http-port known-answers kv-cache-size load-timeout log-format \
    log-level management-port max-adapters max-batch-delay max-batch-requests max-batch-size \
    max-batch-tokens max-connections max-queue max-request-size max-sessions memory-limit \
    metrics-port min-cosine model-dir pin-adapters prefix-cache-size python python-workers \
    request-memory request-timeout require-gpu sample session-timeout sessions shutdown-delay \
    shutdown-timeout speculation stall-timeout stream-format tensor-parallel threads tolerance \
    trust-remote-code worker-timeout";
/// They describe a model that is one file.
const COMPANIONS: [&str; 2] = ["index_to_name.json", "preprocessor_config.json"];
const BLOCK: u64 = 64 << 10;
/// Of a larger file so many blocks are read, since training changes weights everywhere.
const MOST_BLOCKS: u64 = 1024;

/// What all of a job's outputs have in common. Each part is a checksum.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    model: u32,
    settings: BTreeMap<String, u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    input: String,
    /// The bytes of it that the output is for.
    part: Option<Range<u64>>,
    /// While it is the same, the input need not be read to know that it is.
    stamp: u32,
    #[serde(flatten)]
    setup: Setup,
}

fn checksum(text: impl AsRef<str>) -> u32 {
    crc32fast::hash(text.as_ref().as_bytes())
}

impl Setup {
    pub fn of(job: &Job) -> Result<Self> {
        let mut hasher = crc32fast::Hasher::new();
        let mut settings = BTreeMap::<String, String>::new();
        for model in job.app.registry.all() {
            for file in files_of(&model, job) {
                add_file(&file, &mut hasher).map_err(|error| Error::io(&file, error))?;
            }
            let all = model.settings.layers.effective(model.settings.kind);
            for (name, value, _) in all.filter(|(name, value, _)| {
                !is_among(name, &[HARMLESS]) && berth_config::default_of(name) != Some(value)
            }) {
                *settings.entry(name.to_owned()).or_default() += value;
            }
        }
        let settings = settings.into_iter().map(|(name, value)| (name, checksum(value)));
        Ok(Self { model: hasher.finalize(), settings: settings.collect() })
    }
}

/// In order of name.
fn files_of(model: &Model, job: &Job) -> Vec<PathBuf> {
    let adapters = model.adapters.iter().flat_map(|adapters| adapters.list("", usize::MAX));
    let adapters = Vec::from_iter(adapters.filter(|(_, known)| known.preload));
    let adapters = adapters.iter().filter_map(|(_, known)| local_path(&known.source));
    let companions = COMPANIONS.map(|name| model.file.with_file_name(name));
    let companions = companions.iter().filter(|_| model.file.is_file()).map(PathBuf::as_path);

    // The job's own files may lie in the model's folder.
    let own = [&job.wanted.input, &job.wanted.output];
    let own =
        Vec::from_iter(own.iter().filter_map(|source| local_path(source)?.canonicalize().ok()));
    let matters = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_incidental = name.starts_with('.')
            || ["__pycache__", berth_config::MODEL_FILE].contains(&&*name)
            || [".out", ".log", ".md"].iter().any(|ending| name.ends_with(ending));
        let is_own = entry.path().canonicalize().is_ok_and(|path| own.contains(&path));
        entry.depth() == 0 || !(is_incidental || is_own)
    };
    let walk = |root: &Path| {
        let entries = walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name();
        let files = entries.into_iter().filter_entry(matters).flatten();
        Vec::from_iter(files.map(walkdir::DirEntry::into_path).filter(|path| path.is_file()))
    };
    [&*model.file].into_iter().chain(companions).chain(adapters).flat_map(walk).collect()
}

fn add_file(path: &Path, hasher: &mut crc32fast::Hasher) -> io::Result<()> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    hasher.update(&size.to_le_bytes());
    let mut block = vec![0; BLOCK as usize];
    for start in (0..size).step_by(BLOCK.max(size / MOST_BLOCKS) as usize) {
        let block = &mut block[..BLOCK.min(size - start) as usize];
        file.read_exact_at(block, start)?;
        hasher.update(block);
    }
    Ok(())
}

impl Origin {
    /// `earlier` may spare it reading the input.
    pub fn of(
        job: &Job,
        unit: &Unit,
        input: &Input,
        setup: &Setup,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let stamp = checksum(input.stamp()?);
        let known = earlier.filter(|earlier| earlier.stamp == stamp);
        let mut setup = setup.clone();
        let of_job = [
            ("input-format", format!("{:?}", unit.format)),
            ("output-format", format!("{:?}", unit.output_format)),
            ("header-line", format!("{:?}", job.wanted.header_line)),
        ];
        setup.settings.extend(of_job.map(|(name, value)| (name.to_owned(), checksum(value))));
        let input = known.map_or_else(|| input.digest(), |known| Ok(known.input.clone()))?;
        Ok(Self { input, part: unit.part.clone(), stamp, setup })
    }

    fn has_input_of(&self, other: &Self) -> bool {
        self.input == other.input && self.part == other.part
    }

    /// What has changed, in words.
    pub fn change_since(&self, earlier: &Self) -> Option<String> {
        let now = &self.setup.settings;
        let before = &earlier.setup.settings;
        let names = BTreeSet::from_iter(now.keys().chain(before.keys()));
        let settings = names.into_iter().filter(|name| now.get(*name) != before.get(*name));
        let mut changes = Vec::new();
        changes.extend((!self.has_input_of(earlier)).then(|| "the input".to_owned()));
        changes.extend((self.setup.model != earlier.setup.model).then(|| "the model".to_owned()));
        changes.extend(settings.map(|name| format!("the setting --{name}")));
        (!changes.is_empty()).then(|| listed(changes))
    }

    pub fn note(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// Whether the unit's output is there, and is to be kept. A change is reported.
pub fn is_finished(job: &Job, unit: &Unit, input: &Input, setup: &Setup) -> Result<bool> {
    let Some(note) = job.store.finished_output(&unit.destination)? else { return Ok(false) };
    // The first release left no note.
    let Ok(earlier) = serde_json::from_str(&note) else { return Ok(true) };
    let origin = Origin::of(job, unit, input, setup, Some(&earlier))?;
    let Some(change) = origin.change_since(&earlier) else { return Ok(true) };
    // Users add files to a folder and run the job again, and mean only those.
    let is_kept = origin.has_input_of(&earlier) && !job.wanted.redoes_changed;
    if is_kept {
        job.report.keep_despite(&unit.destination, &change);
    } else {
        job.report.redo_after(&unit.destination, &change);
    }
    Ok(is_kept)
}
