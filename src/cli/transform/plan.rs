//! Which files a job has, how each is read, and which part of them is this shard's.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use berth_codec::{audio, image};
use berth_config::transform::{InputFormat, Shard, TransformSettings};
use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed},
    records::RecordFormat,
    task::Task,
};
use berth_serve::registry::Service;
use berth_store::{Listed, Store};
use globset::{GlobBuilder, GlobSetBuilder};

use super::job::Job;

/// What becomes one output.
pub struct Unit {
    pub file: Listed,
    pub format: InputFormat,
    pub output_format: RecordFormat,
    /// The records that start within these bytes are its own. `None` for all of them.
    pub part: Option<Range<u64>>,
    pub destination: String,
    /// Why the model cannot take the file, which is then one bad record.
    pub refusal: Option<Error>,
}

impl Unit {
    pub fn size(&self) -> u64 {
        self.part.as_ref().map_or(self.file.size, |part| part.end - part.start)
    }

    pub fn is_table(&self) -> bool {
        self.format != InputFormat::File
    }

    /// The same on every machine and in every run.
    pub fn id(&self) -> String {
        format!("{:08x}{:08x}", crc32fast::hash(self.file.name.as_bytes()), self.file.size as u32)
    }

    pub fn blame(&self, error: Error) -> Error {
        error.under(format!("cannot transform {}", self.file.source))
    }
}

pub fn list(store: &Store, wanted: &TransformSettings) -> Result<Vec<Listed>> {
    let invalid = |error| bad_input!("--include cannot be followed: {error}");
    let mut patterns = GlobSetBuilder::new();
    for pattern in &wanted.include {
        patterns.add(GlobBuilder::new(pattern).case_insensitive(true).build().map_err(invalid)?);
    }
    let patterns = patterns.build().map_err(invalid)?;

    let mut files = store.files(&wanted.input)?;
    // The output may be in the input's folder.
    files.retain(|file| file.source == wanted.input || !file.name.ends_with(".out"));
    if files.is_empty() {
        bail!("there are no files in {}", wanted.input);
    }
    let is_included = |Listed { name, .. }: &Listed| {
        patterns.is_match(name)
            || name.rsplit('/').next().is_some_and(|last| patterns.is_match(last))
    };
    files.retain(|file| patterns.is_empty() || is_included(file));
    if files.is_empty() {
        bail!("no file in {} matches --include {}", wanted.input, listed(&wanted.include));
    }
    Ok(files)
}

/// In lower case, and that of what a gzip file holds.
pub fn extension_of(file: &Listed) -> String {
    let name = file.name.to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).rsplit('.').next().unwrap_or_default().to_owned()
}

fn is_recording_for(job: &Job, extension: &str) -> bool {
    job.model.task() == Some(Task::SpeechRecognition) && audio::EXTENSIONS.contains(&extension)
}

/// `None` if nothing says.
fn format_of(job: &Job, file: &Listed) -> Option<InputFormat> {
    let extension = extension_of(file);
    let model = &job.model;
    let takes_whole = model.service() == Service::Raw && model.settings.python.takes_whole_bodies;
    if takes_whole || image::has_image_extension(&extension) || is_recording_for(job, &extension) {
        return Some(InputFormat::File);
    }
    job.wanted.input_format.or(InputFormat::from_extension(&extension))
}

/// For a file that is no table. Beside tables, only an image is more than a stray.
fn refusal_of(job: &Job, file: &Listed, has_tables: bool) -> Option<Error> {
    let extension = extension_of(file);
    let service = job.model.service();
    if image::has_image_extension(&extension) {
        let takes_it = service.takes_images() || service.reads_bodies();
        let error = bad_input!("this is an image, and the model takes none");
        let advice = if job.model.takes_tensors() {
            "set --task image-classification or --image-resize, or leave it out with --include"
        } else {
            "leave it out with --include"
        };
        return (!takes_it).then(|| error.advise(advice));
    }
    let takes_it = match service {
        _ if format_of(job, file).is_some() => true,
        _ if has_tables => false,
        Service::Raw | Service::Workflow => true,
        _ if job.model.takes_tensors() => extension == "npy",
        Service::Task(task) if task.takes_files() => false,
        // By itself, such a file more likely has a record on each line.
        _ => extension == "txt" && file.source != job.wanted.input,
    };
    (!takes_it).then(|| {
        let files = match service {
            Service::Task(Task::SpeechRecognition) => "WAV, FLAC, MP3, Ogg or M4A",
            _ => "JPEG, PNG, WebP, BMP, TIFF or GIF",
        };
        bad_input!("its extension is not that of CSV, TSV, JSON, Parquet, {files}")
            .advise("set --input-format to csv, tsv, jsonl, parquet or file, or leave it out with --include")
    })
}

fn part_name(name: &str, Shard { index, count }: Shard) -> String {
    format!("{name}.{index:05}-of-{count:05}.out")
}

/// The files are laid end to end, and each shard takes an equal stretch. A file that cannot be
/// split goes with its middle.
pub fn share(job: &Job, files: Vec<Listed>) -> Result<Vec<Unit>> {
    let Shard { index, count } = job.wanted.shard;
    // A byte more for each spreads empty files too.
    let total: u64 = files.iter().map(|file| file.size + 1).sum();
    let edge = |index: u64| (u128::from(total) * u128::from(index) / u128::from(count)) as u64;
    let own = edge(index)..edge(index + 1);
    let is_table = |file| format_of(job, file).is_some_and(|format| format != InputFormat::File);
    let has_tables = files.iter().any(is_table);

    let mut units = Vec::new();
    let mut next = 0;
    for file in files {
        let start = next;
        next += file.size + 1;
        let format = format_of(job, &file).unwrap_or(InputFormat::File);
        let can_split = format != InputFormat::File
            && file.size >= count
            && !file.name.to_lowercase().ends_with(".gz");
        let part = own.start.clamp(start, next) - start..own.end.clamp(start, next) - start;
        let is_own =
            if can_split { !part.is_empty() } else { own.contains(&(start + file.size / 2)) };
        if !is_own {
            continue;
        }
        let part = Some(part).filter(|part| can_split && *part != (0..next - start));
        let name = match part {
            Some(_) => part_name(&file.name, job.wanted.shard),
            None => format!("{}.out", file.name),
        };
        let unit = Unit {
            format,
            output_format: job.wanted.output_format.unwrap_or(format.usual_output()),
            part,
            destination: format!("{}/{name}", job.wanted.output.trim_end_matches('/')),
            refusal: refusal_of(job, &file, has_tables).filter(|_| format == InputFormat::File),
            file,
        };
        check(job, &unit).map_err(|error| unit.blame(error))?;
        units.push(unit);
    }
    Ok(units)
}

/// What is sure to fail the job does so before any work.
fn check(job: &Job, unit: &Unit) -> Result<()> {
    let registry = &job.app.registry;
    if !registry.has_default() && unit.format != InputFormat::Json {
        return Err(bad_input!("there are several models: {}", listed(registry.names()))
            .advise("choose one with --default-model"));
    }
    let refusal = unit.refusal.clone().filter(|_| !job.model.settings.records.marks);
    refusal.map_or(Ok(()), Err)
}

/// A file's outputs from another number of shards would hold its records a second time.
pub fn check_other_shardings(job: &Job, units: &[Unit]) -> Result<()> {
    let count = format!("{:05}", job.wanted.shard.count);
    let mut folders = HashMap::new();
    for unit in units.iter().filter(|unit| unit.is_table()) {
        let folder = unit.destination.rsplit_once('/').map_or("", |(folder, _)| folder);
        // It may not exist yet, and the job may not be allowed to list it.
        let list = || BTreeSet::from_iter(job.store.children(folder).unwrap_or_default());
        let name = format!("{}.", unit.file.name.rsplit('/').next().unwrap_or_default());
        let is_other = |output: &&String| {
            let rest = output[name.len()..].strip_suffix("out").unwrap_or(".");
            match rest.trim_end_matches('.').split_once("-of-") {
                Some((index, of)) if index.parse::<u64>().is_ok() => {
                    unit.part.is_none() || of != count
                }
                _ => rest.is_empty() && unit.part.is_some(),
            }
        };
        let later = folders.entry(folder).or_insert_with(list).range(name.clone()..);
        if let Some(other) = later.take_while(|output| output.starts_with(&name)).find(is_other) {
            let error = bad_input!(
                "{folder}/{other} is from a job whose --shard or input has changed since"
            );
            return Err(unit.blame(error.advise("delete it, or choose another --output")));
        }
    }
    Ok(())
}
