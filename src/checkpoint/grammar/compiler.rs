//! Compiles grammars for one tokenizer, within limits, and keeps the latest.

use std::{
    collections::VecDeque,
    num::NonZero,
    sync::{Arc, LazyLock, mpsc},
    time::{Duration, Instant},
};

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, shortened},
    guidance::Guidance,
    units::Size,
};
use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar, toktrie::TokEnv};
use parking_lot::Mutex;
use tokenizers::Tokenizer;

use super::{
    source::{of_arguments, source},
    vocabulary::Vocabulary,
};
use crate::reply::ReplyFormat;

const MAX_SOURCE: Size = Size(512 << 10);
const MAX_TIME: Duration = Duration::from_secs(3);
/// Rules that refer to one another are compiled by recursion.
const STACK_PER_BYTE: usize = 1024;
/// Each takes a kilobyte or two of a sequence's memory.
const MAX_LEXER_STATES: usize = 30_000;
/// At one place in an answer. An optional property counts about four times.
const MAX_CHOICES: usize = 8000;
const KEPT_GRAMMARS: usize = 128;
const KEPT_SOURCE: usize = 2 << 20;

/// Those that have run out of time cannot be stopped, so only a few may be left running.
static OVERDUE: LazyLock<Mutex<Vec<std::thread::JoinHandle<()>>>> = LazyLock::new(Mutex::default);

pub struct Compiler {
    tokenizer: Arc<Tokenizer>,
    factory: Arc<ParserFactory>,
    /// The latest used is first.
    kept: Mutex<VecDeque<Arc<Grammar>>>,
}

pub struct Grammar {
    source: String,
    /// It has made its first mask, so its copies start warm.
    start: Mutex<Matcher>,
}

impl Grammar {
    pub fn matcher(&self) -> Matcher {
        self.start.lock().deep_clone()
    }

    /// About the memory that a matcher takes.
    pub fn cost(&self) -> usize {
        (128 << 10) + 64 * self.source.len()
    }
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let vocabulary: TokEnv = Arc::new(Vocabulary::new(tokenizer.clone()));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|error| {
            bad_input!("this model's tokenizer cannot follow a grammar: {error}")
        })?;
        let limits = factory.quiet().limits_mut();
        limits.max_lexer_states = MAX_LEXER_STATES;
        limits.max_items_in_row = MAX_CHOICES;
        limits.verbose_errors = false;
        Ok(Self { tokenizer, factory: Arc::new(factory), kept: Mutex::default() })
    }

    /// For a request that has a grammar. An error names the tool at fault, if that is quickly found.
    pub fn grammar(&self, guidance: &Guidance, format: &ReplyFormat) -> Result<Arc<Grammar>> {
        let started = Instant::now();
        self.get(source(guidance, format, &self.tokenizer)?).map_err(|error| {
            let Some(tools) = &guidance.tools else { return error };
            let mut suspects =
                tools.callable.iter().take_while(|_| started.elapsed() < MAX_TIME / 4);
            let blame = |tool| {
                let alone = TopLevelGrammar::from_grammar(of_arguments(tool, tools).ok()?);
                Some(self.get(alone).err()?.at(tool.place()))
            };
            suspects.find_map(blame).unwrap_or(error)
        })
    }

    fn get(&self, grammar: TopLevelGrammar) -> Result<Arc<Grammar>> {
        let source = serde_json::to_string(&grammar).unwrap_or_default();
        let size = Size(source.len() as u64);
        if size > MAX_SOURCE {
            bail!("the grammar or its schemas have {size}, and the limit is {MAX_SOURCE}");
        }
        let known = self.kept.lock().iter().find(|kept| kept.source == source).cloned();
        let grammar = match known {
            Some(known) => known,
            None => {
                Arc::new(Grammar { start: self.compile(grammar, source.len())?.into(), source })
            }
        };
        let mut kept = self.kept.lock();
        kept.retain(|other| other.source != grammar.source);
        kept.push_front(grammar.clone());
        kept.truncate(KEPT_GRAMMARS);
        let mut total = 0;
        kept.retain(|each| {
            total += each.source.len();
            total <= KEPT_SOURCE
        });
        Ok(grammar)
    }

    fn compile(&self, grammar: TopLevelGrammar, size: usize) -> Result<Matcher> {
        let most = std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(4);
        let mut overdue = OVERDUE.lock();
        overdue.retain(|thread| !thread.is_finished());
        if overdue.len() >= most {
            return Err(Error::new(Kind::Full, "earlier grammars are still being compiled"));
        }
        drop(overdue);

        let factory = self.factory.clone();
        let (sender, receiver) = mpsc::channel();
        let work = move || {
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            _ = sender.send(matcher.compute_mask_or_eos().map(|_| matcher));
        };
        let thread = std::thread::Builder::new().name("grammar".into());
        let thread = thread.stack_size(STACK_PER_BYTE * (size + 8192)).spawn(work);
        let thread = thread.map_err(|error| {
            Error::new(Kind::Full, format!("a grammar cannot be compiled now: {error}"))
        })?;
        match receiver.recv_timeout(MAX_TIME) {
            Ok(compiled) => compiled.map_err(|error| refusal(&error.to_string())),
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(refusal("it is not valid")),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                OVERDUE.lock().push(thread);
                Err(refusal(&format!("compiling it takes over {MAX_TIME:?}")))
            }
        }
    }
}

/// llguidance adds excerpts of the source, and advice on its own options.
pub fn refusal(cause: &str) -> Error {
    let first = cause.lines().next().unwrap_or_default();
    let detail = cause.lines().skip(1).find_map(|line| line.strip_prefix("error:"));
    let cause = match first {
        _ if first.contains("NoExtension") => "it allows no answer".into(),
        _ if first.contains("coerce_one_of") => {
            "the cases of a oneOf may overlap; use anyOf".into()
        }
        _ => shortened(&[first, detail.unwrap_or_default()].concat(), 300),
    };
    bad_input!("the schema or grammar cannot be enforced: {cause:?}")
}
