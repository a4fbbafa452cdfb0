//! Lends a model's tokenizer, or its adapter's, to a request that runs no model.

use berth_checkpoint::{Tokenization, tokenising_cost};
use berth_codec::generation::size_of_prompts;
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result},
    generation::{Options, Prompt},
    units::Size,
};
use berth_runtime::service::TextInfo;

use super::target::Target;
use crate::pool::TOKENISING_COST;

/// A tokenizer needs over a hundred times a text's size.
const MAX_TEXT: Size = Size(4 << 20);
/// What a token takes in a reply.
const TOKEN_COST: usize = 256;

impl Target {
    pub fn text_info(&self) -> Result<&TextInfo> {
        let name = &self.model.name;
        let info = self.model.services.info.text.as_ref();
        info.ok_or_else(|| {
            bad_input!("model {name} {}, and has no tokenizer", self.model.service())
        })
    }

    pub async fn tokenization(&self) -> Result<Tokenization> {
        let own = self.text_info()?.tokenization.clone();
        let default = self.model.adapters.as_ref().and_then(|all| all.default_name.as_deref());
        let adapter = self.load_adapter(self.adapter.as_deref().or(default)).await?;
        Ok(adapter.map_or(own, |adapter| adapter.tokenization.clone()))
    }

    /// The ids, and each as the vocabulary writes it.
    pub async fn tokenize(
        &self,
        prompt: Prompt,
        adds_special_tokens: Option<bool>,
    ) -> Result<(Vec<u32>, Vec<String>)> {
        let size =
            size_of_prompts(std::slice::from_ref(&prompt), &Options { n: 1, ..Options::default() });
        if size as u64 > MAX_TEXT.0 {
            return Err(Error::new(Kind::TooLarge, format!("the text has over {MAX_TEXT}")));
        }
        let tokenization = self.tokenization().await?;
        let memory = self.context.memory.clone();
        let encode = move || {
            let (text, needs_them) = tokenization.render(prompt)?;
            let encode = || tokenization.encode(&text, adds_special_tokens.unwrap_or(needs_them));
            let ids = memory.with_scratch(tokenising_cost(&text), encode)?;
            memory.charge(TOKEN_COST * ids.len())?;
            let tokens = ids.iter().map(|&id| tokenization.token(id)).collect();
            Ok((ids, tokens))
        };
        self.context.admit(TOKENISING_COST * size, encode).await
    }

    pub async fn detokenize(&self, ids: Vec<u32>) -> Result<String> {
        self.context.memory.charge(TOKEN_COST * ids.len())?;
        let tokenization = self.tokenization().await?;
        let size = TOKEN_COST * ids.len();
        let decode = move || {
            if let Some(id) = ids.iter().find(|&&id| tokenization.token(id).is_empty()) {
                bail!("the vocabulary has no token `{id}`");
            }
            Ok(tokenization.decode(&ids))
        };
        self.context.admit(size, decode).await
    }
}
