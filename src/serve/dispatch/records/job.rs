//! Answers every record, and writes a line for each.

use std::{
    ops::AddAssign,
    sync::{Arc, OnceLock},
};

use berth_codec::{
    records::{Content, Record, Records},
    sagemaker,
};
use berth_core::{bail, error::Result, format::Format};
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{
    blame::{blame, patiently},
    line::{Line, Shared},
};
use crate::{
    dispatch::target::{AT_ONCE, Target},
    registry::Service,
};

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub answered: usize,
    pub marked: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.answered += other.answered;
        self.marked += other.marked;
    }
}

impl Target {
    pub fn answer_records(
        self: &Arc<Self>,
        mut records: Records,
        format: Format,
    ) -> BoxFuture<'_, Result<(Vec<u8>, Tally)>> {
        Box::pin(async move {
            let marks = self.model.settings.records.marks;
            if let Some(error) = records.first_bad().filter(|_| !marks) {
                return Err(error);
            }
            let service = self.model.service();
            let has_rows =
                service == Service::Infer || (service.takes_images() && !records.hold_images());
            self.refuse_stray_adapter(if has_rows { Service::Infer } else { service })?;
            let columns = if has_rows {
                self.answer_rows(&mut records, format).await?
            } else {
                self.answer_each(&mut records, format).await?
            };
            let answered =
                records.all.iter().filter(|record| matches!(record.content, Content::Answer(_)));
            let tally = Tally { answered: answered.count(), marked: records.count_bad() };
            if let Some(first) = records.first_bad() {
                self.model.metrics.bad_records.inc_by(tally.marked as u64);
                tracing::warn!(
                    id = self.context.id,
                    count = tally.marked,
                    first = first.redacted(),
                    "bad records were marked"
                );
            }
            let sizes = records.all.iter().map(|record| match &record.content {
                Content::Answer(line) => 256 + line.len() / 8,
                _ => 256,
            });
            let size = sizes.sum();
            self.context
                .offload(size, move || Ok((records.write(format, &columns, marks), tally)))
                .await
        })
    }

    /// Makes a request of each record, and returns the names of an answer's cells. Sequences are
    /// never padded, so there is nothing to gain by sorting them here.
    async fn answer_each(
        self: &Arc<Self>,
        records: &mut Records,
        format: Format,
    ) -> Result<Vec<String>> {
        let shared = Arc::new(Shared::new(self, records, format));
        let columns = OnceLock::new();
        let mut running = FuturesUnordered::new();
        for record in &mut records.all {
            if running.len() == AT_ONCE {
                running.next().await.transpose()?;
            }
            running.push(self.answer_record(record, &shared, &columns));
        }
        while running.next().await.transpose()?.is_some() {}
        Ok(columns.get().cloned().unwrap_or_else(|| match self.model.service() {
            Service::Task(task) => sagemaker::tasks::usual_columns(task),
            Service::Generate => vec!["generated_text".to_owned()],
            _ => vec!["output".to_owned()],
        }))
    }

    async fn answer_record(
        self: &Arc<Self>,
        record: &mut Record,
        shared: &Arc<Shared>,
        columns: &OnceLock<Vec<String>>,
    ) -> Result<()> {
        let Content::Input(input) = &record.content else { return Ok(()) };
        let attempt = || async {
            let memory = self.context.memory.part();
            let line = Line { input: input.clone(), shared: shared.clone() };
            let mut answer = self.answer_within(input.size(), line, &memory).await?;
            answer.line.body.shrink_to_fit();
            // Joining the lines copies them.
            memory.hand_over(2 * answer.line.body.len()).map(|()| answer)
        };
        let line = patiently(attempt).await.and_then(|answer| {
            self.model.metrics.non_finite.inc_by(answer.line.non_finite);
            let is_alike =
                answer.columns.is_none_or(|names| *columns.get_or_init(|| names.clone()) == names);
            // A handler's cells are its own affair.
            if !is_alike && self.model.service() != Service::Raw {
                bail!("its answer has other columns than the first; ask for JSON Lines");
            }
            Ok(answer.line.body)
        });
        record.content =
            line.map(Content::Answer).or_else(|error| blame(&self.model, record.line, error))?;
        Ok(())
    }
}
