//! What all the files of a job share.

use std::{
    collections::HashSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use berth_codec::records::{Expected, Records, Scope, Tally};
use berth_config::transform::{InputFormat, TransformSettings};
use berth_core::{
    bad_input,
    error::{Error, Kind, Result, some_of},
    records::RecordFormat,
};
use berth_serve::{
    App, RequestContext,
    dispatch::{Target, expected_by},
    registry::Model,
};
use berth_store::Store;
use tokio::runtime::Handle;

use super::report::Report;

pub struct Job {
    pub app: Arc<App>,
    pub store: Store,
    pub wanted: TransformSettings,
    /// The default one. Where there is none, any one, and each record must name its own.
    pub model: Arc<Model>,
    pub report: Report,
    pub runtime: Handle,
    /// The pieces are its parts, so that they wait for one another's memory.
    context: Arc<RequestContext>,
    is_stopped: AtomicBool,
    /// Those of the first file that has names.
    input_names: OnceLock<Vec<String>>,
}

impl Job {
    pub fn new(app: Arc<App>, store: Store, wanted: TransformSettings) -> Result<Self> {
        let any = |error| app.registry.latest().into_iter().next().ok_or(error);
        Ok(Self {
            model: app.registry.default_model().or_else(any)?,
            context: RequestContext::new(&app, "other", String::new()),
            report: Report::new(),
            runtime: Handle::current(),
            is_stopped: AtomicBool::new(false),
            input_names: OnceLock::new(),
            app,
            store,
            wanted,
        })
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    pub fn check_going(&self) -> Result<()> {
        let stopped =
            || Error::new(Kind::Unavailable, "the job was stopped; run it again to go on");
        if self.is_stopped.load(Relaxed) { Err(stopped()) } else { Ok(()) }
    }

    pub fn expected(&self, format: InputFormat) -> Expected<'_> {
        Expected {
            header_line: self.wanted.header_line,
            has_tabs: format == InputFormat::Tsv,
            ..expected_by(&self.model, Scope::File)
        }
    }

    /// The model takes columns by position, so two files with different orders cannot both be right.
    pub fn check_order(&self, names: &[String]) -> Result<()> {
        if names.is_empty() || self.model.service().reads_bodies() {
            return Ok(());
        }
        let first = self.input_names.get_or_init(|| names.to_vec());
        if first != names && HashSet::<&String>::from_iter(first) == HashSet::from_iter(names) {
            let error =
                bad_input!("an earlier file has these columns in the order {}", some_of(first));
            return Err(error.advise("give the model's order with --input-columns"));
        }
        Ok(())
    }

    /// `id` stands for their file.
    pub fn answer(
        &self,
        records: Records,
        format: RecordFormat,
        id: String,
    ) -> impl Future<Output = Result<(Vec<u8>, Tally)>> + use<> {
        let context =
            RequestContext::with_memory(&self.app, "other", id, self.context.memory.part());
        let target = Arc::new(Target::new(context, self.model.clone()));
        async move { target.within_deadline(target.answer_records(records, format)).await }
    }
}
