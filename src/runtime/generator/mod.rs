//! Callers' side of text generation.

mod answer;
mod arrivals;
mod capacity;
mod cost;
mod drafts;
mod engine;
mod guide;
mod images;
mod loading;
mod masks;
mod outbox;
mod prompts;
mod rules;
mod sampler;
mod search;
mod settings;
mod stepper;
mod stop_strings;
mod text_stream;
mod timestamps;

use std::{sync::Arc, time::Instant};

use answer::{Answer, Caller};
use arrivals::Arrivals;
use berth_checkpoint::{
    Rope, Tokenization,
    decoder::{DecoderTokenizer, GenerationConfig},
    reply::Reader,
};
use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result},
    generation::{Completion, Generation, Options, Prompt, Request, SamplingParams},
    media::{Source, TowerInput},
    plan::{BASE, Capacity},
    task::Task,
};
pub use engine::Engine;
use guide::Script;
use images::Sight;
pub use loading::Allowance;
use outbox::Outbox;
use parking_lot::Mutex;
use prompts::{Limits, Prepared, SourceLimits};
use sampler::Sampler;
use search::Search;
use serde_json::{Map, Value};
use settings::Settings;
use sha2::{Digest, Sha256};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::{
    Context,
    order::Order,
    schedule::Sequence,
    service::{Adapter, Call, GenerateService, Info, Services, TextInfo},
};

/// The prompt tokens of all the answers to one request.
const MAX_REQUEST_TOKENS: usize = 1 << 24;

pub struct Generator {
    pub(crate) context: Arc<Context>,
    arrivals: Arc<Mutex<Arrivals>>,
    vocabulary: usize,
    ropes: Vec<Rope>,
    text: Arc<DecoderTokenizer>,
    config: GenerationConfig,
    capacity: Capacity,
    source: Option<SourceLimits>,
    /// An error says why it takes no images.
    sight: Result<Sight>,
    /// Why it cannot search with beams, if it cannot.
    cannot_search: Option<&'static str>,
    task: Task,
    /// Its checkpoint's defaults for that task.
    task_parameters: Map<String, Value>,
    length_flag: &'static str,
    facts: Vec<(&'static str, String)>,
    /// One for each request that can run, and each that can wait.
    permits: Arc<Semaphore>,
}

impl Generator {
    pub fn into_services(self) -> Services {
        let services = self.description();
        Services { generate: Some(Arc::new(self)), ..services }
    }

    /// With no service yet.
    pub(crate) fn description(&self) -> Services {
        let tokenization = Tokenization::Decoder(self.text.clone());
        let info = Info {
            platform: "huggingface_decoder",
            facts: self.facts.clone(),
            unbatched_because: self.context.unbatched_because(),
            text: Some(TextInfo { tokenization, max_length: self.capacity.max_length }),
            generates: Some(self.task),
            parameters: self.task_parameters.clone(),
            ..Info::default()
        };
        let arrivals = self.arrivals.clone();
        let order = move |rehearsal| arrivals.lock().orders.push(Order::Panic(rehearsal));
        Services { info, rehearse_panic: Some(Box::new(order)), ..Services::default() }
    }

    /// Runs a prefill and a decode step, under an adapter if one is given.
    pub async fn probe(&self, adapter: Option<Arc<Adapter>>) -> Result<()> {
        self.probe_with(Prompt::Tokens(vec![0; 2.min(self.capacity.max_length - 1)]), adapter).await
    }

    pub(crate) async fn probe_with(
        &self,
        prompt: Prompt,
        adapter: Option<Arc<Adapter>>,
    ) -> Result<()> {
        let dialect_defaults = SamplingParams { max_tokens: Some(2), ..SamplingParams::default() };
        let options =
            Options { n: 1, dialect_defaults, ignores_end_token: true, ..Options::default() };
        let options = Arc::new(options);
        for replica in 0..self.context.replicas.len() {
            let request = Request { prompts: vec![prompt.clone()], options: options.clone() };
            let call = self.context.probe_call(adapter.clone());
            self.submit(request, call, self.take_place()?, Some(replica))?.end().await?;
        }
        Ok(())
    }

    pub(crate) fn start_token(&self) -> Option<u32> {
        self.source.map(|source| source.start_token)
    }

    pub(crate) fn max_length(&self) -> usize {
        self.capacity.max_length
    }

    /// The `max_length` of its `generation_config.json`.
    pub(crate) fn default_length(&self) -> Option<usize> {
        self.config.max_total
    }

    /// A request's place in the queue.
    pub(crate) fn take_place(&self) -> Result<Arc<OwnedSemaphorePermit>> {
        self.context.health.live()?;
        let permit = self.permits.clone().try_acquire_owned();
        permit.map(Arc::new).map_err(|_| Error::queue_full(&self.context.settings.max_queue))
    }

    /// The id, the size of the vocabulary and the tokenizer, of an adapter or else of the base.
    pub(crate) fn text_of(&self, adapter: Option<&Adapter>) -> (u64, usize, Arc<DecoderTokenizer>) {
        match adapter {
            Some(Adapter { id, vocabulary, tokenization: Tokenization::Decoder(text), .. }) => {
                (*id, *vocabulary, text.clone())
            }
            _ => (BASE, self.vocabulary, self.text.clone()),
        }
    }

    /// At worst, its beams have no block in common.
    fn check_beams(&self, sequence: &Sequence<Answer>) -> Result<()> {
        let Capacity { layout, cache_blocks, .. } = &self.capacity;
        let Sequence { width, max_length, .. } = *sequence;
        if let Some(reason) = self.cannot_search {
            bail!("num_beams is {width}, and beam search is not supported for {reason}");
        }
        if sequence.source_blocks() + width * layout.blocks_for(max_length) > *cache_blocks {
            return Err(bad_input!("{width} beams of {max_length} tokens do not fit the KV cache")
                .advise("lower num_beams or the answer's length, or raise --kv-cache-size"));
        }
        Ok(())
    }

    /// A probe names the replica that it is for.
    pub(crate) fn submit(
        &self,
        request: Request,
        call: Call,
        permit: Arc<OwnedSemaphorePermit>,
        probed: Option<usize>,
    ) -> Result<Generation> {
        let Request { prompts, options } = request;
        let memory = call.memory.clone();
        let (id, vocabulary, text) = self.text_of(call.adapter.as_deref());
        if options.scores_prompt && self.source.is_some() {
            bail!("an encoder-decoder model gives its prompt no log-probabilities");
        }
        let limits = Limits {
            vocabulary,
            max_length: self.capacity.max_length,
            source: self.source,
            sight: &self.sight,
            length_flag: self.length_flag,
            memory: &memory,
        };
        limits.check_ids("logit_bias", options.logit_bias.iter().map(|(id, _)| *id))?;
        limits.check_ids(
            "bad_words_ids",
            options.rules.bad_words.iter().flatten().flatten().copied(),
        )?;
        limits.check_ids("forced_bos_token_id", options.rules.forced_second.into_iter())?;
        let Settings { chosen, max_total, end_tokens, rules, stop_strings, search } =
            Settings::new(
                &options,
                &prompts,
                &self.config,
                &text,
                vocabulary,
                self.source.is_some(),
            )?;
        let script = Script::new(&options.guidance, &text, &end_tokens, vocabulary)?.map(Arc::new);
        let guide_cost = script.as_ref().map_or(0, |script| script.cost());
        let needs_last_token = rules.need_last_token() || script.is_some() || search.is_some();
        let (sender, events) = mpsc::unbounded_channel();
        let caller = Arc::new(Caller {
            options: options.clone(),
            reader: Reader::new(&text.format, &options.guidance).map(Arc::new),
            script,
            text,
            end_tokens,
            rules,
            stop_strings,
            events: Outbox::new(sender),
            arrived: Instant::now(),
            call,
            is_probe: probed.is_some(),
            searches: search.is_some(),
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
            let Prepared { tokens, source, images } =
                limits.prepare(prompt, &caller.text, &options).map_err(locate)?;
            let given = match source.as_deref() {
                Some(Source { input: TowerInput::Tokens(ids), .. }) => ids,
                _ => &tokens,
            };
            let copies = search.map_or(options.n, |search| search.width);
            let salt =
                source.as_deref().map_or(options.salt, |source| salt_with(options.salt, source));
            let default =
                max_total.map(|total| total.saturating_sub(tokens.len())).or(chosen.max_tokens);
            let max_tokens = limits.max_tokens(tokens.len(), &options, default).map_err(locate)?;
            total += given.len() * copies;
            if total > MAX_REQUEST_TOKENS {
                bail!("a request's prompts, times n, have at most {MAX_REQUEST_TOKENS} tokens");
            }
            memory.reserve(options.n * cost::to_reserve(tokens.len(), max_tokens, &options))?;
            let own = copies * (cost::of_prompt(given.len(), &options, &chosen) + guide_cost);
            memory.reserve(own).and_then(|()| memory.charge(own))?;
            let decoded_prompt: Arc<str> =
                if is_ids { caller.text.decode(given, false).into() } else { Arc::default() };
            let is_stretched = self.ropes.iter().any(|rope| rope.is_stretched(tokens.len()));
            let recomputed_at =
                self.ropes.iter().find_map(Rope::recomputed_at).filter(|_| !is_stretched);
            let frequencies = if is_stretched { tokens.len() } else { 0 };
            let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
            let mut streams = fastrand::Rng::with_seed(seed);
            let of_prompt = Sampler::new(&options, &chosen, &tokens, streams.clone());
            let parser = caller.parser_after(&tokens);
            let mut answers = Vec::new();
            for _ in 0..options.n {
                let sampler = of_prompt.with_stream(streams.fork());
                let seed = sampler.is_random().then_some(seed);
                answers.push(Answer::new(
                    caller.clone(),
                    completions.len(),
                    &tokens,
                    sampler,
                    parser.clone(),
                ));
                let decoded_prompt = decoded_prompt.clone();
                completions.push(Completion {
                    decoded_prompt,
                    prompt_tokens: given.len(),
                    seed,
                    ..Completion::default()
                });
            }
            if let Some(settings) = search {
                let others = answers.split_off(1);
                answers[0].search = Some((Search::new(settings), others));
            }
            for answer in answers {
                let mut sequence = Sequence::new(tokens.clone(), id, frequencies, salt, answer);
                sequence.images = images.clone();
                source.iter().for_each(|source| sequence.set_source(source.clone()));
                sequence.max_length = tokens.len() + max_tokens;
                sequence.recomputed_at = recomputed_at;
                sequence.needs_last_token = needs_last_token;
                if options.scores_prompt {
                    sequence.want_every_logit();
                }
                if let Some(search) = search {
                    sequence.width = search.width;
                    self.check_beams(&sequence)?;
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
        Ok(Generation::new(completions, events, memory))
    }
}

/// Every key of a decoder depends on its source.
fn salt_with(salt: [u8; 32], source: &Source) -> [u8; 32] {
    let bytes: &[u8] = match &source.input {
        TowerInput::Tokens(ids) => bytemuck::cast_slice(ids),
        TowerInput::Values(values) => values.data(),
    };
    Sha256::new().chain_update(salt).chain_update(bytes).finalize().into()
}

impl GenerateService for Generator {
    fn generate(&self, request: Request, call: Call) -> Result<Generation> {
        self.submit(request, call, self.take_place()?, None)
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        self.arrivals.lock().is_closed = true;
        self.context.wake();
    }
}
