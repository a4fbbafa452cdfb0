//! Callers' side of text generation.

mod answer;
mod arrivals;
mod cost;
mod drafts;
mod prompts;
mod rules;
mod sampler;
mod settings;
mod stepper;
mod stop_strings;
mod text_stream;

use std::{sync::Arc, time::Instant};

use answer::{Answer, Caller};
use arrivals::Arrivals;
use berth_checkpoint::{
    Rope, Shard, Tokenization,
    decoder::{Checkpoint, DecoderTokenizer, GenerationConfig},
    spec::ModelSpec,
};
use berth_config::Batching;
use berth_core::{
    bail,
    cache::CacheLayout,
    error::{Error, Place, Result},
    generation::{Completion, Generation, Options, Prompt, Request, SamplingParams},
    plan::{BASE, Capacity},
    units::Size,
};
use berth_engine::{Decoder, DeviceSlot, Precision};
use parking_lot::Mutex;
use prompts::Limits;
use sampler::Sampler;
use settings::Settings;
use stepper::{Load, Stepper};
use tokio::sync::{Semaphore, mpsc};

use crate::{
    AdapterLoader, Context,
    order::Order,
    schedule::{Blocks, Budget, Scheduler, Sequence},
    service::{Adapter, Call, GenerateService, Info, Services},
};

/// The prompt tokens of all the answers to one request.
const MAX_REQUEST_TOKENS: usize = 1 << 24;
const LEAST_PREFIX_CACHE: u64 = 64 << 20;

/// What the registry has decided about a decoder's memory.
pub struct Allowance {
    pub precision: Precision,
    pub kv_cache: Size,
}

pub struct Generator {
    context: Arc<Context>,
    arrivals: Arc<Mutex<Arrivals>>,
    spec: Arc<ModelSpec>,
    text: Arc<DecoderTokenizer>,
    config: GenerationConfig,
    max_length: usize,
    length_flag: &'static str,
    facts: Vec<(&'static str, String)>,
    /// One for each request that can run, and each that can wait.
    permits: Arc<Semaphore>,
    pub adapter_loader: AdapterLoader,
}

impl Generator {
    pub async fn load(
        checkpoint: Checkpoint,
        allowance: Allowance,
        context: Context,
    ) -> Result<Self> {
        let metrics = context.metrics.with_generation();
        let precision = allowance.precision;
        let context = Arc::new(context);
        let Checkpoint { stored, text, generation: config } = checkpoint;
        let spec = stored.spec.clone();
        let class = stored.class.clone();
        let datatype = precision.datatype;
        let weights = Size(precision.size_of(&stored, &Shard::whole(&spec)));
        let replicas = context.replicas.len();

        let settings = &context.settings;
        let is_alone = settings.batching == Batching::Off;
        // A CPU is no faster on more, and every sequence waits for the whole step.
        let default_tokens = if context.is_on_cpu() { 256 } else { 2048 };
        let budget = Budget {
            tokens: settings.text.max_batch_tokens.unwrap_or(default_tokens),
            sequences: settings.max_batch_size.min(context.batch_requests()),
        };
        let wanted_length = wanted_length(&spec, &context)?;
        let layout =
            Arc::new(CacheLayout::new(&spec.cached_layers(), wanted_length, budget.tokens));
        let block_bytes = (layout.block_values() * precision.cache_type().size()) as u64;
        let cache_blocks = (allowance.kv_cache.0 / block_bytes) as usize;
        let max_length = fit_length(wanted_length, &layout, cache_blocks, block_bytes, &context)?;
        metrics.cache_capacity.set((replicas * layout.tokens_in(cache_blocks)) as i64);
        let sequences = budget.sequences.min(budget.tokens).min(cache_blocks / layout.groups.len());
        let capacity = Capacity { layout: layout.clone(), cache_blocks, max_length, sequences };
        let default_cache = (weights.0 / 2).max(LEAST_PREFIX_CACHE);
        let prefix_cache = settings.text.prefix_cache_size.map_or(default_cache, |size| size.0);
        let idle_blocks = if is_alone { 0 } else { (prefix_cache / block_bytes) as usize };
        let running = budget.sequences.saturating_mul(replicas);
        let permits = settings.max_queue.value.saturating_add(running).min(Semaphore::MAX_PERMITS);

        let text = Arc::new(text);
        let arrivals = Arc::new(Mutex::new(Arrivals::new(replicas)));
        let tokenization = Tokenization::Decoder(text.clone());
        let (adapter_loader, installers) =
            AdapterLoader::new(&context, spec.clone(), tokenization, datatype);
        let on_lane = context.clone();
        let shared = arrivals.clone();
        let stored = Arc::new(stored);
        let load = move |(replica, installer), slots: &[DeviceSlot]| {
            let decoder = Decoder::load(stored.clone(), precision, capacity.clone(), slots)?;
            let kernels = decoder.kernels();
            let stepper = Stepper {
                decoder,
                scheduler: Scheduler::new(Blocks::new(layout.clone(), cache_blocks, idle_blocks)),
                budget,
                replica,
                arrivals: shared.clone(),
                context: on_lane.clone(),
                metrics: metrics.clone(),
                installer,
                unfinished: None,
                reduced: None,
                reported: Load::default(),
            };
            Ok((stepper, kernels))
        };
        let kernels = context.start(installers.into_iter().enumerate(), load).await?;

        let format = settings.text.generation_format().name();
        let mut facts = vec![
            ("weights", format!("{class}, {weights} {precision}")),
            ("input", format!("text, up to {max_length} tokens with its answer")),
            ("output", format!("text, in the {format} format on /invocations")),
            ("KV cache", format!("grows up to {}", allowance.kv_cache)),
        ];
        facts.extend(precision.faster().map(|how| ("faster", how.into())));
        facts.extend(kernels.map(|kernels| ("kernels", kernels)));
        Ok(Self {
            max_length,
            length_flag: if max_length < wanted_length {
                "--kv-cache-size"
            } else {
                "--max-model-len"
            },
            facts,
            adapter_loader,
            arrivals,
            text,
            permits: Arc::new(Semaphore::new(permits)),
            context,
            spec,
            config,
        })
    }

    pub fn into_services(self) -> Services {
        let unbatched_because = self.context.unbatched_because();
        let info =
            Info { platform: "huggingface_decoder", facts: self.facts.clone(), unbatched_because };
        let arrivals = self.arrivals.clone();
        let order = move |rehearsal| arrivals.lock().orders.push(Order::Panic(rehearsal));
        Services {
            info,
            generate: Some(Arc::new(self)),
            rehearse_panic: Some(Box::new(order)),
            ..Services::default()
        }
    }

    /// Runs a prefill and a decode step, under an adapter if one is given.
    pub async fn probe(&self, adapter: Option<Arc<Adapter>>) -> Result<()> {
        let dialect_defaults = SamplingParams { max_tokens: Some(2), ..SamplingParams::default() };
        let options =
            Options { n: 1, dialect_defaults, ignores_end_token: true, ..Options::default() };
        let options = Arc::new(options);
        for replica in 0..self.context.replicas.len() {
            let prompts = vec![Prompt::Tokens(vec![0; 2.min(self.max_length - 1)])];
            let request = Request { prompts, options: options.clone() };
            let call = self.context.probe_call(adapter.clone());
            let mut generation = self.submit(request, call, Some(replica))?;
            while let Some(event) = generation.events.recv().await {
                event?;
            }
        }
        Ok(())
    }

    /// A probe names the replica that it is for.
    fn submit(&self, request: Request, call: Call, probed: Option<usize>) -> Result<Generation> {
        let Request { prompts, options } = request;
        let memory = call.memory.clone();
        self.context.health.live()?;
        let permit = self.permits.clone().try_acquire_owned();
        let permit = permit.map_err(|_| Error::queue_full(&self.context.settings.max_queue))?;
        let (id, vocabulary, text) = match call.adapter.as_deref() {
            Some(Adapter { id, vocabulary, tokenization: Tokenization::Decoder(text), .. }) => {
                (*id, *vocabulary, text.clone())
            }
            _ => (BASE, self.spec.vocabulary(), self.text.clone()),
        };
        let limits = Limits {
            vocabulary,
            max_length: self.max_length,
            length_flag: self.length_flag,
            memory: &memory,
        };
        limits.check_ids("logit_bias", options.logit_bias.iter().map(|(id, _)| *id))?;
        let Settings { chosen, max_total, end_tokens, rules, stop_strings } =
            Settings::new(&options, &prompts, &self.config, &text, vocabulary)?;
        let needs_last_token = rules.need_last_token();
        let (sender, events) = mpsc::unbounded_channel();
        let caller = Arc::new(Caller {
            options: options.clone(),
            text,
            end_tokens,
            rules,
            stop_strings,
            events: sender,
            arrived: Instant::now(),
            call,
            is_probe: probed.is_some(),
            _permit: permit,
        });

        let mut sequences = Vec::new();
        let mut completions = Vec::new();
        let mut total = 0;
        let is_list = prompts.len() > 1;
        for (index, prompt) in prompts.into_iter().enumerate() {
            let locate = |error: Error| {
                if is_list { error.at(Place::Item("prompt", index)) } else { error }
            };
            if Instant::now() >= caller.call.deadline {
                return Err(Error::deadline(&self.context.settings.request_timeout));
            }
            let is_ids = matches!(prompt, Prompt::Tokens(_));
            let tokens = limits.tokenise(prompt, &caller.text, &options).map_err(locate)?;
            let default =
                max_total.map(|total| total.saturating_sub(tokens.len())).or(chosen.max_tokens);
            let max_tokens = limits.max_tokens(tokens.len(), &options, default).map_err(locate)?;
            total += tokens.len() * options.n;
            if total > MAX_REQUEST_TOKENS {
                bail!("a request's prompts, times n, have at most {MAX_REQUEST_TOKENS} tokens");
            }
            memory.reserve(options.n * cost::to_reserve(tokens.len(), max_tokens, &options))?;
            let own = options.n * cost::of_prompt(tokens.len(), &options, &chosen);
            memory.reserve(own).and_then(|()| memory.charge(own))?;
            let decoded_prompt: Arc<str> =
                if is_ids { caller.text.decode(&tokens, false).into() } else { Arc::default() };
            let is_stretched = self.spec.ropes.iter().any(|rope| rope.is_stretched(tokens.len()));
            let recomputed_at =
                self.spec.ropes.iter().find_map(Rope::recomputed_at).filter(|_| !is_stretched);
            let frequencies = if is_stretched { tokens.len() } else { 0 };
            let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
            let mut streams = fastrand::Rng::with_seed(seed);
            let of_prompt = Sampler::new(&options, &chosen, &tokens, streams.clone());
            for _ in 0..options.n {
                let sampler = of_prompt.with_stream(streams.fork());
                completions.push(Completion {
                    decoded_prompt: decoded_prompt.clone(),
                    prompt_tokens: tokens.len(),
                    seed: sampler.is_random().then_some(seed),
                    ..Completion::default()
                });
                let answer = Answer::new(caller.clone(), sequences.len(), &tokens, sampler);
                let mut sequence =
                    Sequence::new(tokens.clone(), id, frequencies, options.salt, answer);
                sequence.max_length = tokens.len() + max_tokens;
                sequence.recomputed_at = recomputed_at;
                sequence.needs_last_token = needs_last_token;
                if options.scores_prompt {
                    sequence.want_every_logit();
                }
                sequences.push(sequence);
            }
        }
        self.context.metrics.queue_depth.inc_by(sequences.len() as i64);
        match probed {
            Some(replica) => {
                self.arrivals.lock().orders.push(Order::Run { job: sequences, replica })
            }
            None => self.arrivals.lock().requests.push_back(sequences),
        }
        self.context.wake();
        Ok(Generation { completions, events, memory })
    }
}

fn wanted_length(model: &ModelSpec, context: &Context) -> Result<usize> {
    let wanted = context.settings.text.max_model_len.unwrap_or(model.max_length);
    if wanted > model.max_length || wanted < 2 {
        bail!("--max-model-len is {wanted}, but this model takes 2 to {} tokens", model.max_length);
    }
    Ok(wanted)
}

/// One sequence at its longest must fit the cache.
fn fit_length(
    wanted: usize,
    layout: &CacheLayout,
    blocks: usize,
    block_bytes: u64,
    context: &Context,
) -> Result<usize> {
    let fitting = layout.longest_in(blocks);
    if wanted <= fitting {
        return Ok(wanted);
    }
    let needed = Size(layout.blocks_for(wanted) as u64 * block_bytes).rounded_up();
    let given = Size(blocks as u64 * block_bytes);
    let problem = format!("{wanted} tokens need a KV cache of {needed}, and it has {given}");
    let mut advice = "raise --kv-cache-size or --memory-limit".to_owned();
    if fitting > 0 && layout.groups.iter().any(|group| group.first_block(wanted) > 0) {
        advice += ", or lower --max-batch-tokens";
    }
    if fitting == 0 {
        return Err(Error::bad_input(problem).advise(advice));
    }
    if context.settings.text.max_model_len.is_some() {
        return Err(Error::bad_input(problem).advise(format!("lower --max-model-len, or {advice}")));
    }
    tracing::warn!(
        model = context.name,
        "{problem}, so a sequence is limited to {fitting}; {advice}"
    );
    Ok(fitting)
}

impl GenerateService for Generator {
    fn generate(&self, request: Request, call: Call) -> Result<Generation> {
        self.submit(request, call, None)
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        self.arrivals.lock().is_closed = true;
        self.context.wake();
    }
}
