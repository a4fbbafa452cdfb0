//! OpenAI's embeddings, and reranking as Cohere, Jina and vLLM have it, or as TEI does.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use berth_core::{
    bail,
    error::Result,
    task::{Answer, Content, Item},
    tensor::Element,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Fields, Heading, image,
    tasks::{Answers, Decoded, Inputs, Purpose, datum_of, each_answer, joined},
    workflow::Datum,
};

/// A query is tokenised for each document.
const MAX_QUERY_COPIES: usize = 128 << 20;

pub(crate) fn usage(answers: &Answers) -> Value {
    let tokens: usize = answers.iter().map(|(_, answer)| answer.tokens).sum();
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}

pub(crate) fn check_copies(query: &str, documents: usize) -> Result<()> {
    if query.len() * documents > MAX_QUERY_COPIES {
        bail!("the query, times the documents, has at most {MAX_QUERY_COPIES} bytes");
    }
    Ok(())
}

/// Also returns whether there are several.
pub(crate) fn texts_or_tokens(fields: &mut Fields, name: &str) -> Result<(Vec<Item>, bool)> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "a string, token ids, {text}, {image}, or a list of one of these is expected"
    )]
    enum Input {
        Text(String),
        Texts(Vec<String>),
        Tokens(Vec<u32>),
        Sequences(Vec<Vec<u32>>),
        Part(Part),
        Parts(Vec<Part>),
    }
    /// As Jina has them.
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Part {
        Text(String),
        Image(String),
        #[serde(untagged)]
        Plain(String),
    }
    let item = |part| match part {
        Part::Text(text) | Part::Plain(text) => Ok(Item::Text(text)),
        Part::Image(text) => image::from_text(text.as_bytes()).map(Item::Media),
    };
    let items: Vec<Item> = match fields.required(name)? {
        Input::Text(text) => vec![Item::Text(text)],
        Input::Texts(texts) => texts.into_iter().map(Item::Text).collect(),
        Input::Tokens(ids) => vec![Item::Tokens(ids)],
        Input::Sequences(all) => all.into_iter().map(Item::Tokens).collect(),
        Input::Part(part) => vec![item(part)?],
        Input::Parts(parts) => parts.into_iter().map(item).collect::<Result<_>>()?,
    };
    let is_list = items.len() > 1;
    Ok((items, is_list))
}

pub fn embeddings(mut fields: Fields) -> Result<Decoded> {
    let (items, is_list) = texts_or_tokens(&mut fields, "input")?;
    let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => bail!("encoding_format is float or base64"),
    };
    let inputs = Inputs::new(items, is_list, fields, Purpose::Embedding)?;
    Ok((inputs, Box::new(move |heading, answers| embedded(heading, answers, is_base64))))
}

fn embedded(heading: &Heading, answers: Answers, is_base64: bool) -> Result<Datum> {
    let spelled = answers.iter().filter(|_| is_base64).map(|(_, answer)| answer.cost());
    heading.memory.charge(spelled.sum::<usize>() / 3 * 4)?;
    let usage = usage(&answers);
    let entry = |(index, (_, answer)): (usize, (_, Answer))| {
        let embedding = match &answer.content {
            Content::Numbers(vector) if is_base64 => {
                Datum::json(STANDARD.encode(vector.tensors[0].data()))
            }
            _ => datum_of(answer),
        };
        Datum::object([
            ("object", Datum::json("embedding")),
            ("index", Datum::json(index)),
            ("embedding", embedding),
        ])
    };
    Ok(Datum::object([
        ("object", Datum::json("list")),
        ("model", Datum::json(&heading.model[..])),
        ("usage", Datum::json(usage)),
        ("data", Datum::List(answers.into_iter().enumerate().map(entry).collect())),
    ]))
}

pub fn rerank(mut fields: Fields) -> Result<Decoded> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "each is a string, or an object with text")]
    enum Document {
        Text(String),
        Object { text: String },
    }
    let query: Arc<str> = fields.required::<String>("query")?.into();
    let is_tei = fields.has("texts");
    let documents = fields.required::<Vec<Document>>(if is_tei { "texts" } else { "documents" })?;
    let text_of = |(Document::Text(text) | Document::Object { text })| text;
    let documents: Vec<String> = documents.into_iter().map(text_of).collect();
    check_copies(&query, documents.len())?;
    let items =
        documents.iter().map(|document| Item::Pair(query.clone(), document[..].into())).collect();
    let has_text = if is_tei {
        fields.flag("return_text")?
    } else {
        fields.switch("return_documents", true)?
    };
    // vLLM's clients send zero for all.
    let top = fields.take::<usize>("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let ranking = Ranking { documents: has_text.then_some(documents), top, is_tei };
    let inputs = Inputs::new(items, true, fields, Purpose::Ranking)?;
    Ok((inputs, Box::new(|heading, answers| ranking.reply(heading, answers))))
}

struct Ranking {
    documents: Option<Vec<String>>,
    top: usize,
    is_tei: bool,
}

impl Ranking {
    fn reply(self, heading: &Heading, answers: Answers) -> Result<Datum> {
        let usage = usage(&answers);
        let all = joined(&answers, &heading.memory)?;
        let scores = Vec::from_iter(
            all.iter().flat_map(|all| all.tensors[0].elements()).map(Element::as_f64),
        );
        let mut ranked = Vec::from_iter(each_answer(answers).into_iter().enumerate());
        ranked.sort_by(|(a, _), (b, _)| scores[*b].total_cmp(&scores[*a]));
        ranked.truncate(self.top);
        let result = |(index, score): (usize, Datum)| {
            let key = if self.is_tei { "score" } else { "relevance_score" };
            let document = self.documents.as_ref().map(|all| {
                if self.is_tei {
                    ("text", Datum::json(&all[index][..]))
                } else {
                    ("document", Datum::json(json!({"text": all[index]})))
                }
            });
            Datum::object([("index", Datum::json(index)), (key, score)].into_iter().chain(document))
        };
        let results = Datum::List(ranked.into_iter().map(result).collect());
        if self.is_tei {
            return Ok(results);
        }
        Ok(Datum::object([
            ("id", Datum::json(&heading.id[..])),
            ("model", Datum::json(&heading.model[..])),
            ("usage", Datum::json(usage)),
            ("results", results),
        ]))
    }
}
