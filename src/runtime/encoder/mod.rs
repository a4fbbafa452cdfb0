//! Callers' side of an encoder's tasks.

mod classify;
mod embed;
mod entities;
mod masks;
mod packer;
mod reader;
mod spans;

use std::{sync::Arc, time::Instant};

use berth_checkpoint::{
    Shard, Tokenization,
    encoder::{Checkpoint, TaskConfig},
    spec::Head,
};
use berth_core::{
    error::{Error, Result, some_of},
    plan::BASE,
    task::{Answer, Content, Item, Options, Outputs, Request, Task, Work},
    units::Size,
};
use berth_engine::{DeviceSlot, Encoder, Matrix, Precision, Sequence, Weights};
use futures_util::future::{BoxFuture, try_join_all};
use packer::{Job, Packer};
use reader::Reader;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{
    AdapterLoader, Context,
    adapter::Adapter,
    inbox::Inbox,
    service::{Call, Info, Services, TaskService},
};

/// The sequences of one item, and how their outputs become its answer.
struct Plan {
    sequences: Vec<Sequence>,
    finish: Box<dyn FnOnce(Vec<Matrix>) -> Result<Content> + Send>,
}

impl Plan {
    fn of_one(
        sequence: Sequence,
        finish: impl FnOnce(&Matrix) -> Result<Content> + Send + 'static,
    ) -> Self {
        let finish = |outputs: Vec<Matrix>| finish(outputs.first().ok_or_else(Error::dropped)?);
        Self { sequences: vec![sequence], finish: Box::new(finish) }
    }
}

pub struct EncoderModel {
    inbox: Arc<Inbox<Job>>,

    kit: Arc<TaskConfig>,
    max_length: usize,
    weights: String,
    pub adapter_loader: AdapterLoader,
}

impl EncoderModel {
    pub async fn load(
        checkpoint: Checkpoint,
        precision: Precision,
        context: Context,
    ) -> Result<Self> {
        let Checkpoint { stored, kit } = checkpoint;
        let (text, own) = (&context.settings.text, stored.spec.max_length);
        let max_length = text.max_model_len.unwrap_or(own);
        if !(8..=own).contains(&max_length) {
            return Err(Error::bad_input(format!(
                "--max-model-len is {max_length}, but this model takes 8 to {own} tokens"
            )));
        }
        // A CPU is no faster on more, and every text waits for its whole batch.
        let tokens =
            text.max_batch_tokens.unwrap_or(if context.is_on_cpu() { 1024 } else { 16384 });
        let size = Size(precision.size_of(&stored, &Shard::whole(&stored.spec)));
        let (inbox, kit) = (Arc::new(Inbox::new(context, tokens)), Arc::new(kit));
        let (adapter_loader, installers) = AdapterLoader::new(
            &inbox.context,
            stored.spec.clone(),
            Tokenization::Encoder(kit.clone()),
            precision.datatype,
        );
        let weights = format!("{}, {size} {precision}", stored.class);
        let on_lane = inbox.clone();
        let load = move |(replica, installer), slots: &[DeviceSlot]| {
            let weights = Weights::load(&stored, Shard::whole(&stored.spec), precision, &slots[0])?;
            let encoder = Encoder { weights };
            Ok((Box::new(Packer::new(encoder, on_lane.clone(), installer, replica)) as _, ()))
        };
        inbox.context.start(installers.into_iter().enumerate(), load).await?;

        Ok(Self { inbox, kit, max_length, weights, adapter_loader })
    }

    /// Runs two tokens through the layers and the head, under an adapter if one is given.
    pub async fn probe(&self, adapter: Option<Arc<Adapter>>) -> Result<()> {
        let (id, _, kit) = self.parts_of(adapter.as_deref());
        let head = if kit.lacks.is_some() { Head::States } else { Head::of(kit.task) };
        let deadline = Instant::now() + self.inbox.context.settings.load_timeout.value;
        let probes = (0..self.inbox.context.replicas.len()).map(|replica| {
            let sequence =
                Sequence { ids: vec![0, 0], types: vec![0, 0], adapter: id, head, read: vec![0] };
            run(self.inbox.clone(), vec![sequence], adapter.clone(), deadline, Some(replica))
        });
        let outputs = try_join_all(probes).await?;
        match outputs
            .iter()
            .flatten()
            .flat_map(|output| &output.values)
            .all(|value| value.is_finite())
        {
            true => Ok(()),
            false => Err(Error::bad_input(
                "its output is not finite; the weights are damaged, or need --dtype fp32",
            )),
        }
    }

    pub fn into_services(self) -> Services {
        let TaskConfig { task, labels, lacks, .. } = &*self.kit;
        let only = if lacks.is_some() { ", with an adapter's head" } else { "" };
        let mut facts = vec![
            ("weights", self.weights.clone()),
            ("task", format!("{task}{only}")),
            ("input", format!("text, up to {} tokens", self.max_length)),
        ];
        facts.extend((!labels.names.is_empty()).then(|| ("labels", some_of(&labels.names))));
        let unbatched_because = self.inbox.context.unbatched_because();
        let info = Info { platform: "huggingface_encoder", facts, unbatched_because };
        Services { info, task: Some(Arc::new(self)), ..Services::default() }
    }

    fn parts_of<'a>(&'a self, adapter: Option<&'a Adapter>) -> (u64, usize, &'a Arc<TaskConfig>) {
        match adapter {
            Some(Adapter { id, vocabulary, kit: Tokenization::Encoder(kit), .. }) => {
                (*id, *vocabulary, kit)
            }
            _ => (BASE, self.kit.spec.vocabulary(), &self.kit),
        }
    }
}

fn plan(reader: &Reader<'_>, item: Item, options: &Arc<Options>) -> Result<Plan> {
    match (&options.work, item) {
        (&Work::Classify { top, scoring }, item) => classify::labels(reader, item, top, scoring),
        (&Work::Rank { is_raw }, item @ Item::Pair(..)) => {
            classify::relevance(reader, item, is_raw)
        }
        (Work::Answer(answering), Item::Pair(question, context)) => {
            spans::plan(reader, &question, context, answering.clone())
        }
        (Work::Rank { .. }, _) => Err(Error::bad_input(
            "a query and a document are expected: {text, text_pair}, or query with documents",
        )),
        (Work::Answer(_), _) => Err(Error::bad_input("a question and a context are expected")),
        (Work::Features, item) => embed::states(reader, item),
        (Work::Embed(embedding), item) => embed::vector(reader, item, embedding),
        (Work::Tag(tagging), Item::Text(text)) => entities::plan(reader, text, tagging.clone()),
        (Work::Fill { top_k, targets }, Item::Text(text)) => {
            masks::plan(reader, text, *top_k, targets)
        }
        (Work::ZeroShot { labels, template, is_multi_label }, Item::Text(text)) => {
            classify::zero_shot(reader, text, labels.clone(), template, *is_multi_label)
        }
        _ => Err(Error::bad_input("this task takes one text, and not a pair")),
    }
}

/// A batch's worth of `sequences` waits at a time, so that a long request takes turns with others.
async fn run(
    inbox: Arc<Inbox<Job>>,
    sequences: Vec<Sequence>,
    adapter: Option<Arc<Adapter>>,
    deadline: Instant,
    probed: Option<usize>,
) -> Result<Vec<Matrix>> {
    let (mut outputs, mut rest, limits) =
        (Vec::new(), sequences.into_iter().peekable(), inbox.limits());
    while let Some(first) = rest.next() {
        let (mut tokens, mut sequences) = (first.ids.len(), vec![first]);
        while sequences.len() < limits.batch_rows
            && let Some(next) = rest.next_if(|next| tokens + next.ids.len() <= limits.batch_bytes)
        {
            tokens += next.ids.len();
            sequences.push(next);
        }
        let (reply, answer) = oneshot::channel();
        let job = Job {
            sequences,
            arrived: Instant::now(),
            deadline,
            is_probe: probed.is_some(),
            reply,
            _adapter: adapter.clone(),
        };
        match probed {
            Some(replica) => inbox.push_probe(replica, job),
            None if outputs.is_empty() => inbox.push(job)?,
            None => inbox.readmit(job),
        }
        outputs.extend(inbox.answer(answer, deadline).await?);
    }
    Ok(outputs)
}

impl TaskService for EncoderModel {
    fn task(&self, adapter: Option<&Adapter>) -> Task {
        self.parts_of(adapter).2.task
    }

    fn begin(&self, request: Request, call: Call) -> Result<BoxFuture<'static, Result<Outputs>>> {
        let Request { items, first_index, options } = request;
        let Call { deadline, adapter } = call;
        let (id, vocabulary, kit) = self.parts_of(adapter.as_deref());
        if let Some(part) =
            kit.lacks.as_ref().filter(|_| !matches!(options.work, Work::Features | Work::Embed(_)))
        {
            return Err(Error::bad_input(format!(
                "the base lacks {part}, so a request must name an adapter"
            )));
        }
        let reader =
            Reader { kit, adapter: id, vocabulary, max_length: self.max_length, cut: &options.cut };
        let (mut sequences, mut finishers) = (Vec::new(), Vec::new());
        for plan in Request::each(items, first_index, |item| plan(&reader, item, &options))? {
            let tokens = plan.sequences.iter().map(|sequence| sequence.ids.len()).sum();
            finishers.push((plan.sequences.len(), tokens, plan.finish));
            sequences.extend(plan.sequences);
        }
        let running = run(self.inbox.clone(), sequences, adapter, deadline, None);
        Ok(Box::pin(async move {
            let outputs = running.await?;
            // Each number may become an entry with its own text.
            let size = outputs.iter().map(|output| 16 * output.values.len()).sum();
            let finish = move || {
                let mut outputs = outputs.into_iter();
                let answers = finishers.into_iter().map(|(count, tokens, finish)| {
                    Ok(Answer { content: finish(outputs.by_ref().take(count).collect())?, tokens })
                });
                answers.collect()
            };
            Ok(Outputs { size, finish: Box::new(finish) })
        }))
    }

    fn example(&self, adapter: Option<&Adapter>) -> Option<(Vec<String>, Value)> {
        let (kit, text) = (self.parts_of(adapter).2, "Ada lives in London.".to_owned());
        let mask = kit.lexicon.special("mask_token").map_or("", |(mask, _)| mask);
        Some(match kit.task {
            Task::FillMask => (vec![text.replace("London", mask)], json!({})),
            Task::ZeroShot => (vec![text], json!({"candidate_labels": "travel, sport"})),
            task if task.needs_pairs() => {
                (vec!["Where does Ada live?".to_owned(), text], json!({}))
            }
            _ => (vec![text], json!({})),
        })
    }
}

impl Drop for EncoderModel {
    fn drop(&mut self) {
        self.inbox.close();
    }
}
