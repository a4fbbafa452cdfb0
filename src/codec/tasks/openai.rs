//! OpenAI's embeddings, and reranking as Cohere, Jina and vLLM have it, or as TEI does.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answers, Exchange, Purpose, Reply, finish, joined, write_answer};
use crate::{
    codec::{Fields, Heading, Whole, write::Writer},
    error::{Error, Result},
    task::{Content, Item},
};

/// A query is copied for each document.
const MAX_QUERY_COPIES: usize = 128 << 20;

fn usage(answers: &Answers) -> Value {
    let tokens: usize = answers.iter().map(|(_, answer)| answer.tokens).sum();
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}

pub fn embeddings(mut fields: Fields) -> Result<Exchange> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a string, token ids, or a list of either is expected")]
    enum Input {
        Text(String),
        Texts(Vec<String>),
        Tokens(Vec<u32>),
        Sequences(Vec<Vec<u32>>),
    }
    let items: Vec<Item> = match fields.required("input")? {
        Input::Text(text) => vec![Item::Text(text)],
        Input::Texts(texts) => texts.into_iter().map(Item::Text).collect(),
        Input::Tokens(ids) => vec![Item::Tokens(ids)],
        Input::Sequences(all) => all.into_iter().map(Item::Tokens).collect(),
    };
    let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(Error::bad_input("encoding_format is float or base64")),
    };
    let is_list = items.len() > 1;
    Exchange::new(items, is_list, fields, Purpose::Embedding, Embeddings { is_base64 })
}

struct Embeddings {
    is_base64: bool,
}

impl Reply for Embeddings {
    fn whole(&self, heading: &Heading, answers: Answers) -> Result<(Whole, u64)> {
        let mut writer = Writer::default();
        writer.text(&format!(
            r#"{{"object":"list","model":{},"usage":{},"data":"#,
            json!(heading.model),
            usage(&answers)
        ));
        writer.array(answers.iter().enumerate(), |writer, (index, (_, answer))| {
            writer.text(&format!(r#"{{"object":"embedding","index":{index},"embedding":"#));
            match &answer.content {
                Content::Numbers(vector) if self.is_base64 => {
                    writer.string(&STANDARD.encode(vector.tensors[0].data()))
                }
                _ => write_answer(writer, answer),
            }
            writer.text("}");
        });
        writer.text("}");
        Ok(finish(writer))
    }
}

pub fn rerank(mut fields: Fields) -> Result<Exchange> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "each is a string, or an object with text")]
    enum Document {
        Text(String),
        Object { text: String },
    }
    let (query, is_tei) = (fields.required::<String>("query")?, fields.has("texts"));
    let documents = fields.required::<Vec<Document>>(if is_tei { "texts" } else { "documents" })?;
    let documents: Vec<String> = documents
        .into_iter()
        .map(|(Document::Text(text) | Document::Object { text })| text)
        .collect();
    if query.len() * documents.len() > MAX_QUERY_COPIES {
        return Err(Error::bad_input(format!(
            "the query, times the documents, has at most {MAX_QUERY_COPIES} bytes"
        )));
    }
    let items =
        documents.iter().map(|document| Item::Pair(query.clone(), document.clone())).collect();
    let has_text = if is_tei {
        fields.flag("return_text")?
    } else {
        fields.switch("return_documents", true)?
    };
    // vLLM's clients send zero for all.
    let top = fields.take::<usize>("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    Exchange::new(
        items,
        true,
        fields,
        Purpose::Ranking,
        Ranked { documents: has_text.then_some(documents), top, is_tei },
    )
}

struct Ranked {
    documents: Option<Vec<String>>,
    top: usize,
    is_tei: bool,
}

impl Reply for Ranked {
    fn whole(&self, heading: &Heading, answers: Answers) -> Result<(Whole, u64)> {
        let scores = joined(&answers);
        let mut ranked: Vec<(usize, f64)> = scores
            .iter()
            .flat_map(|all| all.tensors[0].elements())
            .map(|score| score.as_f64())
            .enumerate()
            .collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ranked.truncate(self.top);
        let result = |&(index, score): &(usize, f64)| match (
            self.is_tei,
            self.documents.as_ref().map(|all| &all[index]),
        ) {
            (true, None) => json!({"index": index, "score": score}),
            (true, Some(text)) => json!({"index": index, "score": score, "text": text}),
            (false, None) => json!({"index": index, "relevance_score": score}),
            (false, Some(text)) => {
                json!({"index": index, "relevance_score": score, "document": {"text": text}})
            }
        };
        let results: Value = ranked.iter().map(result).collect();
        let reply = match self.is_tei {
            true => results,
            false => {
                json!({"id": heading.id, "model": heading.model, "usage": usage(&answers), "results": results})
            }
        };
        Ok((reply.into(), ranked.iter().filter(|(_, score)| !score.is_finite()).count() as u64))
    }
}
