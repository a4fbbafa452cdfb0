//! The parts of an HTTP request and reply that several dialects share.

use actix_web::{HttpRequest, HttpResponse, HttpResponseBuilder, web};
use serde_json::{Value, json};

use crate::error::{Error, Result};

pub const JSON_LENGTH: &str = "inference-header-content-length";

/// A header's value, unless it is empty or not text.
pub fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
}

/// A name in the path. The router leaves these three characters encoded.
pub fn in_path(request: &HttpRequest, key: &str) -> Option<String> {
    let name = request.match_info().get(key)?;
    Some(match name.contains('%') {
        true => name
            .replace("%2F", "/")
            .replace("%2f", "/")
            .replace("%2B", "+")
            .replace("%2b", "+")
            .replace("%25", "%"),
        false => name.to_owned(),
    })
}

pub fn name_in_path(request: &HttpRequest) -> String {
    in_path(request, "name").unwrap_or_default()
}

/// One page of a listing, as SageMaker asks for it. `list` gives up to a number of named items that
/// come after a name.
pub fn page(
    request: &HttpRequest,
    key: &str,
    list: impl FnOnce(&str, usize) -> Vec<(String, Value)>,
) -> Result<HttpResponse> {
    const PAGE_SIZE: usize = 100;
    let query = query(request);
    let given = |name| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
    let limit = given("limit")
        .map_or(Some(PAGE_SIZE), |limit| limit.parse().ok().filter(|&limit| limit > 0));
    let limit = limit.ok_or_else(|| Error::bad_input("limit is a whole number above zero"))?;
    let items = list(given("next_page_token").unwrap_or_default(), limit.saturating_add(1));
    let token = (items.len() > limit).then(|| items[limit - 1].0.clone());
    let mut reply =
        json!({key: items.into_iter().take(limit).map(|(_, item)| item).collect::<Value>()});
    token.into_iter().for_each(|token| reply["nextPageToken"] = token.into());
    Ok(HttpResponse::Ok().json(reply))
}

pub fn query(request: &HttpRequest) -> Vec<(String, String)> {
    web::Query::from_query(request.query_string())
        .map_or_else(|_| Vec::new(), web::Query::into_inner)
}

/// JSON, or JSON of this length with binary tensors after it.
pub fn with_body(
    mut response: HttpResponseBuilder,
    body: Vec<u8>,
    json_length: Option<usize>,
) -> HttpResponse {
    match json_length {
        Some(length) => {
            response.content_type("application/octet-stream").insert_header((JSON_LENGTH, length))
        }
        None => response.content_type("application/json"),
    };
    response.body(body)
}
