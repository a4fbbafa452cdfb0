//! The records path of `/invocations`, with no server around it.

use std::sync::{Arc, OnceLock};

use super::{
    Shared, State,
    call::Call,
    errors::Protocol,
    exchange,
    records::{Job, Tally},
};
use crate::{
    codec::{Format, records::Sheet},
    config::{Models, Settings},
    error::Result,
    health::Health,
    metrics::Metrics,
    registry::{Model, Registry},
    text,
};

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
        if self.model.kind == Models::Text { 8 << 10 } else { 1 << 20 }
    }

    /// `piece` follows `offset` lines of its file. The file's first piece sets `width`, the number
    /// of cells in each of its lines.
    pub async fn answer(
        &self,
        piece: Vec<u8>,
        offset: usize,
        [format, reply_format]: [Format; 2],
        width: &Arc<OnceLock<usize>>,
    ) -> Result<(Vec<u8>, Tally)> {
        let (mut call, model) = (Call::new(Protocol::Other, |_| None), self.model.clone());
        call.id = format!("line {}", offset + 1);
        let call = Arc::new(call);
        let job = Job::new(self.state.clone(), call.clone(), (model.clone(), None), format)?;
        let (size, width) = (piece.len(), width.clone());
        let split = move || {
            let text = text::decode_after(offset, &piece)?;
            let mut sheet: Sheet = Job::split(&text, format, false, &model, &width)?;
            sheet.records.iter_mut().for_each(|record| record.line += offset);
            Ok(sheet)
        };
        // The first piece is split before any other is begun.
        let sheet = if offset == 0 { split()? } else { self.state.pool.run(size, split).await? };
        let timeout = &self.model.settings.request_timeout;
        exchange::within(&self.state, &call, timeout, job.answer_sheet(sheet, reply_format)).await
    }
}
