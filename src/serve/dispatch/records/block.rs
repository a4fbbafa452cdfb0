//! Rows of Parquet that become Parquet, with no record made of any of them.

use std::sync::Arc;

use berth_codec::{CsvHeader, Heading, Hints, parquet, records::Block};
use berth_core::{
    error::{Error, Result},
    infer::{Form, Request, Response},
};

use super::blame::patiently;
use crate::dispatch::{Exchange, Target};

impl Target {
    /// Returns a part of the spool. Which row is at fault is for its records to find.
    pub(super) async fn answer_block(self: &Arc<Self>, block: &Block) -> Result<Vec<u8>> {
        let rows = block.rows;
        let attempt = || async {
            let batch = block.batch.clone();
            let model = self.model.clone();
            let decode = move || {
                let datatype_of = &|name: &str, position| model.datatype_of(name, position);
                let hints = Hints { datatype_of, csv_header: CsvHeader::default() };
                Ok(Request { form: Form::SeparateRecords, ..batch.decode(0..rows, hints)?.request })
            };
            let request = self.context.offload(rows * block.batch.row_size(), decode).await?;
            let encode = move |heading: &Heading, response: Response| {
                if response.rows() != Some(rows) {
                    return Err(Error::internal("the model's answer has no row for each record"));
                }
                heading.memory.charge(response.size_in_bytes())?;
                Ok(parquet::spool_block(&response))
            };
            let memory = self.context.memory.part();
            self.dispatch_within(Exchange::Infer(request, Box::new(encode)), &memory).await
        };
        patiently(attempt).await
    }
}
