//! Starts a generator, on berth's own engine or on transformers in Python.

use std::{path::Path, sync::Arc};

use berth_checkpoint::{
    Rope, Shard, Tokenization,
    decoder::{Checkpoint, DecoderTokenizer, GenerationConfig, text_for_transformers},
};
use berth_core::{error::Result, units::Size};
use berth_engine::{Decoder, DeviceSlot, Precision};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    Generator,
    arrivals::Arrivals,
    capacity::Fit,
    engine::{Engine, Native},
    stepper::{Load, Stepper},
};
use crate::{
    AdapterLoader, Context,
    python::{CausalModel, Launch},
    schedule::{Blocks, Scheduler},
};

/// What the registry has decided about a decoder's memory.
pub struct Allowance {
    pub precision: Precision,
    pub kv_cache: Size,
}

/// What callers' requests are held to.
struct Model {
    vocabulary: usize,
    ropes: Vec<Rope>,
    text: Arc<DecoderTokenizer>,
    config: GenerationConfig,
    weights: String,
}

impl Generator {
    pub async fn load(
        checkpoint: Checkpoint,
        allowance: Allowance,
        context: Context,
    ) -> Result<(Self, AdapterLoader)> {
        let precision = allowance.precision;
        let context = Arc::new(context);
        let Checkpoint { stored, text, generation: config } = checkpoint;
        let spec = stored.spec.clone();
        let weights = Size(precision.size_of(&stored, &Shard::whole(&spec)));
        let fit = Fit::new(&spec, weights, (allowance.kv_cache, precision.cache_type()), &context)?;
        let model = Model {
            vocabulary: spec.vocabulary(),
            ropes: spec.ropes.clone(),
            text: Arc::new(text),
            config,
            weights: format!("{}, {weights} {precision}", stored.class),
        };
        let tokenization = Tokenization::Decoder(model.text.clone());
        let (adapter_loader, installers) =
            AdapterLoader::new(&context, spec, tokenization, precision.datatype);
        let capacity = fit.capacity.clone();
        let stored = Arc::new(stored);
        let load = move |installer, slots: &[DeviceSlot]| {
            let decoder = Decoder::load(stored.clone(), precision, capacity.clone(), slots)?;
            let kernels = decoder.kernels();
            Ok((Box::new(Native { decoder, installer }) as _, kernels))
        };
        let (mut generator, kernels) = Self::start(model, fit, context, installers, load).await?;
        generator.facts.push(("KV cache", format!("grows up to {}", allowance.kv_cache)));
        generator.facts.extend(precision.faster().map(|how| ("faster", how.into())));
        generator.facts.extend(kernels.map(|kernels| ("kernels", kernels)));
        Ok((generator, adapter_loader))
    }

    /// It has a worker for each launch. Each saves the tokenizer in the folder `saved`.
    pub async fn load_in_python(
        folder: &Path,
        saved: &Path,
        launches: Vec<Launch>,
        mut context: Context,
    ) -> Result<Self> {
        context.move_to_own_lanes(launches.iter().map(|launch| launch.slot.clone()))?;
        let mut engines = Vec::new();
        for (replica, launch) in context.replicas.iter().zip(launches) {
            let timeout = context.settings.python.timeout.clone();
            engines.push(replica.lane.prepare(move || CausalModel::load(launch, timeout)).await?);
        }
        let (engines, mut facts): (Vec<_>, Vec<_>) = engines.into_iter().unzip();
        let facts = facts.swap_remove(0);
        let (mut text, config) = text_for_transformers(folder, saved, facts.vocabulary)?;
        let settings = &context.settings.text;
        text.set_template(settings.chat_template.as_deref(), &settings.template_variables)?;
        let model = Model {
            vocabulary: facts.vocabulary,
            ropes: Vec::new(),
            text: Arc::new(text),
            config,
            weights: format!("{}, by transformers in Python, which is slow", facts.class),
        };
        let fit = Fit::without_cache(facts.max_length, &context)?;
        let load = |engine, _: &[DeviceSlot]| Ok((Box::new(engine) as _, ()));
        Ok(Self::start(model, fit, Arc::new(context), engines, load).await?.0)
    }

    /// `load` makes each replica's engine of one of `parts`, on its lane.
    async fn start<P: Send + 'static, T: Send + 'static>(
        Model { vocabulary, ropes, text, config, weights }: Model,
        Fit { capacity, budget, blocks, states, length_flag }: Fit,
        context: Arc<Context>,
        parts: Vec<P>,
        load: impl Fn(P, &[DeviceSlot]) -> Result<(Box<dyn Engine>, T)> + Send + Sync + 'static,
    ) -> Result<(Self, T)> {
        let settings = &context.settings;
        let replicas = context.replicas.len();
        let max_length = capacity.max_length;
        let metrics = context.metrics.with_generation();
        metrics.cache_capacity.set((replicas * capacity.layout.tokens_in(blocks.capacity)) as i64);
        let running = budget.sequences.saturating_mul(replicas);
        let permits = settings.max_queue.value.saturating_add(running).min(Semaphore::MAX_PERMITS);

        let arrivals = Arc::new(Mutex::new(Arrivals::new(replicas)));
        let on_lane = context.clone();
        let shared = arrivals.clone();
        let load = move |(replica, part), slots: &[DeviceSlot]| {
            let (engine, told) = load(part, slots)?;
            let stepper = Stepper {
                engine,
                scheduler: Scheduler::new(Blocks::new(capacity.layout.clone(), blocks, states)),
                budget,
                replica,
                arrivals: shared.clone(),
                context: on_lane.clone(),
                metrics: metrics.clone(),
                unfinished: None,
                reduced: None,
                reported: Load::default(),
            };
            Ok((stepper, told))
        };
        let told = context.start(parts.into_iter().enumerate(), load).await?;

        let format = settings.text.generation_format().name();
        let facts = vec![
            ("weights", weights),
            ("input", format!("text, up to {max_length} tokens with its answer")),
            ("output", format!("text, in the {format} format on /invocations")),
        ];
        let permits = Arc::new(Semaphore::new(permits));
        Ok((
            Self {
                context,
                arrivals,
                vocabulary,
                ropes,
                text,
                config,
                max_length,
                length_flag,
                facts,
                permits,
            },
            told,
        ))
    }
}
