//! Requests with no server around them: the records of a job, and the samples of workflows.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{
    Shared, State,
    call::Call,
    errors::Protocol,
    exchange,
    records::{Job, Layout, Tally},
    target::Target,
};
use crate::{
    codec::Format,
    config::{Models, Settings},
    error::{Error, Failure, Result},
    health::Health,
    metrics::Metrics,
    registry::{Model, Registry, sample},
};

/// Each model has been probed by itself, but only a request can show that the steps fit together.
pub async fn probe_workflows(
    settings: &Arc<Settings>,
    registry: &Arc<Registry>,
    health: &Arc<Health>,
) -> Result<(), Failure> {
    let state =
        Shared::new(State::new(settings.clone(), registry.clone(), Metrics::new(), health.clone()));
    for model in registry.all().into_iter().filter(|model| model.servable.graph().is_some()) {
        let Some(sample) = &model.settings.sample else { continue };
        let message = sample::as_message(sample, &model.folders)?;
        let heading = format!("model {:?} cannot answer its sample", model.name);
        let target = Target::new(
            state.clone(),
            Arc::new(Call::new(&state, Protocol::Other, |_| None)),
            (model, None),
        );
        target
            .within_deadline(target.host_whole(message))
            .await
            .map_err(|error| Failure::new(heading).line(error))?;
    }
    Ok(())
}

pub struct Offline {
    state: Shared,
    model: Arc<Model>,
}

impl Offline {
    pub fn new(
        settings: Arc<Settings>,
        registry: Arc<Registry>,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> Result<Self> {
        let model = registry.default_model()?;
        Ok(Self { state: Shared::new(State::new(settings, registry, metrics, health)), model })
    }

    /// About how many bytes of records to give it at once.
    pub fn piece_size(&self) -> usize {
        match self.model.kind {
            Models::Decoder => 8 << 10,
            Models::Encoder | Models::Python | Models::Workflow => 32 << 10,
            Models::Tensors => 1 << 20,
        }
    }

    /// A whole file, as one record.
    pub async fn answer_image(
        &self,
        file: Vec<u8>,
        reply_format: Format,
    ) -> Result<(Vec<u8>, Tally)> {
        if !self.model.servable.performer().is_some_and(|model| model.task(None).takes_images()) {
            return Err(Error::bad_input("this is an image, and the model takes none"));
        }
        let record = format!(r#"{{"inputs":"{}"}}"#, STANDARD.encode(file));
        self.answer(
            record.into_bytes(),
            0,
            &Arc::new(Layout::new(Format::JsonLines, false)),
            reply_format,
        )
        .await
    }

    /// `piece` follows `offset` lines of its file.
    pub async fn answer(
        &self,
        piece: Vec<u8>,
        offset: usize,
        layout: &Arc<Layout>,
        reply_format: Format,
    ) -> Result<(Vec<u8>, Tally)> {
        let (mut call, model) =
            (Call::new(&self.state, Protocol::Other, |_| None), self.model.clone());
        call.id = format!("the piece from line {}", offset + 1);
        let call = Arc::new(call);
        let job = Job::new(
            Target::new(self.state.clone(), call.clone(), (model.clone(), None)),
            layout.format,
        );
        let (size, layout) = (piece.len(), layout.clone());
        let split = move || Job::split(&piece, offset, &model, &layout);
        // The first piece shows the columns, so it is split before any other is begun.
        let sheet = if offset == 0 { split()? } else { self.state.pool.run(size, split).await? };
        let timeout = &self.model.settings.request_timeout;
        exchange::within(&self.state, &call, timeout, job.answer_sheet(sheet, reply_format)).await
    }
}
