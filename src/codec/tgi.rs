//! Text Generation Inference's own routes.

use berth_core::{bail, error::Result, format::InvocationsFormat};
use serde_json::json;

use crate::{Fields, generation::Decoded, sagemaker::generation::of_inputs};

/// `POST /`, which streams if the body says so, and else answers with a list.
pub fn root(fields: Fields) -> Result<Decoded> {
    of_inputs(fields, InvocationsFormat::Tgi, false)
}

pub fn generate(fields: Fields) -> Result<Decoded> {
    one_prompt(fields, false)
}

pub fn generate_stream(fields: Fields) -> Result<Decoded> {
    one_prompt(fields, true)
}

fn one_prompt(mut fields: Fields, is_streamed: bool) -> Result<Decoded> {
    if fields.peek("inputs").is_none_or(|inputs| !inputs.is_string()) {
        bail!("the body needs inputs, a string");
    }
    fields.open("parameters")?;
    fields.add(json!({"stream": is_streamed}))?;
    of_inputs(fields, InvocationsFormat::Tgi, true)
}
