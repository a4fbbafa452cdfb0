//! BERT, and the parts of it that other families start from.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    sizes::{SizeKeys, Sizes},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Modules, Norm},
    spec::{Branch, Head, HeadSpec, InputSpec, MlpSpec, ModelSpec, Norms, Stage, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "bert",
    class: "Bert",
    tokenizer: Style::Usually(Class::Bert),
    describe: |config| Ok(Bert::read(config, &SizeKeys::BERT)?.spec(&NAMES)),
};

const PREFIXES: &[&str] = &[
    "bert.",
    "deberta.",
    "distilbert.",
    "gte.",
    "mpnet.",
    "new.",
    "nomic_bert.",
    "roberta.",
    "0.auto_model.",
    "0.model.",
];

/// Where a family of this kind keeps its modules.
pub struct Names {
    pub layers: &'static str,
    pub qkv: [&'static str; 3],
    /// A branch's last linear layer, and its norm.
    pub attention_output: [&'static str; 2],
    pub mlp_input: &'static str,
    pub mlp_output: [&'static str; 2],
    /// A linear layer, its activation, and the classifier after them.
    pub sequence_head: (&'static str, Activation, &'static str),
    /// A linear layer, a norm, and the layer that scores the vocabulary.
    pub mask_head: [&'static str; 3],
}

pub const NAMES: Names = Names {
    layers: "encoder.layer",
    qkv: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: ["attention.output.dense", "attention.output.LayerNorm"],
    mlp_input: "intermediate.dense",
    mlp_output: ["output.dense", "output.LayerNorm"],
    sequence_head: ("pooler.dense", Activation::Tanh, "classifier"),
    mask_head: [
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
    ],
};

pub struct Bert {
    pub sizes: Sizes,
    pub norm: Norm,
    pub activation: Activation,
    pub mask_activation: Activation,
    /// How many kinds of segment it tells apart.
    pub token_types: Option<usize>,
    /// Whether each position has an embedding.
    pub has_positions: bool,
    pub is_tied: bool,
}

impl Bert {
    pub fn read(config: &JsonFile, keys: &SizeKeys) -> Result<Self> {
        config.refuse_other("position_embedding_type", "absolute".to_owned())?;
        let activation = Activation::read(config, "hidden_act", Activation::Gelu)?;
        let config = &config.with_defaults(json!({"max_position_embeddings": 512}));
        let has_types = config.or("type_vocab_size", 2_usize)? != 0;
        Ok(Self {
            sizes: Sizes::read(config, keys)?,
            norm: Norm::Layer(config.epsilon_or("layer_norm_eps", 1e-12)?),
            activation,
            mask_activation: activation,
            token_types: has_types.then(|| config.size_or("type_vocab_size", 2)).transpose()?,
            has_positions: true,
            is_tied: config.or("tie_word_embeddings", true)?,
        })
    }

    pub fn spec(&self, names: &Names) -> ModelSpec {
        self.spec_with(names, |modules, index| self.block(modules, names, index))
    }

    /// With its embeddings and its heads, around other blocks.
    pub fn spec_with(
        &self,
        names: &Names,
        block: impl Fn(&mut Modules, usize) -> Vec<Branch>,
    ) -> ModelSpec {
        let Sizes { vocabulary, hidden, layers, positions, .. } = self.sizes;
        let mut modules = Modules::new(PREFIXES, "embeddings.word_embeddings", vocabulary, hidden);
        let mut tables = modules.under("embeddings.");
        let input = InputSpec {
            positions: self
                .has_positions
                .then(|| tables.embedding("position_embeddings", positions, hidden)),
            token_types: self
                .token_types
                .map(|rows| tables.embedding("token_type_embeddings", rows, hidden)),
            norm: Some(tables.norm("LayerNorm", hidden, self.norm, true)),
            ..InputSpec::default()
        };
        let blocks = (0..layers).map(|index| block(&mut modules, index)).collect();
        let heads = self.heads(&mut modules, names);
        let mut spec = ModelSpec { heads, ..ModelSpec::new(modules, blocks, positions) };
        spec.stack.input = input;
        spec
    }

    fn block(&self, modules: &mut Modules, names: &Names, index: usize) -> Vec<Branch> {
        let Sizes { hidden, intermediate, .. } = self.sizes;
        let mut layer = modules.under(format!("{}.{index}.", names.layers));
        let qkv = layer.separate(&names.qkv.map(|name| (name, hidden)), hidden, true);
        let output = layer.linear(names.attention_output[0], hidden, hidden, true);
        let norm = layer.norm(names.attention_output[1], hidden, self.norm, true);
        let attention = self.sizes.attention(qkv, output, Window::ALL);
        let input = layer.separate(&[(names.mlp_input, intermediate)], hidden, true);
        let output = layer.linear(names.mlp_output[0], intermediate, hidden, true);
        let mlp_norm = layer.norm(names.mlp_output[1], hidden, self.norm, true);
        vec![
            Branch::new(Norms::post(norm), attention),
            Branch::new(Norms::post(mlp_norm), MlpSpec::new(input, self.activation, output)),
        ]
    }

    fn heads(&self, modules: &mut Modules, names: &Names) -> Vec<HeadSpec> {
        let Sizes { vocabulary, hidden, .. } = self.sizes;
        let last = |module| Stage::Linear(module, Activation::Identity);
        let mut head = modules.optional();
        let (dense, activation, classifier) = names.sequence_head;
        let sequence = vec![
            Stage::Linear(head.linear(dense, hidden, hidden, true), activation),
            last(head.classifier(classifier, hidden, true)),
        ];
        let token = vec![last(head.classifier("classifier", hidden, true))];
        let span = vec![last(head.linear("qa_outputs", hidden, 2, true))];
        let [dense, norm, lm_head] = names.mask_head;
        let lm_head = head.linear(lm_head, hidden, vocabulary, true);
        let mask = vec![
            Stage::Linear(head.linear(dense, hidden, hidden, true), self.mask_activation),
            Stage::Norm(head.norm(norm, hidden, self.norm, true)),
            last(lm_head),
        ];
        modules.set_lm_head(lm_head, self.is_tied);
        vec![
            HeadSpec::new(Head::Sequence, sequence),
            HeadSpec::new(Head::Token, token),
            HeadSpec::new(Head::Span, span),
            HeadSpec::new(Head::Mask, mask),
        ]
    }
}
