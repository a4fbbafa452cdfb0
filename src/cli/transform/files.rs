//! Answers files that are one record each, such as images, many at a time.

use std::{
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use berth_codec::{
    parquet::Ids,
    records::{Input as Content, Layout, Record, Records, Source},
};
use berth_core::{
    bad_input,
    error::{Error, Result},
    format::Format,
};
use berth_store::Input;

use super::{
    job::Job,
    origin::{self, Origin, Setup},
    plan::{Unit, extension_of},
    table,
    text_source::{expanded, unwrapped},
};

/// Enough to fill batches while some wait for S3.
const AT_ONCE: usize = 32;
/// What they hold together, unless one is larger by itself.
const MOST_BYTES: u64 = 256 << 20;

pub fn run(job: &Job, units: &[&Unit], setup: &Setup) -> Result<()> {
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(unit) = units.get(next.fetch_add(1, Relaxed)) {
            let done = job
                .check_going()
                .and_then(|()| answer(job, unit, setup).map_err(|error| unit.blame(error)));
            done.inspect_err(|_| next.store(units.len(), Relaxed))?;
        }
        Ok(())
    };
    let largest = units.iter().map(|unit| unit.size()).max().unwrap_or(0).max(1);
    let count = ((MOST_BYTES / largest) as usize).clamp(1, AT_ONCE).min(units.len());
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(work)));
        let panicked = |_| Err(Error::internal("a file ended in a panic"));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(panicked))
    })
}

fn answer(job: &Job, unit: &Unit, setup: &Setup) -> Result<()> {
    let input = job.store.open(&unit.file)?;
    if origin::is_finished(job, unit, &input, setup)? {
        job.report.skip(unit.size());
        return Ok(());
    }
    let origin = Origin::of(job, unit, &input, setup, None)?;
    let records = records_of(job, unit, &input)?;
    let (bytes, tally) =
        job.runtime.block_on(job.answer(records, unit.output_format, unit.id()))?;
    let mut output = job.store.begin_output(&unit.destination)?;
    output.restart()?;
    output.write(&bytes)?;
    table::finish(job, unit, output, &origin, Ids::Spooled(Vec::new()))?;
    job.report.advance(unit.size(), 1);
    job.report.finish(&unit.file.name, tally);
    Ok(())
}

pub fn records_of(job: &Job, unit: &Unit, input: &Arc<Input>) -> Result<Records> {
    let content = match &unit.refusal {
        Some(refusal) => Err(refusal.clone()),
        None => read(job, unit, input)?,
    };
    let layout = Layout::new(Source::File, Vec::new(), job.expected(unit.format));
    Ok(Records::new(vec![Record::new(1, content)], layout.into()))
}

/// The inner error is the record's own.
fn read(job: &Job, unit: &Unit, input: &Arc<Input>) -> Result<Result<Content>> {
    let limit = &job.app.settings.max_request_size;
    let mut bytes = Vec::new();
    let (file, _) = expanded(input.stream(0)).map_err(unwrapped)?;
    file.take(limit.value.0 + 1).read_to_end(&mut bytes).map_err(unwrapped)?;
    if bytes.len() as u64 > limit.value.0 {
        return Ok(Err(bad_input!("it is larger than the limit of {limit}")));
    }
    let extension = extension_of(&unit.file);
    let own = Format::from_extension(&extension).filter(|_| extension != "tsv");
    let usual = mime_guess::from_ext(&extension).first_raw();
    let media_type = own.map(Format::media_type).or(usual).unwrap_or("application/octet-stream");
    Ok(Ok(Content::File(media_type.to_owned(), bytes.into())))
}
