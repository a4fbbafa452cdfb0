//! Users' own code. It runs in worker processes, and the queue stays here.

mod causal_lm;
mod exported;
mod frames;
mod hooks;
mod isolated;
mod job;
mod launch;
mod log;
mod package;
mod process;
mod sessions;
mod supervisor;
mod worker;

use std::sync::{Arc, atomic::AtomicUsize};

use berth_core::{
    error::{Error, Result},
    raw::{Message, Reply},
};
pub use causal_lm::CausalModel;
pub use exported::ExportedModule;
use futures_util::future::{BoxFuture, try_join_all};
pub use hooks::Hooks;
pub use isolated::{ISOLATED_WORKER, run_isolated};
use job::Job;
pub use launch::{Launch, Program};
pub use package::{Interpreter, Package, absolute};
use process::Process;
use supervisor::{Supervisor, WorkerPool};
use tokio::sync::oneshot;

use crate::{
    Context,
    inbox::{Entry, Inbox},
    service::{Call, Info, RawService, Services},
};

const MAX_BATCH_BYTES: usize = 64 << 20;

pub struct PythonModel {
    pool: Arc<WorkerPool>,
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
    ) -> Result<Self> {
        let start = async |launch: Launch| {
            let started = tokio::task::spawn_blocking(move || Process::start(&launch)).await;
            started.map_err(|_| Error::internal("starting Python ended in a panic"))?
        };
        // The first may download or unpack what the others then find.
        let mut launch = launches[0].clone();
        launch.setup["is_first"] = true.into();
        let (first, facts) = start(launch).await?;
        let others = try_join_all(launches[1..].iter().cloned().map(start)).await?;
        context.move_to_own_lanes(launches.iter().map(|launch| launch.slot.clone()))?;

        let is_chosen = context.settings.max_batch_requests.is_some();
        let inbox = Inbox::new(context, MAX_BATCH_BYTES);
        if facts["gains_from_batches"] != true && !is_chosen {
            inbox.change_limits(|limits| limits.batch_requests = 1);
        }
        inbox.context.metrics.worker_restarts();
        let Launch { setup, slot, .. } = &launches[0];
        let workers = launches.len();
        let mut notes = vec![
            ("handler", setup["entry"].as_str().unwrap_or_default().to_owned()),
            ("workers", format!("{workers}, each with {} threads", slot.threads)),
        ];
        notes.extend(facts["task"].as_str().map(|task| ("task", task.to_owned())));
        let pool = Arc::new(WorkerPool {
            pinned: (0..workers).map(|_| inbox.sibling()).collect(),
            inbox,
            alive: AtomicUsize::new(workers),
            failure: Default::default(),
            is_vital,
        });
        let processes = [first].into_iter().chain(others.into_iter().map(|(process, _)| process));
        for (index, (launch, process)) in launches.into_iter().zip(processes).enumerate() {
            let supervisor = Supervisor::new(process, launch, index, pool.clone());
            pool.inbox.context.replicas[index].lane.add(Box::new(supervisor));
        }
        Ok(Self { pool, platform, notes })
    }

    pub fn into_services(self) -> Services {
        let inbox = &self.pool.inbox;
        let one_at_a_time = (inbox.limits().batch_requests == 1)
            .then(|| "the handler takes one request at a time".to_owned());
        let unbatched_because = inbox.context.unbatched_because().or(one_at_a_time);
        let facts = self.notes.clone();
        let info = Info { platform: self.platform, facts, unbatched_because, ..Info::default() };
        Services { info, raw: Some(Arc::new(self)), ..Services::default() }
    }
}

impl RawService for PythonModel {
    fn ready(&self) -> Result<()> {
        self.pool.ready()
    }

    fn call(&self, message: Message, call: Call) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let (reply, answer) = oneshot::channel();
            let deadline = call.deadline;
            let job = Job::new(message, call, reply);
            self.pool.inbox_of(&job).submit(job, Entry::New, answer, deadline).await
        })
    }
}

impl Drop for PythonModel {
    fn drop(&mut self) {
        self.pool.inbox.close();
    }
}
