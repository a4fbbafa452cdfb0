//! An encoder's modules, and where each stands. Every head of the family is listed, since an
//! adapter may bring one that its base lacks.

use super::{Architecture, architecture::Family};
use crate::checkpoint::{Activation, ModuleId, Modules, Shape};

/// What is read off the last layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Head {
    /// Each token's state.
    States,
    /// One vector for the text.
    Pooled,
    /// Labels for the text.
    Sequence,
    /// Labels for each token.
    Token,
    /// Where an answer starts and ends.
    Span,
    /// The vocabulary, at each mask.
    Mask,
}

#[derive(Debug, Clone, Copy)]
pub enum Stage {
    Linear(ModuleId, Activation),
    Norm(ModuleId),
    /// A linear layer whose input is added to its output, through another if their widths differ.
    Residual(ModuleId, Activation, Option<ModuleId>),
    UnitLength,
}

pub struct Block {
    pub qkv: [ModuleId; 3],
    pub attention_output: ModuleId,
    pub attention_norm: ModuleId,
    pub up: ModuleId,
    pub down: ModuleId,
    pub mlp_norm: ModuleId,
}

pub struct Layout {
    pub positions: ModuleId,
    pub token_types: Option<ModuleId>,
    pub embedding_norm: ModuleId,
    pub blocks: Vec<Block>,
    pub heads: Vec<(Head, Vec<Stage>)>,
}

const PREFIXES: [&str; 5] = ["bert.", "distilbert.", "roberta.", "0.auto_model.", "0.model."];
/// In the order of [`Block`].
const BERT_BLOCK: [&str; 8] = [
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
];
const DISTILBERT_BLOCK: [&str; 8] = [
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
];

impl Stage {
    pub fn module(&self) -> Option<ModuleId> {
        match *self {
            Self::Linear(id, _) | Self::Norm(id) | Self::Residual(id, ..) => Some(id),
            Self::UnitLength => None,
        }
    }
}

impl Layout {
    pub(super) fn of(model: &Architecture) -> (Self, Modules) {
        let table = |rows| Shape::Embedding { rows, width: model.hidden };
        let mut modules =
            Modules::new(&PREFIXES, "embeddings.word_embeddings", table(model.vocabulary));
        let mut add =
            |name, shape, has_bias| modules.add(format!("embeddings.{name}"), shape, has_bias);
        let layout = Self {
            positions: add("position_embeddings", table(model.positions), false),
            token_types: (model.token_types > 0)
                .then(|| add("token_type_embeddings", table(model.token_types), false)),
            embedding_norm: add("LayerNorm", Shape::Norm { width: model.hidden }, true),
            blocks: (0..model.layers).map(|index| add_block(&mut modules, model, index)).collect(),
            heads: add_heads(&mut modules, model),
        };
        (layout, modules)
    }

    pub fn stages(&self, head: Head) -> &[Stage] {
        self.heads.iter().find(|(known, _)| *known == head).map_or(&[], |(_, stages)| stages)
    }
}

fn add_block(modules: &mut Modules, model: &Architecture, index: usize) -> Block {
    let (stack, [query, key, value, output, first_norm, up, down, last_norm]) = match model.family {
        Family::DistilBert => ("transformer", DISTILBERT_BLOCK),
        _ => ("encoder", BERT_BLOCK),
    };
    let mut add = |name, shape| modules.add(format!("{stack}.layer.{index}.{name}"), shape, true);
    let (hidden, inner) = (model.hidden, model.intermediate);
    let (square, norm) = (Shape::linear(hidden, hidden), Shape::Norm { width: hidden });
    Block {
        qkv: [query, key, value].map(|name| add(name, square)),
        attention_output: add(output, square),
        attention_norm: add(first_norm, norm),
        up: add(up, Shape::linear(hidden, inner)),
        down: add(down, Shape::linear(inner, hidden)),
        mlp_norm: add(last_norm, norm),
    }
}

fn add_heads(modules: &mut Modules, model: &Architecture) -> Vec<(Head, Vec<Stage>)> {
    use Activation::{Gelu, Identity, Relu, Tanh};
    let hidden = model.hidden;
    let mut add = |path: &str, shape, has_labels| {
        let id = modules.find(path).unwrap_or_else(|| modules.add(path.into(), shape, true));
        (modules.all[id].is_optional, modules.all[id].has_labels) = (true, has_labels);
        id
    };
    let (square, labels) = (Shape::linear(hidden, hidden), Shape::linear(hidden, 1));
    let (inner, activation, last) = match model.family {
        Family::Bert => ("pooler.dense", Tanh, "classifier"),
        Family::DistilBert => ("pre_classifier", Relu, "classifier"),
        Family::Roberta => {
            // No head of this family reads it, but most of its checkpoints hold it.
            add("pooler.dense", square, false);
            ("classifier.dense", Tanh, "classifier.out_proj")
        }
    };
    let sequence = vec![
        Stage::Linear(add(inner, square, false), activation),
        Stage::Linear(add(last, labels, true), Identity),
    ];
    let token = vec![Stage::Linear(add("classifier", labels, true), Identity)];
    let span = vec![Stage::Linear(add("qa_outputs", Shape::linear(hidden, 2), false), Identity)];
    let (inner, activation, norm, last) = match model.family {
        Family::Bert => (
            "cls.predictions.transform.dense",
            model.activation,
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.decoder",
        ),
        Family::DistilBert => {
            ("vocab_transform", model.activation, "vocab_layer_norm", "vocab_projector")
        }
        Family::Roberta => ("lm_head.dense", Gelu, "lm_head.layer_norm", "lm_head.decoder"),
    };
    let scorer = add(last, Shape::linear(hidden, model.vocabulary), false);
    let mask = vec![
        Stage::Linear(add(inner, square, false), activation),
        Stage::Norm(add(norm, Shape::Norm { width: hidden }, false)),
        Stage::Linear(scorer, Identity),
    ];
    (modules.scorer, modules.is_tied) = (scorer, model.is_tied);
    vec![(Head::Sequence, sequence), (Head::Token, token), (Head::Span, span), (Head::Mask, mask)]
}
