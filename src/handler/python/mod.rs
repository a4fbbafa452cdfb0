//! Users' own code as a servable. It runs in worker processes, and the queue stays here.

mod exported;
mod frames;
mod job;
mod package;
mod process;
mod supervisor;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Instant,
};

pub use exported::ExportedModule;
use futures_util::future::{BoxFuture, try_join_all};
use job::Job;
pub use package::{Interpreter, absolute};
pub use process::Launch;
use process::Process;
use supervisor::{Crew, Supervisor};

use super::{Context, inbox::Inbox};
use crate::{
    config::Batching,
    error::{Failure, Result},
    hosted::{Message, Reply},
    servable::{Description, Servable},
};

const MAX_BATCH_BYTES: usize = 64 << 20;

pub struct PythonModel {
    crew: Arc<Crew>,
    platform: &'static str,
    notes: Vec<(&'static str, String)>,
}

impl PythonModel {
    /// It has a worker for each launch.
    pub async fn load(
        platform: &'static str,
        launches: Vec<Launch>,
        is_vital: bool,
        mut context: Context,
    ) -> Result<Self, Failure> {
        let start = async |launch: Launch| {
            let started = tokio::task::spawn_blocking(move || Process::start(&launch)).await;
            started.map_err(|_| Failure::new("starting Python ended in a panic"))?
        };
        // The first may download or unpack what the others then find.
        let (first, facts) = start(launches[0].clone()).await?;
        let others = try_join_all(launches[1..].iter().cloned().map(start)).await?;
        context.move_to_own_lanes(launches.iter().map(|launch| launch.seat.clone()))?;

        let is_chosen = context.settings.max_batch_requests.is_some();
        let inbox = Inbox::new(context, MAX_BATCH_BYTES);
        if facts["gains_from_batches"] != true && !is_chosen {
            inbox.change_limits(|limits| limits.batch_requests = 1);
        }
        inbox.context.metrics.worker_restarts();
        let (Launch { setup, seat, .. }, workers) = (&launches[0], launches.len());
        let notes = vec![
            ("handler", setup["entry"].as_str().unwrap_or_default().to_owned()),
            ("workers", format!("{workers}, each with {} threads", seat.threads)),
        ];
        let crew = Arc::new(Crew { inbox, alive: AtomicUsize::new(workers), is_vital });
        let processes = [first].into_iter().chain(others.into_iter().map(|(process, _)| process));
        for ((replica, launch), process) in
            crew.inbox.context.replicas.iter().zip(launches).zip(processes)
        {
            replica.lane.add(Box::new(Supervisor::new(process, launch, crew.clone())));
        }
        Ok(Self { crew, platform, notes })
    }
}

impl Servable for PythonModel {
    fn describe(&self) -> Description {
        let reason = match self.crew.inbox.context.settings.batching {
            Batching::Off => "batching is set to off",
            _ => "the handler takes one request at a time",
        };
        Description {
            platform: self.platform,

            unbatched_because: (self.crew.inbox.limits().batch_requests == 1)
                .then(|| reason.to_owned()),
            notes: self.notes.clone(),
            ..Description::default()
        }
    }

    fn host(&self, message: Message, deadline: Instant) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let (job, answer) = Job::new(message, deadline);
            self.crew.inbox.push(job)?;
            self.crew.inbox.answer(answer, deadline).await
        })
    }
}

impl Drop for PythonModel {
    fn drop(&mut self) {
        self.crew.inbox.close();
    }
}
