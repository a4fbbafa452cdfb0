//! Log lines, on standard error.

use std::io::{IsTerminal, Write, stderr};

use berth_config::LogFormat;
use berth_core::error::Error;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub fn start(format: LogFormat, level: Level) {
    // The AWS SDK logs credentials and bodies at its finer levels, and warns of every provider
    // that it passes over.
    let filter = Targets::new().with_target("berth", level).with_default(Level::ERROR);
    let lines = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    // The message may quote a caller's text, and plain lines would break a JSON log.
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string);
        tracing::error!(thread = std::thread::current().name(), place, "a thread panicked");
    }));
}

/// The last words of a process that could not go on.
pub fn report(error: &Error, format: LogFormat) {
    match format {
        LogFormat::Text => _ = writeln!(stderr(), "error: {error:#}"),
        LogFormat::Json => {
            // The log settings themselves may be what failed.
            start(format, Level::ERROR);
            tracing::error!("{error:#}");
        }
    }
}
