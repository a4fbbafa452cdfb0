//! What a job says while it runs, and at its end.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use berth_codec::records::{Cause, Tally};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::cli::terminal::{on_one_line, print};

const BAR: &str = "{wide_bar} {percent}%, {msg}";
/// Where there is no terminal for the bar.
const LOG_EVERY: Duration = Duration::from_secs(30);
/// A new model changes every file of a million.
const MOST_CHANGES_LOGGED: usize = 10;

pub struct Report {
    bar: ProgressBar,
    counts: Mutex<Counts>,
}

struct Counts {
    started: Instant,
    logged: Instant,
    /// Of those that this run has answered.
    records: usize,
    bytes: u64,
    written: usize,
    skipped: usize,
    changed: usize,
    /// Of those that were skipped.
    stale: usize,
    /// Records that an earlier run had answered.
    resumed: usize,
    tally: Tally,
}

impl Report {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
        let counts = Counts {
            started: Instant::now(),
            logged: Instant::now(),
            records: 0,
            bytes: 0,
            written: 0,
            skipped: 0,
            changed: 0,
            stale: 0,
            resumed: 0,
            tally: Tally::default(),
        };
        Self { bar: ProgressBar::no_length().with_style(style), counts: Mutex::new(counts) }
    }

    pub fn begin(&self, bytes: u64) {
        self.bar.set_length(bytes);
        self.counts.lock().started = Instant::now();
    }

    pub fn advance(&self, bytes: u64, records: usize) {
        let mut counts = self.counts.lock();
        counts.records += records;
        counts.bytes += bytes;
        self.bar.inc(bytes);
        let seconds = counts.started.elapsed().as_secs_f64();
        let total = self.bar.length().unwrap_or(0).max(1);
        let left = total.saturating_sub(self.bar.position()) as f64 / counts.bytes.max(1) as f64;
        let left = HumanDuration(Duration::try_from_secs_f64(left * seconds).unwrap_or_default());
        let rate = rounded(counts.records as f64 / seconds);
        let message = format!("{rate} records a second, {left} left");
        if self.bar.is_hidden() && counts.logged.elapsed() >= LOG_EVERY {
            counts.logged = Instant::now();
            tracing::info!("{}% done, {message}", 100 * self.bar.position() / total);
        }
        self.bar.set_message(message);
    }

    pub fn skip(&self, bytes: u64) {
        self.counts.lock().skipped += 1;
        self.bar.inc(bytes);
    }

    pub fn resume(&self, output: &str, done: &Tally, bytes: u64) {
        self.counts.lock().resumed += done.records();
        self.bar.suspend(|| tracing::info!("resuming {output} after {} records", done.records()));
        self.bar.inc(bytes);
    }

    pub fn redo_after(&self, output: &str, change: &str) {
        let mut counts = self.counts.lock();
        counts.changed += 1;
        if counts.changed <= MOST_CHANGES_LOGGED {
            self.bar.suspend(|| tracing::warn!("{output} is made again, since {change} changed"));
        }
    }

    pub fn keep_despite(&self, output: &str, change: &str) {
        let mut counts = self.counts.lock();
        counts.stale += 1;
        if counts.stale <= MOST_CHANGES_LOGGED {
            self.bar.suspend(|| tracing::warn!("{output} is kept, though {change} changed"));
        }
    }

    pub fn first_marked(&self, file: &str, cause: &Cause) {
        self.bar
            .suspend(|| tracing::warn!(file, first = cause.redacted, "bad records were marked"));
    }

    pub fn finish(&self, name: &str, mut tally: Tally) {
        tally.causes.iter_mut().for_each(|cause| cause.first = format!("{name}: {}", cause.first));
        let mut counts = self.counts.lock();
        counts.written += 1;
        counts.tally.add(tally);
    }

    pub fn end(&self, is_whole: bool) {
        if !is_whole {
            return self.bar.abandon();
        }
        self.bar.finish_and_clear();
        let Counts { started, records, written, skipped, changed, stale, resumed, tally, .. } =
            &*self.counts.lock();
        let besides = |count: usize, words| {
            if count == 0 { String::new() } else { format!("; {count} {words}") }
        };
        let changed = besides(*changed, "made again after a change")
            + &besides(
                *stale,
                "kept from another model or settings, which --on-change redo makes again",
            );
        print(&format!("files: {written} written, {skipped} already finished{changed}"));
        print(&records_line(tally, &besides(*resumed, "of them by an earlier run")));
        let seconds = started.elapsed().as_secs_f64();
        print(&format!(
            "time: {seconds:.1} s, {} records a second",
            rounded(*records as f64 / seconds)
        ));
    }
}

pub fn rounded(rate: f64) -> String {
    format!("{rate:.*}", if rate < 10.0 { 2 } else { 0 })
}

/// With a line below for each cause of errors, the commonest first.
pub fn records_line(tally: &Tally, ending: &str) -> String {
    let mut text = format!("records: {} answered, {} marked{ending}", tally.answered, tally.marked);
    let mut causes = tally.causes.clone();
    causes.sort_by_key(|cause| Reverse(cause.count));
    for cause in &causes {
        text += &format!("\n  {} like {}", cause.count, on_one_line(&cause.first));
    }
    let others = tally.marked - causes.iter().map(|cause| cause.count).sum::<usize>();
    if others > 0 { format!("{text}\n  {others} with other causes") } else { text }
}
