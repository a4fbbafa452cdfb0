//! The commands, and the wiring that they share.

mod check;
mod curl;
mod logging;
mod serve;
mod summary;
mod transform;

use std::{io::IsTerminal, sync::Arc};

use crate::{
    api,
    config::{self, Command, Layers, LogFormat, LogSettings, Settings, Variables},
    error::Failure,
    health::Health,
    metrics::Metrics,
    registry::{self, Registry},
};

/// Returns the exit status.
pub fn run() -> i32 {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let (command, mut layers) = config::parse_arguments(arguments);
    let variables = Variables::from_environment();
    let variables = if command == Command::Transform { variables.for_a_job() } else { variables };
    variables.add_to(&mut layers);

    let for_people = command != Command::Serve || std::io::stderr().is_terminal();
    let mut format = if for_people { LogFormat::Text } else { LogFormat::Json };
    let outcome = LogSettings::read(&layers).and_then(|log| {
        format = log.format.unwrap_or(format);
        logging::start(format, log.level);
        execute(command, layers, &variables)
    });
    match outcome {
        Ok(()) => 0,
        Err(failure) => {
            logging::report(&failure, format);
            1
        }
    }
}

fn execute(command: Command, layers: Layers, variables: &Variables) -> Result<(), Failure> {
    layers.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let settings = Arc::new(Settings::read(layers, variables.platform()?)?);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|error| Failure::new(format!("cannot start: {error}")))?;
    let outcome = match command {
        Command::Serve => runtime.block_on(serve::run(settings)),
        Command::Transform => runtime.block_on(transform::run(settings)),
        Command::Check => runtime.block_on(check::run(settings)),
    };
    // Dropping it would wait for a download that nobody needs any more.
    std::mem::forget(runtime);
    outcome
}

/// Ends once every start-up model can answer.
async fn load_models(
    settings: &Arc<Settings>,
    metrics: &Metrics,
    health: &Arc<Health>,
) -> Result<Arc<Registry>, Failure> {
    let registry = registry::load_all(settings, metrics, health).await?;
    api::probe_workflows(settings, &registry, health).await.map(|()| registry)
}
