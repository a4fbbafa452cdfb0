//! What a worker prints becomes part of the server's log.

use std::io::{self, BufRead, BufReader, Read};

const MAX_LOG_LINE: u64 = 64 << 10;

/// Logs each line. What follows `RECORD_MARK` of `_worker.py` is a whole log record, with its level.
pub fn relay(log: io::PipeReader, model: &str, worker: u32) {
    let mut log = BufReader::new(log);
    let mut line = Vec::new();
    while let Ok(1..) = log.by_ref().take(MAX_LOG_LINE).read_until(b'\n', &mut line) {
        let text = String::from_utf8_lossy(&line);
        let record = text
            .split_once('\x1e')
            .and_then(|(_, record)| serde_json::from_str::<(u32, String)>(record).ok());
        match record.unwrap_or((20, text.trim_end().to_owned())) {
            (_, text) if text.is_empty() => {}
            (40.., text) => tracing::error!(model, worker, "{text}"),
            (30.., text) => tracing::warn!(model, worker, "{text}"),
            (20.., text) => tracing::info!(model, worker, "{text}"),
            (_, text) => tracing::debug!(model, worker, "{text}"),
        }
        line.clear();
    }
}
