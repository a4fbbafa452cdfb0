//! vLLM's routes beyond OpenAI's: tokenising, scoring and classifying.

use std::sync::Arc;

use berth_core::{
    bad_input, bail,
    error::Result,
    generation::Prompt,
    task::{Answer, Content, Item, Task},
    tensor::Element,
};
use serde_json::{Value, json};

use crate::{
    Fields, Heading,
    generation::chat,
    openai::tasks::{check_copies, texts_or_tokens, usage},
    tasks::{Answers, Decoded, Inputs, Purpose, labels},
    workflow::Datum,
};

pub struct Tokenize {
    pub prompt: Prompt,
    pub adds_special_tokens: Option<bool>,
    pub wants_strings: bool,
}

pub fn tokenize(mut fields: Fields) -> Result<Tokenize> {
    let adds_special_tokens = fields.take("add_special_tokens")?;
    let wants_strings = fields.flag("return_token_strs")?;
    let prompt = match fields.take("prompt")? {
        Some(text) => Prompt::Text(text),
        None if fields.has("messages") => chat::read(&mut fields)?.0,
        None => bail!("the body needs prompt or messages"),
    };
    fields.finish()?;
    Ok(Tokenize { prompt, adds_special_tokens, wants_strings })
}

pub fn detokenize(mut fields: Fields) -> Result<Vec<u32>> {
    let ids = fields.required("tokens")?;
    fields.finish().map(|()| ids)
}

fn listing(heading: &Heading, answers: &Answers, data: Value) -> Datum {
    Datum::json(json!({
        "id": heading.id, "object": "list", "created": heading.created, "model": heading.model,
        "data": data, "usage": usage(answers),
    }))
}

fn numbers(answer: &Answer) -> Vec<f64> {
    let Content::Numbers(response) = &answer.content else { return Vec::new() };
    response.tensors[0].elements().map(Element::as_f64).collect()
}

fn texts_under(fields: &mut Fields, names: [&str; 4]) -> Result<Vec<String>> {
    let name = names.into_iter().find(|name| fields.has(name));
    let texts = fields.list(name.ok_or_else(|| bad_input!("{} is missing", names[0]))?)?;
    if texts.is_empty() { Err(bad_input!("{} is empty", names[0])) } else { Ok(texts) }
}

/// A cross-encoder scores each pair, and an embedder gives the cosine of its two vectors.
pub fn score(mut fields: Fields, task: Option<Task>) -> Result<Decoded> {
    let queries = texts_under(&mut fields, ["queries", "text_1", "data_1", "query"])?;
    let documents = texts_under(&mut fields, ["documents", "text_2", "data_2", "items"])?;
    let query_count = queries.len();
    if query_count != 1 && query_count != documents.len() {
        bail!(
            "there are {query_count} queries for {} documents; send one, or one each",
            documents.len()
        );
    }
    let embeds = matches!(task, Some(Task::SentenceEmbedding | Task::FeatureExtraction));
    let reply = move |heading: &Heading, answers: Answers| {
        let all = Vec::from_iter(answers.iter().map(|(_, answer)| numbers(answer)));
        let (queries, documents) = all.split_at(if embeds { query_count } else { 0 });
        let entry = |(index, own): (usize, &Vec<f64>)| {
            let score = match queries.get(index % query_count) {
                Some(query) => query.iter().zip(own).map(|(a, b)| a * b).sum(),
                None => own[0],
            };
            json!({"index": index, "object": "score", "score": score})
        };
        Ok(listing(heading, &answers, documents.iter().enumerate().map(entry).collect()))
    };
    let inputs = if embeds {
        fields.add(json!({"normalize": true}))?;
        let items = queries.into_iter().chain(documents).map(Item::Text).collect();
        Inputs::new(items, true, fields, Purpose::Embedding)?
    } else {
        check_copies(&queries[0], documents.len() / query_count)?;
        let queries = Vec::from_iter(queries.into_iter().map(Arc::<str>::from));
        let pairs = queries.into_iter().cycle().zip(documents);
        let items = pairs.map(|(query, document)| Item::Pair(query, document.into())).collect();
        Inputs::new(items, true, fields, Purpose::Ranking)?
    };
    Ok((inputs, Box::new(reply)))
}

pub fn classify(mut fields: Fields) -> Result<Decoded> {
    let (items, is_list) = texts_or_tokens(&mut fields, "input")?;
    let as_logits = !fields.switch("use_activation", true)?;
    labels::ask_for_all(&mut fields, as_logits)?;
    let reply = |heading: &Heading, answers: Answers| {
        let entry = |(index, (_, answer)): (usize, &(Task, Answer))| {
            let (names, scores) = labels::scores_in(answer);
            let label = names.get(labels::best(&scores));
            json!({"index": index, "label": label, "probs": scores, "num_classes": scores.len()})
        };
        Ok(listing(heading, &answers, answers.iter().enumerate().map(entry).collect()))
    };
    Ok((Inputs::new(items, is_list, fields, Purpose::Classification)?, Box::new(reply)))
}
