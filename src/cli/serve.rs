//! `berth serve`: load, open the port, and stop without losing a request.

use std::{pin::pin, sync::Arc, time::Duration};

use berth_api::Server;
use berth_config::{Settings, Variables};
use berth_core::error::{Result, listed};
use berth_runtime::Rehearsal;
use berth_serve::{App, registry::Registry};
use tokio::{
    signal::unix::{Signal, SignalKind},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{handlers::FILES, replay::known_answers::examine, signals::listen, summary, traces};

/// For the last refusals to reach their callers.
const FLUSH_TIME: Duration = Duration::from_millis(500);

pub async fn run(settings: Arc<Settings>, variables: &Variables) -> Result<()> {
    // First of all, because a container's first process ignores signals that it does not handle.
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let rehearsals = listen(SignalKind::user_defined2())?;

    let exporter = traces::exporter(variables)?;
    let app = tokio::select! {
        app = berth_serve::start(settings.clone(), FILES, Some(examine)) => app?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };

    let _traces = exporter.map(|exporter| traces::start(exporter, variables));
    let App { registry, health, .. } = &*app;
    tokio::spawn(rehearse_panics(rehearsals, registry.clone()));
    // Only now, because KServe's default probe takes an open port for a ready model.
    let server = Server::start(app.clone())?;
    let [grpc_address, management_address, metrics_address] =
        [server.grpc_address, server.management_address, server.metrics_address]
            .map(|address| address.map(|address| address.to_string()));
    let models = listed(registry.names());
    tracing::info!(address = %server.address, grpc_address, management_address, metrics_address, models, threads = settings.threads, "ready");
    if settings.platform.is_sagemaker {
        tokio::spawn(summary::log_every_minute(registry.clone()));
    }

    let (delay, outcome) = tokio::select! {
        _ = terminate.recv() => (settings.shutdown_delay, Ok(())),
        _ = interrupt.recv() => (Duration::ZERO, Ok(())),
        error = health.broken() => (settings.shutdown_delay, Err(error)),
    };
    health.begin_stopping();
    let deadline = Instant::now() + settings.shutdown_timeout;
    tracing::info!("stopping: readiness fails now, and the port closes in {delay:?}");
    tokio::select! {
        () = sleep(delay.min(settings.shutdown_timeout)) => {}
        _ = interrupt.recv() => {}
    }

    let mut drained = pin!(server.drain());
    let is_drained = tokio::select! {
        () = &mut drained => true,
        () = sleep_until(deadline) => false,
        _ = interrupt.recv() => false,
    };
    if !is_drained {
        tracing::warn!("the drain is over, so the requests that are left get 503");
        health.give_up();
        _ = timeout(FLUSH_TIME, drained).await;
    }
    tracing::info!("stopped");
    outcome
}

/// Each signal makes one panic, on the lane of whichever model next has requests.
async fn rehearse_panics(mut signals: Signal, registry: Arc<Registry>) {
    while signals.recv().await.is_some() {
        let rehearsal = Rehearsal::default();
        for model in registry.all() {
            if let Some(order) = &model.services.rehearse_panic {
                order(rehearsal.clone());
            }
        }
    }
}
