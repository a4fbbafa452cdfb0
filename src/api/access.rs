//! The headers that every protocol reads and writes: a request's id, its key and its adapter.

use std::{borrow::Cow, sync::Arc};

use berth_core::error::{Error, Kind, Result};
use berth_serve::{App, MAX_ID_LENGTH, RequestContext};
use subtle::ConstantTimeEq;

const INFERENCE_ID: &str = "x-amzn-sagemaker-inference-id";
const REQUEST_ID: &str = "x-request-id";
pub const TARGET_MODEL: &str = "x-amzn-sagemaker-target-model";
pub const ADAPTER: &str = berth_codec::ADAPTER_HEADER;

/// `None` if it is empty.
pub fn header_text(value: &[u8]) -> Option<Cow<'_, str>> {
    Some(String::from_utf8_lossy(value.trim_ascii())).filter(|text| !text.is_empty())
}

pub fn begin<'a>(
    app: &Arc<App>,
    protocol: &'static str,
    header: impl Fn(&str) -> Option<&'a [u8]>,
) -> Arc<RequestContext> {
    let given = [INFERENCE_ID, REQUEST_ID].into_iter().find_map(|name| header_text(header(name)?));
    let id = match given.filter(|id| id.is_ascii()) {
        Some(id) => id[..id.len().min(MAX_ID_LENGTH)].to_owned(),
        None => format!("{:016x}", fastrand::u64(..)),
    };
    RequestContext::new(app, protocol, id)
}

pub fn check_key<'a>(app: &App, header: impl Fn(&str) -> Option<&'a [u8]>) -> Result<()> {
    let Some(key) = &app.settings.api_key else { return Ok(()) };
    let authorization =
        header("authorization").and_then(|value| value.trim_ascii().split_at_checked(7));
    let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    // Anthropic's clients send the second.
    let mut given = [bearer.map(|(_, token)| token), header("x-api-key")].into_iter().flatten();
    if given.any(|token| token.trim_ascii().ct_eq(key.as_bytes()).into()) {
        return Ok(());
    }
    Err(Error::new(Kind::Unauthenticated, "send the API key as Authorization: Bearer KEY"))
}

pub fn reply_headers(
    context: &RequestContext,
    is_answered: bool,
) -> impl Iterator<Item = (&'static str, String)> {
    let adapters = Some(context.answered_by()).filter(|names| is_answered && !names.is_empty());
    [(REQUEST_ID, context.id.clone())]
        .into_iter()
        .chain(adapters.map(|names| ("berth-adapter", names)))
}
