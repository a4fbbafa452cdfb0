//! How a body, or all the pieces of a file, are split into a model's records.

use std::sync::{Once, OnceLock};

use berth_codec::{
    CsvHeader,
    columns::{Cells, Columns, Expected},
    records::{self, Records},
};
use berth_config::ModelSettings;
use berth_core::{error::Result, format::Format};

use crate::registry::{Model, Service};

pub struct RecordLayout {
    pub format: Format,
    has_header: bool,
    pub has_tabs: bool,
    columns: OnceLock<Columns>,
}

impl RecordLayout {
    pub fn new(format: Format, has_header: bool) -> Self {
        Self { format, has_header, has_tabs: false, columns: OnceLock::new() }
    }

    /// `bytes` follow `offset` lines of their file.
    pub fn split(&self, bytes: &[u8], offset: usize, model: &Model) -> Result<Records> {
        let ModelSettings { records: settings, csv_header, .. } = &model.settings;
        let (text, spoiled) = records::decode_text(bytes, offset, settings.marks)?;
        let has_columns = csv_header.is_some() || self.has_header || settings.chooses_columns();
        let mut records = match self.format {
            // A script reads its own cells.
            Format::Csv if model.service().reads_bodies() && !has_columns => {
                Records::from_plain(&text, Format::Csv)
            }
            Format::Csv => {
                let header =
                    CsvHeader { names: csv_header.as_deref(), is_present: self.has_header };
                let expected =
                    Expected { header, settings, takes: cells_of(model), has_tabs: self.has_tabs };
                Records::from_csv(&text, expected, &self.columns)?
            }
            _ => Records::from_json(&text),
        };
        if records.columns.is_none() && settings.chooses_columns() {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("--id-columns and --input-columns have no effect on JSON records")
            });
        }
        records.spoil(&spoiled);
        records.all.iter_mut().for_each(|record| record.line += offset);
        Ok(records)
    }
}

fn cells_of(model: &Model) -> Cells {
    match model.service() {
        Service::Generate => Cells::Text,
        Service::Task(task) if task.needs_pairs() => Cells::Pair,
        Service::Task(task) if !task.takes_images() => Cells::TextOrPair,
        _ => Cells::Numbers,
    }
}
