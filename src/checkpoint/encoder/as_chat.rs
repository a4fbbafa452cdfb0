//! For a model that sentence-transformers gives its texts through a chat template.

use berth_core::{error::Result, generation::Chat};
use serde_json::{Map, json};

use super::tokenizer::EncoderTokenizer;
use crate::{decoder::chat::ChatTemplate, json_file::JsonFile};

const OPENS_ANSWER: &str = "add_generation_prompt";

pub struct AsChat {
    template: ChatTemplate,
    opens_answer: bool,
}

impl AsChat {
    pub(super) fn read(transformer: &JsonFile, pooling: &JsonFile) -> Result<Option<Self>> {
        let message = transformer.section(&["modality_config"])?.section(&["message"])?;
        if message.fields.is_empty() {
            return Ok(None);
        }
        let options = transformer.section(&["processing_kwargs"])?.section(&["chat_template"])?;
        if let Some(key) = options.fields.keys().find(|key| *key != OPENS_ANSWER) {
            return Err(options.unimplemented(key));
        }
        if message.or("format", "flat".to_owned())? != "flat" {
            return Err(transformer.unimplemented("modality_config"));
        }
        pooling.refuse_other("include_prompt", true)?;
        let folder = transformer.path.with_file_name("");
        let config = JsonFile::read_if_present(&folder.join("tokenizer_config.json"))?;
        let opens_answer = options.or(OPENS_ANSWER, false)?;
        Ok(ChatTemplate::read(&folder, &config)?.map(|template| Self { template, opens_answer }))
    }

    /// The prompt is the system's message. One text is the user's, and a pair has roles of its own.
    pub fn render(
        &self,
        prompt: &str,
        texts: &[&str],
        tokenizer: &EncoderTokenizer,
    ) -> Result<String> {
        let roles = if texts.len() == 1 { &["user"][..] } else { &["query", "document"] };
        let system = (!prompt.is_empty()).then_some((&"system", &prompt));
        let turns = system.into_iter().chain(roles.iter().zip(texts));
        let messages = turns.map(|(role, text)| json!({"role": role, "content": text})).collect();
        let variables =
            Map::from_iter([(OPENS_ANSWER.to_owned(), self.opens_answer.into())]).into();
        let chat = Chat { messages, variables, ..Chat::default() };
        self.template.render(chat, &tokenizer.special_tokens)
    }

    /// A template that knows only the usual roles would leave both texts out.
    pub(super) fn shows_pairs(&self, tokenizer: &EncoderTokenizer) -> bool {
        let texts = ["⟦query⟧", "⟦document⟧"];
        self.render("", &texts, tokenizer)
            .is_ok_and(|chat| texts.iter().all(|text| chat.contains(text)))
    }
}
