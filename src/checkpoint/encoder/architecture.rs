//! What `config.json` says about an encoder, in terms that every family shares.

use crate::{
    checkpoint::{Activation, JsonFile, MAX_LAYERS, read_size, refuse_unimplemented},
    error::Failure,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Bert,
    DistilBert,
    Roberta,
}

/// Each `model_type`, the start of its classes' names, and its family.
pub const TYPES: [(&str, &str, Family); 4] = [
    ("bert", "Bert", Family::Bert),
    ("distilbert", "DistilBert", Family::DistilBert),
    ("roberta", "Roberta", Family::Roberta),
    ("xlm-roberta", "XLMRoberta", Family::Roberta),
];

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: Family,
    pub class: String,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub layers: usize,
    pub activation: Activation,
    pub norm_epsilon: f64,
    pub positions: usize,
    /// RoBERTa counts positions from after its padding token's id.
    pub padding_id: Option<usize>,
    /// How many kinds of segment it tells apart. DistilBERT has none.
    pub token_types: usize,
    pub is_tied: bool,
}

/// The family, and the class that saved the checkpoint.
pub fn family_of(config: &JsonFile) -> Option<(Family, String)> {
    let class = config.or("architectures", Vec::<String>::new()).ok()?.into_iter().next();
    let kind = config.get::<String>("model_type").ok()?;
    let (_, start, family) = TYPES.into_iter().find(|(name, start, _)| match (&kind, &class) {
        (Some(kind), _) => kind == name,
        (None, class) => class.as_ref().is_some_and(|class| class.starts_with(start)),
    })?;
    Some((family, class.unwrap_or(format!("{start}Model"))))
}

impl Architecture {
    pub(super) fn read(config: &JsonFile) -> Result<Self, Failure> {
        let (family, class) = family_of(config).ok_or_else(|| {
            config
                .lack("this architecture is not implemented as an encoder")
                .line(format!("berth has {}", crate::error::listed(super::model_types())))
        })?;
        let is_relative =
            config.or("position_embedding_type", "absolute".to_owned())? != "absolute";
        // A class with code of its own may share nothing but the name.
        let other = ["is_decoder", "auto_map"].into_iter().find(|key| config.is_set(key));
        refuse_unimplemented(config, other.or(is_relative.then_some("position_embedding_type")))?;

        let is_distilled = family == Family::DistilBert;
        let key = |usual, distilled| if is_distilled { distilled } else { usual };
        let size = |usual, distilled| read_size(config, key(usual, distilled), None);
        let model = Self {
            family,
            class,
            vocabulary: size("vocab_size", "vocab_size")?,
            hidden: size("hidden_size", "dim")?,
            intermediate: size("intermediate_size", "hidden_dim")?,
            heads: size("num_attention_heads", "n_heads")?,
            layers: size("num_hidden_layers", "n_layers")?,
            activation: Activation::read(
                config,
                key("hidden_act", "activation"),
                Activation::Gelu,
            )?,
            norm_epsilon: if is_distilled { 1e-12 } else { config.or("layer_norm_eps", 1e-12)? },
            positions: read_size(config, "max_position_embeddings", Some(512))?,
            padding_id: (family == Family::Roberta)
                .then(|| config.or("pad_token_id", 1))
                .transpose()?,
            token_types: if is_distilled {
                0
            } else {
                read_size(config, "type_vocab_size", Some(2))?
            },
            is_tied: config.or("tie_word_embeddings", true)?,
        };
        let Self { hidden, heads, layers, positions, .. } = model;
        if hidden % heads != 0 || layers > MAX_LAYERS || model.max_length() < 8 {
            return Err(config.refuse(format_args!(
                "there cannot be {layers} layers of {heads} heads in a width of {hidden}, with {positions} positions"
            )));
        }
        Ok(model)
    }

    pub fn max_length(&self) -> usize {
        self.positions.saturating_sub(self.padding_id.map_or(0, |id| id.saturating_add(1)))
    }
}
