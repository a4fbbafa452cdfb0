//! How a body or a file is split into a model's records.

use berth_codec::records::{Cells, Expected, Layout, Records, Scope};
use berth_core::{error::Result, records::HeaderLine};

use crate::{
    dispatch::target::Target,
    registry::{Model, Service},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordSyntax {
    /// The flag says that the caller has announced a header.
    Csv(bool),
    Json,
    /// Each line is one text.
    Lines,
}

pub fn expected_by(model: &Model, scope: Scope) -> Expected<'_> {
    let takes = match model.service() {
        Service::Generate => Cells::Text,
        Service::Task(task) if task.needs_pairs() => Cells::Pair,
        Service::Task(task) if !task.takes_files() => Cells::TextOrPair,
        Service::Task(_) | Service::Infer => Cells::Numbers,
        Service::Raw | Service::Workflow => Cells::Any,
    };
    Expected {
        names: model.settings.csv_header.as_deref(),
        header_line: HeaderLine::Auto,
        settings: &model.settings.records,
        takes,
        keeps_names: model.workflow.is_some(),
        has_tabs: false,
        scope,
    }
}

impl Target {
    pub fn split_records(&self, body: &[u8], syntax: RecordSyntax) -> Result<Records> {
        let is_job = self.context.app.settings.platform.is_batch_job;
        let mut expected =
            expected_by(&self.model, if is_job { Scope::Piece } else { Scope::Body });
        if syntax == RecordSyntax::Csv(true) {
            expected.header_line = HeaderLine::At(1);
        }
        Records::split(body, |text| match syntax {
            RecordSyntax::Csv(_) => Layout::of_csv(text, true, expected),
            RecordSyntax::Json => Layout::of_json(text, true, expected),
            RecordSyntax::Lines => Ok(Layout::of_lines(text, expected)),
        })
    }
}
