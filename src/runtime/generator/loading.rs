//! Starts a generator, on berth's own engine or on transformers in Python.

use std::{path::Path, sync::Arc};

use berth_checkpoint::{
    Rope, Shard, Tokenization,
    decoder::{Checkpoint, DecoderTokenizer, GenerationConfig, text_for_transformers},
};
use berth_core::{
    bad_input,
    error::{Result, listed},
    task::Task,
    units::Size,
};
use berth_engine::{Decoder, DeviceSlot, Precision};
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use super::{
    Generator,
    arrivals::Arrivals,
    capacity::Fit,
    engine::{Engine, Native},
    images::Sight,
    prompts::SourceLimits,
    stepper::{Load, Stepper},
};
use crate::{
    AdapterLoader, Context, Preprocessor,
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
    start_token: Option<u32>,
    sight: Result<Sight>,
    cannot_search: Option<&'static str>,
    task: Task,
    task_parameters: Map<String, Value>,
}

/// A checkpoint that names its pairs of languages would translate no other without their prefix.
fn parameters_of<'a>(
    name: Option<&str>,
    task: Task,
    by_task: &'a Map<String, Value>,
) -> Result<Option<&'a Map<String, Value>>> {
    let own = name.and_then(|name| by_task.get(name)?.as_object());
    let pairs = Vec::from_iter(by_task.keys().filter(|name| name.starts_with("translation_")));
    if own.is_none() && task == Task::Translation && !pairs.is_empty() {
        let error =
            bad_input!("its config.json has no parameters for {}", name.unwrap_or_default());
        let advice = format!(
            "set --task to one of {}; or to text2text-generation, and give each text its prefix",
            listed(pairs)
        );
        return Err(error.advise(advice));
    }
    Ok(own)
}

impl Generator {
    pub async fn load(
        checkpoint: Checkpoint,
        task: Task,
        allowance: Allowance,
        context: Context,
    ) -> Result<(Self, AdapterLoader)> {
        let precision = allowance.precision;
        let context = Arc::new(context);
        let Checkpoint { stored, text, generation: config, images, task_parameters, speech: _ } =
            checkpoint;
        let spec = stored.spec.clone();
        let settings = &context.settings;
        if config.defaults.beams.is_some() && spec.start_token.is_none() {
            tracing::warn!(
                model = context.name,
                "num_beams in its generation_config.json counts only in the huggingface format"
            );
        }
        let sight = match images {
            Ok(reader) => Ok(Sight {
                preprocessor: Preprocessor::of_levels(reader.settings.clone())?,
                reader,
                spec: spec.clone(),
                max_pixels: settings.max_image_pixels.clone(),
            }),
            Err(reason) => Err(reason),
        };
        let of_task = parameters_of(settings.text.task.as_deref(), task, &task_parameters)?;
        let weights = Size(precision.size_of(&stored, &Shard::whole(&spec)));
        let fit = Fit::new(&spec, weights, (allowance.kv_cache, precision.cache_type()), &context)?;
        let model = Model {
            vocabulary: spec.vocabulary(),
            ropes: spec.stack.ropes.clone(),
            text: Arc::new(text),
            config,
            weights: format!("{}, {weights} {precision}", stored.class),
            start_token: spec.start_token,
            sight,
            cannot_search: (spec.state_size() > 0).then_some("a model with recurrent layers"),
            task,
            task_parameters: of_task.filter(|_| task.rewrites()).cloned().unwrap_or_default(),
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
            start_token: None,
            sight: Err(bad_input!("a model that runs in Python takes text, and no images")),
            cannot_search: Some("a model that runs in Python"),
            task: Task::TextGeneration,
            task_parameters: Map::new(),
        };
        let fit = Fit::without_cache(facts.max_length, &context)?;
        let load = |engine, _: &[DeviceSlot]| Ok((Box::new(engine) as _, ()));
        Ok(Self::start(model, fit, Arc::new(context), engines, load).await?.0)
    }

    /// `load` makes each replica's engine of one of `parts`, on its lane.
    async fn start<P: Send + 'static, T: Send + 'static>(
        Model {
            vocabulary,
            ropes,
            text,
            config,
            weights,
            start_token,
            sight,
            cannot_search,
            task,
            task_parameters,
        }: Model,
        Fit { capacity, budget, blocks, states, length_flag, max_source }: Fit,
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
        let layout = capacity.layout.clone();
        let load = move |(replica, part), slots: &[DeviceSlot]| {
            let (engine, told) = load(part, slots)?;
            let stepper = Stepper {
                engine,
                scheduler: Scheduler::new(Blocks::new(layout.clone(), blocks, states)),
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

        let format = settings.text.format_for(task).name();
        let source = start_token
            .zip(max_source)
            .map(|(start_token, max_length)| SourceLimits { start_token, max_length });
        let (shown_task, input) = match (&sight, source) {
            (Ok(_), _) => {
                let count = settings.max_images.value;
                (
                    "image-text-to-text".into(),
                    format!(
                        "text and up to {count} images, up to {max_length} tokens with its answer"
                    ),
                )
            }
            (_, Some(_)) => (
                task.to_string(),
                format!("text, up to {max_length} tokens, and as many for its answer"),
            ),
            _ => (task.to_string(), format!("text, up to {max_length} tokens with its answer")),
        };
        let facts = vec![
            ("weights", weights),
            ("task", shown_task),
            ("input", input),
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
                capacity,
                source,
                sight,
                cannot_search,
                task,
                task_parameters,
                length_flag,
                facts,
                permits,
            },
            told,
        ))
    }
}
