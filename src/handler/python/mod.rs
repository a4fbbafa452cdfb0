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
    engine::Lane,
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
    pub async fn load(
        platform: &'static str,
        launch: Launch,
        workers: usize,
        is_vital: bool,
        context: Context,
    ) -> Result<Self, Failure> {
        let start = async |launch: Launch| {
            let started = tokio::task::spawn_blocking(move || Process::start(&launch)).await;
            started.map_err(|_| Failure::new("starting Python ended in a panic"))?
        };
        // The first may download or unpack what the others then find.
        let (first, facts) = start(launch.clone()).await?;
        let others = try_join_all((1..workers).map(|_| start(launch.clone()))).await?;

        let is_chosen = context.settings.max_batch_requests.is_some();
        let mut inbox = Inbox::new(context, MAX_BATCH_BYTES);
        if facts["gains_from_batches"] != true && !is_chosen {
            inbox.change_limits(|limits| limits.batch_requests = 1);
        }
        inbox.lanes = (0..workers).map(|_| Lane::spawn("python", 1)).collect::<Result<_, _>>()?;
        inbox.context.metrics.worker_restarts();
        let notes = vec![
            ("handler", launch.setup["entry"].as_str().unwrap_or_default().to_owned()),
            ("workers", format!("{workers}, each with {} threads", launch.threads)),
        ];
        let crew = Arc::new(Crew { inbox, launch, alive: AtomicUsize::new(workers), is_vital });
        for (lane, process) in crew
            .inbox
            .lanes
            .iter()
            .zip([first].into_iter().chain(others.into_iter().map(|(process, _)| process)))
        {
            lane.add(Box::new(Supervisor::new(process, crew.clone())));
        }
        Ok(Self { crew, platform, notes })
    }
}

impl Servable for PythonModel {
    fn describe(&self) -> Description {
        let Context { settings, device, .. } = &self.crew.inbox.context;
        let reason = match settings.batching {
            Batching::Off => "batching is set to off",
            _ => "the handler takes one request at a time",
        };
        Description {
            platform: self.platform,
            device: device.to_string(),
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
