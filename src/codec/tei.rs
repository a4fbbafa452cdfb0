//! Text Embeddings Inference's own routes.

use berth_core::{
    bad_input,
    error::Result,
    scores::{sigmoid, softmax},
    task::{Item, Task},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Fields, Heading,
    openai::tasks as openai,
    tasks::{Answers, Decoded, Inputs, Purpose, each_answer, item_of, labels},
    workflow::Datum,
};

/// `POST /`, which does what the model is for.
pub fn root(fields: Fields, task: Option<Task>) -> Result<Decoded> {
    match task {
        _ if fields.has("query") => rerank(fields),
        Some(Task::TextClassification | Task::Ranking) => predict(fields),
        _ => embed_as(fields, Purpose::AnyEmbedding),
    }
}

pub fn embed(fields: Fields) -> Result<Decoded> {
    embed_as(fields, Purpose::Embedding)
}

pub fn embed_sparse(fields: Fields) -> Result<Decoded> {
    embed_as(fields, Purpose::SparseEmbedding)
}

fn embed_as(mut fields: Fields, purpose: Purpose) -> Result<Decoded> {
    fields.open("parameters")?;
    let (items, is_list) = openai::texts_or_tokens(&mut fields, "inputs")?;
    fields.set_default("normalize", true);
    let inputs = Inputs::new(items, is_list, fields, purpose)?;
    Ok((inputs, Box::new(|_, answers| Ok(Datum::List(each_answer(answers))))))
}

/// A body with `documents`, in place of `texts`, is vLLM's.
pub fn rerank(mut fields: Fields) -> Result<Decoded> {
    if fields.has("texts") {
        fields.set_default("raw_scores", false);
    }
    openai::rerank(fields)
}

pub fn predict(mut fields: Fields) -> Result<Decoded> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a string, a pair, or a list of lists of one or two is expected")]
    enum Input {
        Text(String),
        Pair(Vec<String>),
        Batch(Vec<Vec<String>>),
    }
    fields.open("parameters")?;
    let (texts, is_list) = match fields.required("inputs")? {
        Input::Text(text) => (vec![vec![text]], false),
        Input::Pair(texts) => (vec![texts], false),
        Input::Batch(all) => (all, true),
    };
    let items: Option<Vec<Item>> = texts.into_iter().map(item_of).collect();
    let items = items.ok_or_else(|| {
        bad_input!("an input is one text or two; write several inputs as [[\"a\"], [\"b\"]]")
    })?;
    let is_raw = fields.flag("raw_scores")?;
    labels::ask_for_all(&mut fields, true)?;
    let reply = move |_: &Heading, answers: Answers| {
        let mut all = Vec::from_iter(answers.iter().map(|(_, answer)| {
            let (names, logits) = labels::scores_in(answer);
            Datum::json(ranked(&names, logits, is_raw))
        }));
        Ok(if is_list { Datum::List(all) } else { all.swap_remove(0) })
    };
    Ok((Inputs::new(items, is_list, fields, Purpose::Classification)?, Box::new(reply)))
}

/// TEI goes by the number of labels, whatever the checkpoint's `problem_type`.
fn ranked(names: &[&str], logits: Vec<f32>, is_raw: bool) -> Value {
    let scores = match logits[..] {
        _ if is_raw => logits,
        [sole] => vec![sigmoid(sole)],
        _ => softmax(&logits),
    };
    let mut entries = Vec::from_iter(names.iter().zip(scores));
    entries.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    entries.into_iter().map(|(label, score)| json!({"score": score, "label": label})).collect()
}
