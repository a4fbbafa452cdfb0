//! A decoder's tokenizer, with its chat template, its format of replies and its grammars.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use berth_core::{bad_input, error::Result, generation::Chat, guidance::Guidance};
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::chat::ChatTemplate;
use crate::{
    grammar::{Compiler, Grammar},
    json_file::JsonFile,
    reply::ReplyFormat,
    tokenizer::{self, Loaded, SpecialTokens, Style, TokenizerConfig},
};

#[derive(Clone)]
pub struct DecoderTokenizer {
    tokenizer: Arc<Tokenizer>,
    /// By id. Log-probabilities need up to 21 for each token.
    spellings: Arc<[OnceLock<Box<[u8]>>]>,
    /// A template that cannot be read fails chat alone.
    template: Result<Option<Arc<ChatTemplate>>>,
    /// Defaults for its variables.
    variables: Arc<Map<String, Value>>,
    pub special_tokens: SpecialTokens,
    pub end_tokens: Vec<u32>,
    /// Where transformers truncates.
    pub max_length: usize,
    pub format: Arc<ReplyFormat>,
    compiler: Arc<OnceLock<Result<Compiler>>>,
    style: Style,
}

fn no_spellings(tokenizer: &Tokenizer) -> Arc<[OnceLock<Box<[u8]>>]> {
    std::iter::repeat_with(OnceLock::new)
        .take(tokenizer.get_vocab_size(false) + tokenizer.get_added_vocabulary().len())
        .collect()
}

fn shared(template: Result<Option<ChatTemplate>>) -> Result<Option<Arc<ChatTemplate>>> {
    let template = template.inspect_err(|error| tracing::warn!("chat requests will fail: {error}"));
    Ok(template?.map(Arc::new))
}

fn format_of(config: &JsonFile, template: &Result<Option<Arc<ChatTemplate>>>) -> Arc<ReplyFormat> {
    let chat = template.iter().flatten().map(|template| template.sources()).collect::<String>();
    let own = config.fields.get("response_template").filter(|own| !own.is_null());
    let format = ReplyFormat::new(own, &chat).or_else(|cause| {
        let path = config.path.display();
        tracing::warn!("response_template in {path} has no effect: {cause}");
        ReplyFormat::new(None, &chat)
    });
    Arc::new(format.unwrap_or_default())
}

impl DecoderTokenizer {
    pub(super) fn of_model(
        folder: &Path,
        model: &JsonFile,
        generation: &JsonFile,
        style: Style,
    ) -> Result<Self> {
        let config = TokenizerConfig::of_model(folder, model)?;
        let Loaded { tokenizer, special_tokens, closes_spaces, .. } =
            tokenizer::read(&config, style, &SpecialTokens::new())?;
        if closes_spaces {
            let path = config.file.path.display();
            tracing::warn!(
                "clean_up_tokenization_spaces in {path} has no effect on generated text"
            );
        }
        let tokenizer = Arc::new(tokenizer);
        let template = shared(ChatTemplate::read(folder, &config.file));
        let source = if generation.is_set("eos_token_id") { generation } else { model };
        let end_tokens = source.or("eos_token_id", Vec::new()).or_else(|_| {
            source.required::<i64>("eos_token_id").map(|id| Vec::from_iter(id.try_into()))
        })?;
        let mut base = Self {
            spellings: no_spellings(&tokenizer),
            format: format_of(&config.file, &template),
            compiler: Arc::default(),
            variables: Arc::default(),
            max_length: config.max_length()?.unwrap_or(usize::MAX),
            tokenizer,
            template,
            special_tokens,
            end_tokens,
            style,
        };
        if base.end_tokens.is_empty() {
            base.end_tokens.extend(base.named_end_token());
        }
        Ok(base)
    }

    pub(super) fn of_gguf(metadata: &JsonFile, style: Style) -> Result<Self> {
        let (tokenizer, special_tokens, end_tokens) = tokenizer::gguf::read(metadata)?;
        let source = metadata.get::<String>("tokenizer.chat_template")?;
        let own = || source.map(|source| ChatTemplate::new(source, &metadata.path));
        let beside = ChatTemplate::read(&metadata.path.with_file_name(""), metadata);
        let template = beside.transpose().or_else(own).transpose();
        let template = shared(template);
        Ok(Self {
            spellings: no_spellings(&tokenizer),
            tokenizer: Arc::new(tokenizer),
            format: format_of(metadata, &template),
            compiler: Arc::default(),
            variables: Arc::default(),
            max_length: usize::MAX,
            template,
            special_tokens,
            end_tokens,
            style,
        })
    }

    /// A copy with what an adapter's folder adds: tokens, a chat template or an end token.
    pub(crate) fn for_adapter(&self, folder: &Path) -> Result<Self> {
        let mut adapted = self.clone();
        let config = TokenizerConfig::read(folder)?;
        if tokenizer::adds_tokens(&config, &self.tokenizer)? {
            adapted.tokenizer =
                Arc::new(tokenizer::read(&config, self.style, &self.special_tokens)?.tokenizer);
            adapted.spellings = no_spellings(&adapted.tokenizer);
            adapted.compiler = Arc::default();
        }
        let named = config.named.iter();
        adapted.special_tokens.extend(
            named.filter_map(|(role, token)| Some((role.clone(), token.as_ref()?.content.clone()))),
        );
        if let Some(template) = ChatTemplate::read(folder, &config.file).transpose() {
            adapted.template = template.map(|template| Some(Arc::new(template)));
            adapted.format = format_of(&config.file, &adapted.template);
        }
        let new_end = adapted.named_end_token().filter(|&id| Some(id) != self.named_end_token());
        adapted.end_tokens.extend(new_end);
        Ok(adapted)
    }

    /// The one that a chat template ends its turns with, as a rule.
    pub fn named_end_token(&self) -> Option<u32> {
        self.tokenizer.token_to_id(self.special_tokens.get("eos_token")?)
    }

    /// `source` replaces the checkpoint's template.
    pub fn set_template(
        &mut self,
        source: Option<&str>,
        variables: &Map<String, Value>,
    ) -> Result<()> {
        self.variables = Arc::new(variables.clone());
        if let Some(source) = source {
            let template = ChatTemplate::new(source.to_owned(), Path::new("--chat-template"))?;
            self.format = Arc::new(ReplyFormat::new(None, source).unwrap_or_default());
            self.template = Ok(Some(Arc::new(template)));
        }
        Ok(())
    }

    pub fn template_source(&self) -> Option<String> {
        Some(self.template.as_ref().ok()?.as_ref()?.source())
    }

    /// As the vocabulary writes it.
    pub fn token(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    pub fn render(&self, mut chat: Chat) -> Result<String> {
        for (name, value) in self.variables.iter() {
            Arc::make_mut(&mut chat.variables).entry(name).or_insert_with(|| value.clone());
        }
        match &self.template {
            Ok(Some(template)) => template.render(chat, &self.special_tokens),
            Ok(None) => Err(bad_input!(
                "this model has no chat template; send a prompt, or add a chat_template.jinja"
            )),
            Err(error) => Err(error.clone()),
        }
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, add_special_tokens);
        let encoding =
            encoding.map_err(|error| bad_input!("the prompt cannot be tokenised: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Ids that the tokenizer lacks, as the rows that pad a vocabulary do, give no text.
    pub fn decode(&self, ids: &[u32], keep_special_tokens: bool) -> String {
        self.tokenizer.decode(ids, !keep_special_tokens).unwrap_or_default()
    }

    pub fn spell(&self, id: u32) -> Vec<u8> {
        match self.spellings.get(id as usize) {
            Some(known) => {
                known.get_or_init(|| tokenizer::spell(&self.tokenizer, id).into()).to_vec()
            }
            None => tokenizer::spell(&self.tokenizer, id),
        }
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    /// The special token that is written in this way.
    pub fn special_id(&self, text: &str) -> Option<u32> {
        self.tokenizer.token_to_id(text).filter(|&id| self.is_special(id))
    }

    /// A model's vocabulary may be padded with rows that have none.
    pub fn has_token(&self, id: u32) -> bool {
        self.tokenizer.id_to_token(id).is_some()
    }

    pub fn is_special(&self, id: u32) -> bool {
        tokenizer::is_special(&self.tokenizer, id)
    }

    pub fn is_added(&self, id: u32) -> bool {
        self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// For text that follows other text, and so gets no space before it.
    pub fn encode_within(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, false)?;
        if !text.starts_with(' ') && ids.first().is_some_and(|&first| self.spell(first) == b" ") {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// For a request that has one. The first takes a moment, to index the vocabulary.
    pub fn grammar(&self, guidance: &Guidance) -> Result<Arc<Grammar>> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(self.tokenizer.clone()));
        compiler.as_ref().map_err(Clone::clone)?.grammar(guidance, &self.format)
    }
}
