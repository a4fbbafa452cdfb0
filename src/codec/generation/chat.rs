//! A chat in OpenAI's terms, which other dialects are translated to.

use berth_core::{
    bail,
    error::Result,
    generation::{Chat, Options, Prompt},
};

use super::{
    messages::{read_messages, read_template_fields},
    options,
    prompts::Prompts,
    tools,
};
use crate::Fields;

/// Its answer comes as reasoning, text and calls.
pub fn read(fields: &mut Fields) -> Result<(Prompt, Options)> {
    let (messages, images) = read_messages(fields.required("messages")?)?;
    let mut chat = Chat { messages, images, ..read_template_fields(fields)? };
    let mut options = options::read(fields)?;
    let guidance = &mut options.guidance;
    guidance.is_message = true;
    guidance.tools = tools::read(fields, &mut chat)?;
    guidance.hides_reasoning = fields.take("include_reasoning")? == Some(false);
    if !fields.take_if("thinking_token_budget", -1) {
        guidance.thinking_budget =
            fields.count(&["thinking_token_budget"], 0, u32::MAX as usize)?;
    }
    Ok((Prompt::Chat(chat), options))
}

/// With OpenAI's defaults. `fields` must hold nothing else that matters.
pub fn finish(mut fields: Fields, prompts: Vec<Prompt>, mut options: Options) -> Result<Prompts> {
    options.asked.sample.get_or_insert(true);
    options.uses_checkpoint_defaults = true;
    let model = fields.take("model")?;
    let is_streamed = fields.flag("stream")?;
    Ok(Prompts { model, is_streamed, ..Prompts::new(prompts, options, fields)? })
}

/// For a dialect that has one answer to a request.
pub fn read_single(mut fields: Fields) -> Result<Prompts> {
    fields.open("stream_options")?;
    let (prompt, options) = read(&mut fields)?;
    if options.n > 1 {
        bail!("n is not supported here; use /v1/chat/completions");
    }
    finish(fields, vec![prompt], options)
}
