//! Answers every record, and writes an answer for each.

use std::sync::Arc;

use berth_codec::{
    parquet,
    records::{self, Content, Layout, Record, Records, Scope, Source, Tally},
};
use berth_core::{bail, error::Result, records::RecordFormat};
use futures_util::future::{BoxFuture, try_join_all};

use crate::{dispatch::target::Target, registry::Service};

impl Target {
    /// For Parquet, the bytes are a part of its spool.
    pub fn answer_records(
        self: &Arc<Self>,
        mut records: Records,
        format: RecordFormat,
    ) -> BoxFuture<'_, Result<(Vec<u8>, Tally)>> {
        Box::pin(async move {
            if let Some(block) = records.block.as_ref().filter(|_| format == RecordFormat::Parquet)
                && let Ok(spool) = self.answer_block(block).await
            {
                return Ok((spool, Tally { answered: block.rows, ..Tally::default() }));
            }
            records.unpack();
            let layout = records.layout.clone();
            if let Some(error) = records.errors().next().filter(|_| !layout.marks) {
                return Err(error);
            }
            if matches!(layout.source, Source::Requests) && format == RecordFormat::Csv {
                bail!("OpenAI's batch format cannot be answered in CSV; ask for JSON Lines");
            }
            let groups = self.route(&mut records).await?;
            let mut answers = Vec::new();
            for (target, group) in groups {
                answers.push(target.answer_group(group, &layout, format));
            }
            let columns = try_join_all(answers).await?.into_iter().next().unwrap_or_default();

            let tally = Tally::of(&records);
            self.model.metrics.bad_records.inc_by(tally.marked as u64);
            let sizes = records.all.iter().map(|record| match &record.content {
                Content::Answer(line) => 256 + line.len() / 8,
                _ => 256,
            });
            let size = sizes.sum();
            // A job without a server has its own report.
            if let Some(first) = records.errors().next().filter(|_| layout.scope != Scope::File) {
                let first = first.redacted();
                let id = &self.context.id;
                tracing::warn!(id, count = tally.marked, first, "bad records were marked");
            }
            let id = self.context.reply_id().to_owned();
            let write = move || match format {
                RecordFormat::Parquet => Ok((parquet::spool(&records), tally)),
                _ => Ok((records::write(&records, format, &columns, &id), tally)),
            };
            self.context.offload(size, write).await
        })
    }

    /// For records that all go to this model. Returns the names of an answer's cells.
    async fn answer_group(
        self: Arc<Self>,
        records: Vec<&mut Record>,
        layout: &Arc<Layout>,
        format: RecordFormat,
    ) -> Result<Vec<String>> {
        let service = self.model.service();
        let mut inputs = records.iter().filter_map(|record| record.input());
        let has_rows = service == Service::Infer
            || (self.model.takes_images_and_tensors()
                && !inputs.any(|input| layout.holds_image(input)));
        self.refuse_stray_adapter(if has_rows { Service::Infer } else { service })?;
        if has_rows {
            self.answer_rows(records, layout, format).await
        } else {
            self.answer_each(records, layout, format).await
        }
    }
}
