//! A request's prompts, within their limits.

use std::sync::Arc;

use berth_core::{
    bail,
    error::Result,
    generation::{Options, Prompt},
    generation_keys::is_empty,
};
use serde_json::Value;

use super::unused;
use crate::{Fields, Group, adapters};

/// Prompts times `n`.
const MAX_ANSWERS: usize = 4096;
const MAX_SIZE: usize = 128 << 20;
/// A small file can take long to decode.
const LEAST_IMAGE: usize = 64 << 10;

pub struct Prompts {
    /// The name in the body's `model`.
    pub model: Option<String>,
    /// Their completions, in order, make the reply.
    pub groups: Vec<Group<Prompt>>,
    pub options: Arc<Options>,
    pub is_streamed: bool,
}

impl Prompts {
    /// Takes the choice of adapters from `fields`, which must then hold nothing that matters.
    pub(crate) fn new(
        prompts: Vec<Prompt>,
        mut options: Options,
        mut fields: Fields,
    ) -> Result<Self> {
        if prompts.len() * options.n > MAX_ANSWERS {
            bail!("a request has at most {MAX_ANSWERS} answers: its prompts times n");
        }
        if size_of_prompts(&prompts, &options) > MAX_SIZE {
            bail!("a request's prompts, times n, have at most {MAX_SIZE} bytes");
        }
        let has_images = prompts
            .iter()
            .any(|prompt| matches!(prompt, Prompt::Chat(chat) if !chat.images.is_empty()));
        if has_images && fields.peek("mm_processor_kwargs").is_some_and(|given| !is_empty(given)) {
            bail!(
                "mm_processor_kwargs is not supported; change the model's preprocessor_config.json"
            );
        }
        let groups = adapters::group(prompts, &mut fields)?;
        unused::take(&mut fields, &mut options)?;
        fields.finish()?;
        Ok(Self { model: None, groups, options: Arc::new(options), is_streamed: false })
    }
}

/// About the bytes of the prompts, once for each answer.
pub fn size_of_prompts(prompts: &[Prompt], options: &Options) -> usize {
    fn of_json(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(of_json).sum::<usize>() + items.len(),
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| key.len() + of_json(item)).sum()
            }
            _ => 8,
        }
    }
    // The chats of a request share their variables.
    let variables = prompts.iter().find_map(|prompt| match prompt {
        Prompt::Chat(chat) => {
            Some(chat.variables.values().chain(chat.tools.as_deref()).map(of_json).sum::<usize>())
        }
        _ => None,
    });
    let size = |prompt: &Prompt| match prompt {
        Prompt::Text(text) => text.len() + 16,
        Prompt::Tokens(ids) => 4 * ids.len() + 16,
        Prompt::Chat(chat) => {
            let images = chat.images.iter().map(|image| image.size().max(LEAST_IMAGE));
            chat.messages.iter().map(of_json).chain(images).sum::<usize>()
                + variables.unwrap_or(0)
                + 512
        }
        Prompt::Speech { spectrum, .. } => spectrum.data().len(),
    };
    prompts.iter().map(size).sum::<usize>() * options.n
}
