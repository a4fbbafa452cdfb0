//! OpenAI's batch files, whose lines are whole requests and whole responses.

use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed, quoted},
};
use serde_json::{Value, json};

use super::errors;
use super::{generation, responses, tasks};
use crate::{Fields, json_text::parse};

pub const ID: &str = "custom_id";

type Generate = fn(Fields) -> Result<crate::generation::Decoded>;
type Perform = fn(Fields) -> Result<crate::tasks::Decoded>;

#[derive(Clone, Copy)]
pub enum Decoder {
    Generate(Generate),
    Perform(Perform),
}

const ROUTES: [(&str, Decoder); 5] = [
    ("/v1/chat/completions", Decoder::Generate(generation::chat)),
    ("/v1/completions", Decoder::Generate(generation::completion)),
    ("/v1/responses", Decoder::Generate(responses::decode)),
    ("/v1/embeddings", Decoder::Perform(tasks::embeddings)),
    ("/v1/rerank", Decoder::Perform(tasks::rerank)),
];

#[derive(Clone)]
pub struct Request {
    pub url: &'static str,
    pub decoder: Decoder,
    pub body: String,
}

/// From a line's entries, whose values are still text.
pub fn is_request(entries: &[(String, &str)]) -> bool {
    [ID, "url", "body"].iter().all(|key| entries.iter().any(|(name, _)| name == key))
}

pub fn read(entries: &[(String, &str)]) -> Result<Request> {
    let field = |key: &str| {
        let found = entries.iter().find(|(name, _)| name == key);
        found.map(|(_, value)| *value).ok_or_else(|| bad_input!("{key} is missing"))
    };
    field(ID)?;
    if field("method").is_ok_and(|method| !method.eq_ignore_ascii_case("\"POST\"")) {
        bail!("method must be POST");
    }
    let given: String = parse(field("url")?)?;
    // Azure leaves the version out.
    let route = ROUTES.iter().find(|(url, _)| *url == given || url[3..] == given);
    let Some(&(url, decoder)) = route else {
        bail!("the url {} is not among {}", quoted(&given), listed(ROUTES.map(|(url, _)| url)));
    };
    Ok(Request { url, decoder, body: field("body")?.to_owned() })
}

/// `custom_id` and a good `outcome` are JSON. `id` is the line's own.
pub fn write(id: &str, custom_id: &str, outcome: Result<&[u8], &Error>, line: &mut Vec<u8>) {
    let (status, body, error) = match outcome {
        Ok(body) => (200, body.to_vec(), Value::Null),
        Err(error) => {
            let status = error.status();
            let kind = errors::type_of(status);
            let message = error.to_string();
            let body =
                json!({"error": {"message": message, "type": kind, "param": null, "code": null}});
            (status, body.to_string().into_bytes(), json!({"code": kind, "message": message}))
        }
    };
    let own = json!(format!("batch_req_{id}"));
    let id = json!(id);
    let response = format!(r#""response":{{"status_code":{status},"request_id":{id},"body":"#);
    line.extend(format!(r#"{{"id":{own},"{ID}":{custom_id},{response}"#).into_bytes());
    line.extend(body);
    line.extend(format!(r#"}},"error":{error}}}"#).into_bytes());
}
