//! Answers a file of many records, and saves its progress as it goes.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use berth_codec::{
    parquet::{self, Ids},
    records::Tally,
};
use berth_config::transform::InputFormat;
use berth_core::{
    bail,
    error::{Error, Result},
    records::RecordFormat,
};
use berth_serve::registry::Service;
use berth_store::{Input, Output};
use serde::{Deserialize, Serialize};

use super::{
    job::Job,
    origin::{self, Origin, Setup},
    pace::Pace,
    parquet_source::ParquetSource,
    plan::Unit,
    source::{Cursor, PieceSize, Source},
    text_source::TextSource,
};

const SAVE_EVERY: Duration = Duration::from_secs(5);
/// How soon a signal is noticed.
const PATIENCE: Duration = Duration::from_millis(100);
/// With this many bad records and no good one, the fault is in the settings.
const HOPELESS: usize = 10;
/// The same, for a file that has more.
const HOPELESS_SO_FAR: usize = 100_000;
/// Answers wait for those before them, up to this many times what is in flight.
const BACKLOG: usize = 4;

/// What a rerun needs.
#[derive(Serialize, Deserialize)]
struct Progress {
    origin: Origin,
    /// After the last record that has been written.
    cursor: Option<Cursor>,
    tally: Tally,
}

type Answer = Result<(Vec<u8>, Tally)>;

/// A piece that has been read, and not yet written.
struct Pending {
    records: usize,
    end: Cursor,
    bytes_read: u64,
    answer: Option<Answer>,
}

pub fn open(
    job: &Job,
    unit: &Unit,
    input: &Arc<Input>,
    cursor: Option<Cursor>,
    output_format: RecordFormat,
) -> Result<Box<dyn Source>> {
    Ok(match unit.format {
        InputFormat::Parquet => {
            Box::new(ParquetSource::open(job, unit, input, cursor, output_format)?)
        }
        _ => Box::new(TextSource::open(job, unit, input, cursor)?),
    })
}

pub fn run(job: &Job, unit: &Unit, setup: &Setup, pace: &mut Pace) -> Result<()> {
    let input = job.store.open(&unit.file)?;
    if origin::is_finished(job, unit, &input, setup)? {
        job.report.skip(unit.size());
        return job.store.tidy_output(&unit.destination);
    }
    let stamp = input.stamp()?;
    let mut output = job.store.begin_output(&unit.destination)?;
    let mut progress = take_up(job, unit, &input, setup, &mut output)?;
    let mut source = open(job, unit, &input, progress.cursor, unit.output_format)?;
    if progress.cursor.is_some() {
        job.report.resume(&unit.destination, &progress.tally, source.bytes_read());
    }
    if pace.needs_trial() && input.size > 0 {
        try_model(job, unit, open(job, unit, &input, None, unit.output_format)?, pace);
    }
    answer_all(job, unit, &mut *source, pace, &mut output, &mut progress)?;
    if input.size > 0 && input.stamp()? != stamp {
        bail!("it changed while it was read");
    }
    finish(job, unit, output, &progress.origin, source.ids())?;
    job.report.finish(&unit.file.name, progress.tally);
    Ok(())
}

pub fn finish(job: &Job, unit: &Unit, output: Output, origin: &Origin, ids: Ids) -> Result<()> {
    if unit.output_format != RecordFormat::Parquet {
        return output.finish(&origin.note());
    }
    let marks = job.model.settings.records.marks;
    let is_narrow = matches!(job.model.service(), Service::Task(_));
    output
        .finish_as(&origin.note(), |spool, file| parquet::write(spool, file, ids, marks, is_narrow))
}

/// Goes on where an earlier job stopped, if nothing has changed since.
fn take_up(
    job: &Job,
    unit: &Unit,
    input: &Input,
    setup: &Setup,
    output: &mut Output,
) -> Result<Progress> {
    let earlier =
        output.saved_state()?.and_then(|state| serde_json::from_str::<Progress>(state).ok());
    let origin = Origin::of(job, unit, input, setup, earlier.as_ref().map(|saved| &saved.origin))?;
    if let Some(earlier) = earlier {
        match origin.change_since(&earlier.origin) {
            Some(change) => job.report.redo_after(&unit.destination, &change),
            None if output.resume()? => return Ok(Progress { origin, ..earlier }),
            None => job.report.redo_after(&unit.destination, "what was saved of it"),
        }
    }
    output.restart()?;
    Ok(Progress { origin, cursor: None, tally: Tally::default() })
}

/// Times the first records, one by one. The job itself meets any fault again, in its place.
fn try_model(job: &Job, unit: &Unit, mut source: Box<dyn Source>, pace: &mut Pace) {
    const TRIES: usize = 3;
    let started = Instant::now();
    for _ in 0..TRIES {
        let Ok(Some(piece)) = source.read(PieceSize::exactly(1)) else { return };
        let mut trial = Pace::new(&job.model);
        let answer = job.runtime.block_on(job.answer(piece.records, unit.output_format, unit.id()));
        trial.count(1, answer.map_or(0, |(bytes, _)| bytes.len()));
        // The first calls of a model are slow, and any may be interrupted.
        if trial.rate() > pace.rate() {
            *pace = trial;
        }
        if started.elapsed() > Duration::from_secs(1) {
            return;
        }
    }
}

fn answer_all(
    job: &Job,
    unit: &Unit,
    source: &mut dyn Source,
    pace: &mut Pace,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<()> {
    let (sender, answers) = mpsc::channel();
    let mut pending = VecDeque::<Pending>::new();
    let mut written = 0;
    let mut bytes_written = source.bytes_read();
    let mut has_more = true;
    let mut saved = (Instant::now(), progress.cursor);
    pace.resume();
    loop {
        while has_more && has_room(&pending, pace.in_flight(job.app.settings.threads)) {
            let piece = source.read(pace.piece_size());
            has_more = matches!(piece, Ok(Some(_)));
            let bytes_read = source.bytes_read();
            let mut next = Pending { records: 0, end: Cursor::default(), bytes_read, answer: None };
            match piece {
                Ok(None) => break,
                // A record before it may have the first fault.
                Err(error) => next.answer = Some(Err(error)),
                Ok(Some(piece)) => {
                    next = Pending { records: piece.records.count(), end: piece.end, ..next };
                    let answer = job.answer(piece.records, unit.output_format, unit.id());
                    let index = written + pending.len();
                    let sender = sender.clone();
                    let task = job.runtime.spawn(answer);
                    let panicked = |_| Err(Error::internal("a piece ended in a panic"));
                    job.runtime.spawn(async move {
                        sender.send((index, task.await.unwrap_or_else(panicked)))
                    });
                }
            }
            pending.push_back(next);
        }
        while let Some(done) = pending.pop_front_if(|first| first.answer.is_some()) {
            let (bytes, tally) = done.answer.unwrap_or_else(|| Err(Error::dropped()))?;
            job.report.advance(done.bytes_read.saturating_sub(bytes_written), tally.records());
            if let Some(cause) = tally.causes.first().filter(|_| progress.tally.marked == 0) {
                job.report.first_marked(&unit.file.name, cause);
            }
            progress.tally.add(tally);
            progress.cursor = Some(done.end);
            output.write(&bytes)?;
            bytes_written = bytes_written.max(done.bytes_read);
            written += 1;
        }
        if pending.is_empty() && !has_more {
            return check_hope(&progress.tally, HOPELESS);
        }
        check_hope(&progress.tally, HOPELESS_SO_FAR)?;
        let going = job.check_going();
        if (going.is_err() || saved.0.elapsed() >= SAVE_EVERY) && saved.1 != progress.cursor {
            output.save(serde_json::json!(progress).to_string())?;
            saved = (Instant::now(), progress.cursor);
        }
        going?;
        if !pending.is_empty()
            && let Ok((index, answer)) = answers.recv_timeout(PATIENCE)
        {
            let piece = &mut pending[index - written];
            pace.count(piece.records, answer.as_ref().map_or(0, |(bytes, _)| bytes.len()));
            piece.answer = Some(answer);
        }
    }
}

fn has_room(pending: &VecDeque<Pending>, (least_pieces, least_records): (usize, usize)) -> bool {
    let is_below = |pieces: Vec<&Pending>, times: usize| {
        let records: usize = pieces.iter().map(|piece| piece.records).sum();
        pieces.len() < times * least_pieces || records < times * least_records
    };
    let running = pending.iter().filter(|piece| piece.answer.is_none());
    is_below(running.collect(), 1) && is_below(pending.iter().collect(), BACKLOG)
}

fn check_hope(tally: &Tally, limit: usize) -> Result<()> {
    let is_hopeless = tally.answered == 0 && tally.marked >= limit;
    let Some(cause) = tally.causes.first().filter(|_| is_hopeless) else { return Ok(()) };
    let error = Error::bad_input(format!("its first {} records are all bad", tally.marked));
    Err(error.advise(&cause.first).advise("check the format and the columns"))
}
