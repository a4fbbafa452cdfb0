//! `--sample-rows`: answers the first few records, and forecasts the job from them.

use std::time::{Duration, Instant};

use berth_codec::records::{Records, Tally};
use berth_core::{error::Result, records::RecordFormat, units::Size};
use futures_util::future::join_all;
use indicatif::HumanDuration;

use super::{
    files,
    job::Job,
    plan::Unit,
    report::{records_line, rounded},
    source::PieceSize,
    table,
};
use crate::cli::terminal::print;

/// Parquet cannot be shown.
fn shown_format(unit: &Unit) -> RecordFormat {
    if unit.output_format == RecordFormat::Csv {
        RecordFormat::Csv
    } else {
        RecordFormat::JsonLines
    }
}

/// Up to `count` records of a unit.
fn read(job: &Job, unit: &Unit, mut count: usize) -> Result<Vec<Records>> {
    let input = job.store.open(&unit.file)?;
    if !unit.is_table() {
        return Ok(vec![files::records_of(job, unit, &input)?]);
    }
    let mut source = table::open(job, unit, &input, None, shown_format(unit))?;
    let mut pieces = Vec::new();
    while count > 0
        && let Some(piece) = source.read(PieceSize::exactly(count))?
    {
        count -= piece.records.count();
        pieces.push(piece.records);
    }
    Ok(pieces)
}

/// How many records the job has, going by many more than are answered.
fn estimate_records(job: &Job, units: &[Unit]) -> Result<f64> {
    const ENOUGH: usize = 10_000;
    let (tables, files): (Vec<_>, Vec<_>) = units.iter().partition(|unit| unit.is_table());
    let Some(largest) = tables.iter().max_by_key(|unit| unit.size()) else {
        return Ok(files.len() as f64);
    };
    let input = job.store.open(&largest.file)?;
    let mut source = table::open(job, largest, &input, None, RecordFormat::Parquet)?;
    let piece = source.read(PieceSize::exactly(ENOUGH))?;
    let records = piece.map_or(0, |piece| piece.records.count()) as f64;
    let bytes: u64 = tables.iter().map(|unit| unit.size()).sum();
    Ok(files.len() as f64 + records * bytes as f64 / source.bytes_read().max(1) as f64)
}

pub fn run(job: &Job, units: &[Unit], count: usize) -> Result<()> {
    let mut pieces = Vec::new();
    let mut left = count;
    for unit in units {
        if left == 0 {
            break;
        }
        for records in read(job, unit, left).map_err(|error| unit.blame(error))? {
            left -= records.count();
            pieces.push((unit, records));
        }
    }

    let started = Instant::now();
    let (from, pieces): (Vec<_>, Vec<_>) = pieces.into_iter().unzip();
    let answer = |(unit, records): (&&Unit, _)| job.answer(records, shown_format(unit), unit.id());
    let answers = job.runtime.block_on(join_all(from.iter().zip(pieces).map(answer)));
    let seconds = started.elapsed().as_secs_f64();
    let mut tally = Tally::default();
    let mut size = 0;
    for (unit, answer) in from.iter().zip(answers) {
        let (lines, own) = answer.map_err(|error| unit.blame(error))?;
        let name = if unit.is_table() { String::new() } else { format!("{}: ", unit.file.name) };
        print(&(name + String::from_utf8_lossy(&lines).trim_end_matches('\n')));
        size += lines.len();
        tally.add(own);
    }

    let sampled = tally.records().max(1) as f64;
    let records = if left > 0 { tally.records() as f64 } else { estimate_records(job, units)? };
    let time = Duration::try_from_secs_f64(seconds * records / sampled).unwrap_or_default();
    print(&records_line(&tally, &format!(", at {} a second", rounded(sampled / seconds))));
    print(&format!(
        "forecast: about {records:.0} records, {} and {} of answers; a larger sample fills batches, and forecasts better",
        HumanDuration(time),
        Size((size as f64 * records / sampled) as u64),
    ));
    Ok(())
}
