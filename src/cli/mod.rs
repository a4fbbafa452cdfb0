//! The commands, and the wiring that they share.

mod check;
mod curl;
mod handlers;
mod logging;
mod replay;
mod serve;
mod signals;
mod summary;
mod terminal;
mod traces;
mod transform;

use std::{io::IsTerminal, sync::Arc};

use berth_config::{Command, CommandLine, Layers, LogFormat, LogSettings, Settings, Variables};
use berth_core::error::{Error, Result};

/// Returns the exit status.
pub fn run() -> i32 {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let variables = Variables::from_environment();
    let CommandLine { command, mut layers, choice } =
        berth_config::parse_arguments(arguments, &variables);
    let variables = if command == Command::Transform { variables.for_a_job() } else { variables };
    variables.add_to(&mut layers, choice.as_ref());

    let is_replay = [Command::Compare, Command::Bench].contains(&command);
    let for_people = command != Command::Serve || std::io::stderr().is_terminal();
    let mut format = if for_people { LogFormat::Text } else { LogFormat::Json };
    let outcome = LogSettings::read(&layers).and_then(|log| {
        format = log.format.unwrap_or(format);
        logging::start(format, log.level);
        choice.iter().for_each(|choice| tracing::info!("{choice}"));
        execute(command, layers, &variables)
    });
    match outcome {
        Ok(true) => 0,
        Ok(false) => 1,
        Err(error) => {
            logging::report(&error, format);
            if is_replay { 2 } else { 1 }
        }
    }
}

/// Returns whether what it has found is good.
fn execute(command: Command, layers: Layers, variables: &Variables) -> Result<bool> {
    layers.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let settings = Arc::new(Settings::read(layers, variables.platform()?)?);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|error| Error::internal(format!("cannot start: {error}")))?;
    let outcome = match command {
        Command::Serve => runtime.block_on(serve::run(settings, variables)).map(|()| true),
        Command::Transform => runtime.block_on(transform::run(settings, variables)).map(|()| true),
        Command::Check => runtime.block_on(check::run(settings)).map(|()| true),
        Command::Compare => runtime.block_on(replay::compare::run(settings, variables)),
        Command::Bench => runtime.block_on(replay::bench::run(settings)),
    };
    // Dropping it would wait for a download that nobody needs any more.
    std::mem::forget(runtime);
    outcome
}
