//! Callers' side of text generation.

mod answer;
mod arrivals;
mod capacity;
mod cost;
mod drafts;
mod engine;
mod guide;
mod loading;
mod masks;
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
    Rope, Tokenization,
    decoder::{DecoderTokenizer, GenerationConfig},
    reply::Reader,
};
use berth_core::{
    bail,
    error::{Error, Place, Result},
    generation::{Completion, Generation, Options, Prompt, Request, SamplingParams},
    plan::BASE,
};
pub use engine::Engine;
use guide::Script;
pub use loading::Allowance;
use parking_lot::Mutex;
use prompts::Limits;
use sampler::Sampler;
use settings::Settings;
use tokio::sync::{Semaphore, mpsc};

use crate::{
    Context,
    order::Order,
    schedule::Sequence,
    service::{Adapter, Call, GenerateService, Info, Services, TextInfo},
};

/// The prompt tokens of all the answers to one request.
const MAX_REQUEST_TOKENS: usize = 1 << 24;

pub struct Generator {
    context: Arc<Context>,
    arrivals: Arc<Mutex<Arrivals>>,
    vocabulary: usize,
    ropes: Vec<Rope>,
    text: Arc<DecoderTokenizer>,
    config: GenerationConfig,
    max_length: usize,
    length_flag: &'static str,
    facts: Vec<(&'static str, String)>,
    /// One for each request that can run, and each that can wait.
    permits: Arc<Semaphore>,
}

impl Generator {
    pub fn into_services(self) -> Services {
        let unbatched_because = self.context.unbatched_because();
        let tokenization = Tokenization::Decoder(self.text.clone());
        let info = Info {
            platform: "huggingface_decoder",
            facts: self.facts.clone(),
            unbatched_because,
            text: Some(TextInfo { tokenization, max_length: self.max_length }),
            ..Info::default()
        };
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
            _ => (BASE, self.vocabulary, self.text.clone()),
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
        let script = Script::new(&options.guidance, &text, &end_tokens, vocabulary)?.map(Arc::new);
        let guide_cost = script.as_ref().map_or(0, |script| script.cost());
        let needs_last_token = rules.need_last_token() || script.is_some();
        let (sender, events) = mpsc::unbounded_channel();
        let caller = Arc::new(Caller {
            options: options.clone(),
            reader: Reader::new(&text.format, &options.guidance).map(Arc::new),
            script,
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
            let own = options.n * (cost::of_prompt(tokens.len(), &options, &chosen) + guide_cost);
            memory.reserve(own).and_then(|()| memory.charge(own))?;
            let decoded_prompt: Arc<str> =
                if is_ids { caller.text.decode(&tokens, false).into() } else { Arc::default() };
            let is_stretched = self.ropes.iter().any(|rope| rope.is_stretched(tokens.len()));
            let recomputed_at =
                self.ropes.iter().find_map(Rope::recomputed_at).filter(|_| !is_stretched);
            let frequencies = if is_stretched { tokens.len() } else { 0 };
            let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
            let mut streams = fastrand::Rng::with_seed(seed);
            let of_prompt = Sampler::new(&options, &chosen, &tokens, streams.clone());
            let parser = caller.parser_after(&tokens);
            for _ in 0..options.n {
                let sampler = of_prompt.with_stream(streams.fork());
                completions.push(Completion {
                    decoded_prompt: decoded_prompt.clone(),
                    prompt_tokens: tokens.len(),
                    seed: sampler.is_random().then_some(seed),
                    ..Completion::default()
                });
                let answer =
                    Answer::new(caller.clone(), sequences.len(), &tokens, sampler, parser.clone());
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
