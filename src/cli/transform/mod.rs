//! `berth transform`: a batch transform job without a server.

mod files;
mod job;
mod origin;
mod pace;
mod parquet_source;
mod plan;
mod report;
mod sample;
mod source;
mod table;
mod text_source;

use std::{sync::Arc, time::Duration};

use berth_config::{Settings, Variables, transform::TransformSettings};
use berth_core::error::Result;
use berth_serve::registry::blocking;
use berth_store::Store;
use job::Job;
use pace::Pace;
use plan::Unit;
use tokio::signal::unix::SignalKind;

use super::{handlers::FILES, replay::known_answers::examine, signals::listen};

/// Spot instances and Kubernetes give at least half a minute.
const TIME_TO_SAVE: Duration = Duration::from_secs(20);

pub async fn run(settings: Arc<Settings>, variables: &Variables) -> Result<()> {
    let wanted = TransformSettings::read(&settings.layers, variables)?;
    let store = Store::new(settings.cache_dir.clone(), settings.cache_size);
    let list = move || Ok((plan::list(&store, &wanted)?, store, wanted));
    let (files, store, wanted) = blocking(list).await?;
    let app = berth_serve::start(settings, FILES, Some(examine)).await?;
    let job = Arc::new(Job::new(app, store, wanted)?);

    let mut terminations = listen(SignalKind::terminate())?;
    let mut interrupts = listen(SignalKind::interrupt())?;
    let stop = async {
        tokio::select! { _ = terminations.recv() => {}, _ = interrupts.recv() => {} }
        job.stop();
        tokio::select! { () = tokio::time::sleep(TIME_TO_SAVE) => {}, _ = interrupts.recv() => {} }
    };
    let own = job.clone();
    let work = blocking(move || {
        let units = plan::share(&own, files)?;
        match own.wanted.sample_rows {
            Some(count) => sample::run(&own, &units, count),
            None => work(&own, &units),
        }
    });
    tokio::select! {
        done = work => done,
        () = stop => job.check_going(),
    }
}

fn work(job: &Job, units: &[Unit]) -> Result<()> {
    plan::check_other_shardings(job, units)?;
    let setup = origin::Setup::of(job)?;
    job.report.begin(units.iter().map(Unit::size).sum());
    let (tables, files): (Vec<_>, Vec<_>) = units.iter().partition(|unit| unit.is_table());
    let mut pace = Pace::new(&job.model);
    let outcome = tables
        .iter()
        .try_for_each(|unit| {
            table::run(job, unit, &setup, &mut pace).map_err(|error| unit.blame(error))
        })
        .and_then(|()| files::run(job, &files, &setup));
    job.report.end(outcome.is_ok());
    outcome
}
