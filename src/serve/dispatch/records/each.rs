//! Records for a model that is asked once for each.

use std::sync::{Arc, OnceLock};

use berth_codec::{
    records::{Content, Layout, Record},
    sagemaker,
};
use berth_core::{bail, error::Result, records::RecordFormat};
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{
    blame::{blame, patiently},
    line::{Answer, Line, Shared},
};
use crate::{
    dispatch::target::{AT_ONCE, Target},
    registry::Service,
};

impl Target {
    /// Returns the names of an answer's cells. Sequences are never padded, so there is nothing to
    /// gain by sorting them here.
    pub(super) async fn answer_each(
        self: &Arc<Self>,
        records: Vec<&mut Record>,
        layout: &Arc<Layout>,
        format: RecordFormat,
    ) -> Result<Vec<String>> {
        let shared = Arc::new(Shared::new(self, layout.clone(), format.of_answer()));
        let columns = OnceLock::new();
        let mut running = FuturesUnordered::new();
        for record in records {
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
        let number = record.line;
        let ask = |has_header| {
            patiently(move || async move {
                let memory = self.context.memory.part();
                let line =
                    Line { input: input.clone(), number, has_header, shared: shared.clone() };
                let mut answer = self.answer_within(input.size(), line, &memory).await?;
                answer.line.body.shrink_to_fit();
                // Joining the lines copies them.
                memory.hand_over(2 * answer.line.body.len()).map(|()| answer)
            })
        };
        let answer = with_header_if_needed(&shared.layout.script_reads_header, ask).await;
        let line = answer.and_then(|answer| {
            self.model.metrics.non_finite.inc_by(answer.line.non_finite);
            let is_alike =
                answer.columns.is_none_or(|names| *columns.get_or_init(|| names.clone()) == names);
            // A handler's cells are its own affair.
            if !is_alike && self.model.service() != Service::Raw {
                bail!("its answer has other columns than the first; ask for JSON Lines");
            }
            Ok(answer.line.body)
        });
        let blamed = |error| blame(&shared.layout, number, error);
        record.content = line.map(Content::Answer).or_else(blamed)?;
        Ok(())
    }
}

/// Nothing says whether a script reads a header, but one that does finds no row in a bare record.
async fn with_header_if_needed<F: Future<Output = Result<Answer>>>(
    reads_header: &OnceLock<bool>,
    ask: impl Fn(bool) -> F,
) -> Result<Answer> {
    if let Some(&has_header) = reads_header.get() {
        return ask(has_header).await;
    }
    let bare = ask(false).await;
    if bare.as_ref().is_ok_and(|answer| !answer.is_empty()) {
        reads_header.get_or_init(|| false);
    }
    if reads_header.get() == Some(&false) {
        return bare;
    }
    match ask(true).await {
        Ok(answer) if !answer.is_empty() => {
            reads_header.get_or_init(|| true);
            Ok(answer)
        }
        Err(error) if reads_header.get() == Some(&true) => Err(error),
        _ => bare,
    }
}
