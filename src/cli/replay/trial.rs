//! Sends each request to both sides, and compares what comes back.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use berth_codec::replay::{
    Body, Comparison, Difference, Mismatch, Recorded, Rules, compare, read_reply,
};
use berth_core::{error::Result, task::Task};
use berth_serve::registry::{Model, Service};

use super::client::{Answer, Client};

pub struct Trial {
    pub model: Arc<Model>,
    pub ours: Client,
    /// Without it, the recorded replies are the other side.
    pub theirs: Option<Client>,
    pub ignored: Vec<String>,
    pub keeps_replies: bool,
}

pub enum Verdict {
    Compared {
        comparison: Comparison,
        is_shape_only: bool,
    },
    NothingToCompare,
    /// With what ours said.
    BothRefused(String),
}

pub struct Case {
    pub id: String,
    pub verdict: Verdict,
    /// Of each side's good answer, with ours first.
    pub times: [Option<Duration>; 2],
    /// Ours, if it is kept. An error is what it said.
    pub reply: Result<Option<Body>, String>,
}

impl Trial {
    /// In the order of the requests.
    pub fn run(
        &self,
        requests: &[Recorded],
        callers: usize,
        on_each: impl Fn() + Sync,
    ) -> Result<Vec<Case>> {
        let next = AtomicUsize::new(0);
        let work = || {
            let mut cases = Vec::new();
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(request) = requests.get(index) else { return Ok(cases) };
                // The others stop too.
                let case =
                    self.case(request).inspect_err(|_| next.store(requests.len(), Relaxed))?;
                cases.push((index, case));
                on_each();
            }
        };
        let parts: Result<Vec<_>> = std::thread::scope(|scope| {
            let threads =
                Vec::from_iter((0..callers.min(requests.len())).map(|_| scope.spawn(work)));
            let ended = threads.into_iter().map(|thread| thread.join());
            ended
                .map(|part| part.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        let mut cases = Vec::from_iter(parts?.into_iter().flatten());
        cases.sort_by_key(|(index, _)| *index);
        Ok(cases.into_iter().map(|(_, case)| case).collect())
    }

    fn case(&self, request: &Recorded) -> Result<Case> {
        let ours = self.ours.send(request)?;
        // A recording has no status.
        let recorded = |body: Body| {
            let is_error = body
                .as_json()
                .is_some_and(|reply| reply.as_object().is_some_and(|all| all.keys().eq(["error"])));
            Answer {
                status: if is_error && !ours.is_good() { 400 } else { 200 },
                body,
                time: Duration::ZERO,
            }
        };
        let theirs = match &self.theirs {
            Some(client) => Some(client.send(request)?),
            None => request.reply.clone().map(recorded),
        };
        let time_of = |answer: &Answer| answer.is_good().then_some(answer.time);
        let times =
            [time_of(&ours), theirs.as_ref().filter(|_| self.theirs.is_some()).and_then(time_of)];
        let verdict = match theirs {
            None => Verdict::NothingToCompare,
            Some(theirs) => self.judge(request, &ours, &theirs)?,
        };
        let reply = if ours.is_good() {
            Ok(self.keeps_replies.then_some(ours.body))
        } else {
            Err(ours.summary())
        };
        Ok(Case { id: request.id.clone(), verdict, times, reply })
    }

    fn judge(&self, request: &Recorded, ours: &Answer, theirs: &Answer) -> Result<Verdict> {
        if [ours, theirs].iter().all(|answer| (400..500).contains(&answer.status)) {
            return Ok(Verdict::BothRefused(ours.summary()));
        }
        if !ours.is_good() || !theirs.is_good() {
            let [ours, theirs] = [ours, theirs].map(Answer::summary);
            let worst = Some(Difference {
                kind: Mismatch::Status,
                size: 0.0,
                place: String::new(),
                ours,
                theirs,
            });
            return Ok(Verdict::Compared {
                comparison: Comparison { worst, ..Comparison::default() },
                is_shape_only: false,
            });
        }
        let generates = self.model.service() == Service::Generate;
        let vector_tasks = [Task::SentenceEmbedding, Task::FeatureExtraction, Task::ImageFeatures];
        let mut rules = Rules {
            tolerance: self.model.settings.closeness.tolerance,
            min_cosine: self.model.settings.closeness.min_cosine,
            has_vectors: self.model.task().is_some_and(|task| vector_tasks.contains(&task)),
            is_shape_only: request.is_sampled(generates),
            ignored: &self.ignored,
        };
        let [own, other] = [ours, theirs].map(|answer| read_reply(&answer.body));
        let mut comparison = compare(&own, &other, rules);
        // A checkpoint's own settings may have it sample, which a second answer shows.
        if generates && comparison.worst.is_some() && !rules.is_shape_only {
            let again = self.ours.send(request)?;
            let worst = compare(&read_reply(&again.body), &own, rules).worst;
            if again.is_good() && worst.is_some_and(|worst| worst.kind >= Mismatch::Text) {
                rules.is_shape_only = true;
                comparison = compare(&own, &other, rules);
            }
        }
        Ok(Verdict::Compared { comparison, is_shape_only: rules.is_shape_only })
    }
}
