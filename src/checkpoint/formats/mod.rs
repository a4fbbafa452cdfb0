//! A file for each way in which weights are stored. Shards and adapters work above all of them.

mod dense;
mod format;
mod rounded;

use berth_core::error::Result;
use format::Format;
pub use format::{Storage, StoredWeight};
pub(crate) use rounded::Rounded;

use crate::json_file::JsonFile;

const FORMATS: &[Format] = &[dense::FORMAT];

/// The format of a checkpoint's files.
pub(crate) fn of(config: &JsonFile) -> Result<&'static Format> {
    let key = ["quantization_config", "quantization"].into_iter().find(|key| config.is_set(key));
    let method =
        key.map(|key| config.fields[key]["quant_method"].as_str().unwrap_or("an unnamed method"));
    FORMATS.iter().find(|format| format.method == method).ok_or_else(|| {
        let key = key.unwrap_or_default();
        let method = method.unwrap_or_default();
        config
            .refuse(format_args!("{key}: these weights are already quantised, with {method}"))
            .advise("serve the checkpoint that they were made from; the same adapters fit it")
    })
}
