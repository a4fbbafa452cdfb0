//! A file for each way in which weights are stored. Shards and adapters work above all of them.

mod awq;
mod bitsandbytes;
mod coded;
mod compressed_tensors;
mod dense;
mod format;
mod fp8;
pub mod ggml;
mod gptq;
mod mxfp4;
mod rounded;
mod weight;

use berth_core::error::{Result, listed};
pub use coded::{Code, Coded, CodedRow, Coding, Fine, RUN};
pub use dense::Dense;
use format::{Format, Source};
pub use weight::{Storage, StoredWeight};

use crate::{
    json_file::JsonFile,
    modules::{Module, Shape},
    unclaimed::Unclaimed,
};

const FORMATS: &[Format] = &[
    awq::FORMAT,
    bitsandbytes::FORMAT,
    compressed_tensors::FORMAT,
    fp8::FORMAT,
    fp8::FBGEMM_FORMAT,
    ggml::FORMAT,
    gptq::FORMAT,
    mxfp4::FORMAT,
];

/// Takes weights in the format that a checkpoint's config names.
pub(crate) struct Reader {
    format: Option<&'static Format>,
    settings: JsonFile,
}

impl Reader {
    pub fn new(config: &JsonFile) -> Result<Self> {
        const KEYS: [&str; 3] = ["quantization_config", "compression_config", "quantization"];
        let Some(key) = KEYS.into_iter().find(|key| config.is_set(key)) else {
            return Ok(Self { format: None, settings: config.section(&[])? });
        };
        let method = config.fields[key]["quant_method"].as_str().unwrap_or("an unnamed method");
        let format = FORMATS.iter().find(|format| format.method.eq_ignore_ascii_case(method));
        let format = format.ok_or_else(|| {
            config
                .lack(format_args!(
                    "{key}: weights that are quantised with {method} are not implemented"
                ))
                .advise(format!(
                    "berth reads {}",
                    listed(FORMATS.iter().map(|format| format.method))
                ))
                .advise(
                    "or serve the checkpoint that they were made from; the same adapters fit it",
                )
        })?;
        let settings = config.section(&[key])?;
        (format.check)(&settings)?;
        Ok(Self { format: Some(format), settings })
    }

    pub fn name(&self) -> Option<&'static str> {
        self.format.map(|format| format.method)
    }

    pub fn take(&self, module: &Module, tensors: &mut Unclaimed) -> Result<StoredWeight> {
        if let Some(format) = self.format
            && let Shape::Linear { .. } | Shape::Embedding { .. } = module.shape
            && let Some(coded) =
                (format.take)(&mut Source { settings: &self.settings, module, tensors })?
        {
            return Ok(StoredWeight::Coded(coded));
        }
        Dense::take(module, tensors).map(StoredWeight::Dense)
    }
}
