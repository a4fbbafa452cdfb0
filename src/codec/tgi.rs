//! Text Generation Inference's own routes.

use berth_core::{bail, error::Result, format::InvocationsFormat, task::Task};
use serde_json::json;

use crate::{Fields, generation::Decoded, sagemaker::generation::of_inputs};

/// `POST /`, which streams if the body says so, and else answers with a list.
pub fn root(mut fields: Fields) -> Result<Decoded> {
    open_parameters(&mut fields)?;
    of_inputs(fields, InvocationsFormat::Tgi, Task::TextGeneration, false)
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
    open_parameters(&mut fields)?;
    fields.add(json!({"stream": is_streamed}))?;
    of_inputs(fields, InvocationsFormat::Tgi, Task::TextGeneration, true)
}

/// TGI's text ends with the stop sequence.
fn open_parameters(fields: &mut Fields) -> Result<()> {
    fields.open("parameters")?;
    fields.set_default("include_stop_str_in_output", true);
    Ok(())
}
