//! Callers' side of an encoder's tasks.

mod characters;
mod classify;
mod embed;
mod entities;
mod images;
mod masks;
mod packer;
mod prepared;
mod reader;
mod spans;

use std::{sync::Arc, time::Instant};

use berth_checkpoint::{
    Shard, Tokenization,
    encoder::{Checkpoint, TaskConfig},
    spec::Head,
};
use berth_core::{
    bad_input, bail,
    error::{Error, Result, some_of},
    media::TowerInput,
    memory::Permit,
    plan::BASE,
    task::{Answer, Cut, Item, Options, Outputs, Request, Task, Top, Work},
    units::Size,
};
use berth_engine::{DeviceSlot, Encoder, Matrix, Precision, Sequence};
use futures_util::future::{BoxFuture, try_join_all};
use packer::{Job, Packer};
use prepared::Prepared;
use reader::Reader;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{
    AdapterLoader, Context, Preprocessor,
    inbox::{Entry, Inbox},
    service::{Adapter, Call, Info, Services, TaskService, TextInfo},
};

pub struct EncoderModel {
    inbox: Arc<Inbox<Job>>,
    config: Arc<TaskConfig>,
    max_length: usize,
    preprocessor: Option<Preprocessor>,
    weights: String,
    faster: Option<&'static str>,
    kernels: Option<String>,
    pub adapter_loader: AdapterLoader,
}

impl EncoderModel {
    pub async fn load(
        checkpoint: Checkpoint,
        precision: Precision,
        context: Context,
    ) -> Result<Self> {
        let Checkpoint { stored, task_config: config } = checkpoint;
        let text = &context.settings.text;
        let longest = stored.spec.max_length;
        let max_length = text.max_model_len.unwrap_or(longest);
        if !(8..=longest).contains(&max_length) && stored.spec.takes_text() {
            bail!("--max-model-len is {max_length}, but this model takes 8 to {longest} tokens");
        }
        // A CPU is no faster on more, and every text waits for its whole batch.
        let tokens =
            text.max_batch_tokens.unwrap_or(if context.is_on_cpu() { 1024 } else { 16384 });
        let size = Size(precision.size_of(&stored, &Shard::whole(&stored.spec)));
        let inbox = Arc::new(Inbox::new(context, tokens));
        let preprocessor =
            config.images.as_ref().map(|images| Preprocessor::new(images.settings.clone()));
        let preprocessor = preprocessor.transpose()?;
        let config = Arc::new(config);
        let spec = stored.spec.clone();
        let tokenization = Tokenization::Encoder(config.clone());
        let (adapter_loader, installers) =
            AdapterLoader::new(&inbox.context, spec, tokenization, precision.datatype);
        let weights = format!("{}, {size} {precision}", stored.class);
        let on_lane = inbox.clone();
        let load = move |(replica, installer), slots: &[DeviceSlot]| {
            let encoder = Encoder::load(&stored, precision, &slots[0])?;
            let kernels = encoder.kernels();
            let inbox = on_lane.clone();
            Ok((
                Packer {
                    replica,
                    encoder,
                    installer,
                    unfinished: None,
                    retries: Vec::new(),
                    inbox,
                },
                kernels,
            ))
        };
        let kernels = inbox.context.start(installers.into_iter().enumerate(), load).await?;

        Ok(Self {
            inbox,
            config,
            max_length,
            preprocessor,
            weights,
            faster: precision.faster(),
            kernels,
            adapter_loader,
        })
    }

    /// Runs two tokens, or an image, through the layers and the head, under an adapter if one is given.
    pub async fn probe(&self, adapter: Option<Arc<Adapter>>) -> Result<()> {
        let call = self.inbox.context.probe_call(adapter);
        let cut = Cut::default();
        let reader = self.reader(call.adapter.as_deref(), &cut, &call.memory);
        let TaskConfig { task, lacks, spec, .. } = &**reader.config;
        let head = if lacks.is_some() { Head::States } else { Head::of(*task) };
        let mut probes = Vec::new();
        for replica in 0..self.inbox.context.replicas.len() {
            let mut sequences = Vec::new();
            let [text_head, image_head] =
                if spec.contrast.is_some() { [Head::Pooled, Head::Image] } else { [head; 2] };
            if spec.takes_text() {
                sequences.push(Sequence {
                    ids: vec![0, 0],
                    types: vec![0, 0],
                    image: None,
                    adapter: reader.adapter,
                    head: text_head,
                    read: vec![0],
                });
            }
            if let Some(preprocessor) = &self.preprocessor {
                sequences.push(reader.image(preprocessor.blank(None)?, image_head)?);
            }
            probes.push(run(self.inbox.clone(), sequences, call.clone(), Entry::Probe(replica)));
        }
        let outputs = try_join_all(probes).await?;
        let mut values = outputs.iter().flatten().flat_map(|output| &output.values);
        if values.any(|value| !value.is_finite()) {
            let message = "its output is not finite; the weights are damaged, or need --dtype fp32";
            return Err(Error::bad_input(message));
        }
        Ok(())
    }

    pub fn into_services(self) -> Services {
        let TaskConfig { task, labels, lacks, spec, .. } = &*self.config;
        let only = if lacks.is_some() { ", with an adapter's head" } else { "" };
        let mut facts = vec![("weights", self.weights.clone()), ("task", format!("{task}{only}"))];
        facts.extend(
            spec.takes_text().then(|| ("input", format!("text, up to {} tokens", self.max_length))),
        );
        facts.extend(self.preprocessor.as_ref().map(|steps| ("images", steps.to_string())));
        facts.extend((!labels.names.is_empty()).then(|| ("labels", some_of(&labels.names))));
        facts.extend(self.faster.map(|how| ("faster", how.into())));
        facts.extend(self.kernels.clone().map(|kernels| ("kernels", kernels)));
        let unbatched_because = self.inbox.context.unbatched_because();
        let tokenization = Tokenization::Encoder(self.config.clone());
        let own_limit = self.config.sentence.max_length.unwrap_or(usize::MAX);
        let text = spec
            .takes_text()
            .then(|| TextInfo { tokenization, max_length: self.max_length.min(own_limit) });
        let embeds_images = self.preprocessor.is_some();
        let platform = "huggingface_encoder";
        let info =
            Info { platform, facts, unbatched_because, text, embeds_images, ..Info::default() };
        let inbox = self.inbox.clone();
        Services {
            info,
            task: Some(Arc::new(self)),
            rehearse_panic: Some(Box::new(move |rehearsal| inbox.rehearse_panic(rehearsal))),
            ..Services::default()
        }
    }

    fn reader<'a>(
        &'a self,
        adapter: Option<&'a Adapter>,
        cut: &'a Cut,
        memory: &'a Permit,
    ) -> Reader<'a> {
        Reader {
            config: self.config_of(adapter),
            adapter: adapter.map_or(BASE, |adapter| adapter.id),
            vocabulary: adapter.map_or(self.config.spec.vocabulary(), |adapter| adapter.vocabulary),
            max_length: self.max_length,
            cut,
            memory,
            preprocessor: self.preprocessor.as_ref(),
            max_pixels: &self.inbox.context.settings.max_image_pixels,
        }
    }

    fn config_of<'a>(&'a self, adapter: Option<&'a Adapter>) -> &'a Arc<TaskConfig> {
        match adapter.map(|adapter| &adapter.tokenization) {
            Some(Tokenization::Encoder(config)) => config,
            _ => &self.config,
        }
    }
}

fn prepare(reader: &Reader<'_>, item: Item, options: &Options) -> Result<Prepared> {
    let similarity = reader.config.images.as_ref().and_then(|images| images.similarity);
    match (&options.work, item) {
        (Work::ZeroShot { labels, template, .. }, image @ Item::Media(_))
            if let Some(similarity) = similarity =>
        {
            images::zero_shot(reader, image, labels.clone(), template, similarity)
        }
        (Work::Features, image @ Item::Media(_)) if similarity.is_some() => {
            images::pooled(reader, image)
        }
        (Work::PooledFeatures, item) => images::pooled(reader, item),
        (&Work::Classify { top, scoring }, item) => classify::labels(reader, item, top, scoring),
        (&Work::Rank { is_raw }, item @ Item::Pair(..)) => {
            classify::relevance(reader, item, is_raw)
        }
        (Work::Answer(answering), Item::Pair(question, context)) => {
            spans::prepare(reader, &question, context.to_string(), answering.clone())
        }
        (Work::Rank { .. }, _) => Err(Error::bad_input(
            "a query and a document are expected: {text, text_pair}, or query with documents",
        )),
        (Work::Answer(_), _) => Err(bad_input!("a question and a context are expected")),
        (Work::TokenLogits, item) => classify::token_logits(reader, item),
        (Work::Features, item) => embed::states(reader, item),
        (Work::Embed(embedding), item) => embed::vector(reader, item, embedding),
        (Work::Tag(tagging), Item::Text(text)) => entities::prepare(reader, text, tagging.clone()),
        (Work::Fill { top_k, targets }, Item::Text(text)) => {
            masks::prepare(reader, text, *top_k, targets)
        }
        (Work::ZeroShot { labels, template, is_multi_label }, Item::Text(text)) => {
            classify::zero_shot(reader, text, labels.clone(), template, *is_multi_label)
        }
        _ => Err(bad_input!("this task takes one text, and not a pair")),
    }
}

/// About the memory that one item takes until it has its answer: its tokens, the model's outputs,
/// and the JSON or the tensor that is made of them.
fn cost_of(reader: &Reader<'_>, sequences: &[Sequence], work: &Work) -> usize {
    const ENTRY: usize = 1024;
    let labels = reader.config.labels.names.len();
    let hidden = reader.config.spec.stacks().map(|stack| stack.hidden).max().unwrap_or(0);
    let of_sequence = |Sequence { ids, image, read, head, .. }: &Sequence| {
        let values = match head {
            Head::States => read.len() * hidden,
            Head::Pooled if reader.config.spec.is_sparse(*head) => 4 * reader.vocabulary,
            Head::Pooled | Head::Image => hidden,
            Head::Sequence => labels,
            Head::Token => read.len() * labels,
            Head::Span => read.len() * 2,
            Head::Mask => read.len() * reader.vocabulary,
        };
        let entries = match work {
            Work::Classify { top: Top::One, .. } => ENTRY,
            Work::Classify { .. } => labels * ENTRY,
            Work::Tag(_) => read.len() * ENTRY,
            Work::Fill { top_k, .. } => read.len() * top_k * (ENTRY + 8 * ids.len()),
            Work::Answer(answering) => answering.top_k * ENTRY,
            _ => ENTRY,
        };
        let pixels = match image.as_ref().map(|image| &image.input) {
            Some(TowerInput::Values(pixels)) => pixels.data().len(),
            _ => 0,
        };
        16 * ids.len() + pixels + 8 * values + entries
    };
    sequences.iter().map(of_sequence).sum()
}

/// A batch's worth of `sequences` waits at a time, so that a long request takes turns with others.
async fn run(
    inbox: Arc<Inbox<Job>>,
    sequences: Vec<Sequence>,
    call: Call,
    mut entry: Entry,
) -> Result<Vec<Matrix>> {
    let limits = inbox.limits();
    let mut outputs = Vec::new();
    let mut rest = sequences.into_iter().peekable();
    while let Some(first) = rest.next() {
        let mut tokens = first.length();
        let mut sequences = vec![first];
        while sequences.len() < limits.batch_rows
            && let Some(next) = rest.next_if(|next| tokens + next.length() <= limits.batch_bytes)
        {
            tokens += next.length();
            sequences.push(next);
        }
        let (reply, answer) = oneshot::channel();
        let job = Job {
            sequences,
            arrived: Instant::now(),
            call: call.clone(),
            is_probe: matches!(entry, Entry::Probe(_)),
            reply,
        };
        outputs.extend(inbox.submit(job, entry, answer, call.deadline).await?);
        entry = if let Entry::Probe(_) = entry { entry } else { Entry::Continued };
    }
    Ok(outputs)
}

impl TaskService for EncoderModel {
    fn task(&self, adapter: Option<&Adapter>) -> Task {
        self.config_of(adapter).task
    }

    fn begin(&self, request: Request, call: Call) -> Result<BoxFuture<'static, Result<Outputs>>> {
        let Request { items, first_index, options } = request;
        let adapter = call.adapter.as_deref();
        let config = self.config_of(adapter);
        let needs_head = match options.work {
            Work::Features | Work::PooledFeatures => false,
            Work::Embed(_) => config.spec.is_sparse(Head::Pooled),
            _ => true,
        };
        if needs_head && let Some(part) = &config.lacks {
            bail!("the base lacks {part}, so a request must name an adapter");
        }
        let reader = self.reader(adapter, &options.cut, &call.memory);
        let mut sequences = Vec::new();
        let mut finishers = Vec::new();
        let mut cost = 0;
        for item in Request::each(items, first_index, |item| prepare(&reader, item, &options))? {
            cost += cost_of(&reader, &item.sequences, &options.work);
            let tokens = item.sequences.iter().map(Sequence::length).sum();
            finishers.push((item.sequences.len(), tokens, item.finish));
            sequences.extend(item.sequences);
        }
        let inbox = self.inbox.clone();
        Ok(Box::pin(async move {
            call.memory.wait_for(cost).await?;
            let outputs = run(inbox, sequences, call, Entry::New).await?;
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
        let config = self.config_of(adapter);
        let text = "Ada lives in London.".to_owned();
        let mask = config.tokenizer.special("mask_token").map_or("", |(mask, _)| mask);
        Some(match config.task {
            Task::FillMask => (vec![text.replace("London", mask)], json!({})),
            Task::ZeroShotImage => {
                (vec![images::EXAMPLE.into()], json!({"candidate_labels": "cat, dog"}))
            }
            task if task.takes_images() => (vec![images::EXAMPLE.into()], json!({})),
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
