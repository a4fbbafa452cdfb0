//! The status page, and the data that it asks for.

use actix_web::http::{Method, header::HeaderValue};
use berth_core::{bad_input, error::Result};
use berth_serve::example::Example;
use serde_json::json;

use crate::{
    access,
    http::{About, Incoming, OTHER, Outgoing, Protocol, Routes, about, json_reply},
};

const PAGE: &str = concat!(
    include_str!("page.html"),
    "<style>",
    include_str!("page.css"),
    "</style><script>",
    include_str!("page.js"),
    "</script>"
);
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'";
/// A larger one is no use in a box.
const LARGEST_EXAMPLE: usize = 64 << 10;

/// The page checks the key itself.
const PROTOCOL: Protocol =
    Protocol { owns: |_, path| path == "/status", is_health: |_| true, ..OTHER };

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let guarded = About { checks_key: true, ..about("What is running, as a page", "Text") };
    routes.at(["/status"]).on(Method::GET, page, guarded);
    routes.at(["/status.json"]).on(Method::GET, data, about("The page's data", "Document"));
    let about = about("A request that a model answers", "Document");
    routes.at(["/status/examples/{name}"]).on(Method::GET, example, about);
}

/// A browser cannot send a key with its first request. The page holds no data, so it is the body of
/// the refusal too, and asks for the key.
async fn page(request: Incoming) -> Result<Outgoing> {
    let header = |name: &str| request.http.headers().get(name).map(HeaderValue::as_bytes);
    let mut reply = Outgoing::new("text/html; charset=utf-8", Vec::from(PAGE))
        .header("content-security-policy", POLICY);
    if let Err(error) = access::check_key(request.app(), header) {
        reply = reply.header("www-authenticate", "Bearer");
        reply.status = error.status();
    }
    Ok(reply)
}

async fn data(request: Incoming) -> Result<Outgoing> {
    Ok(Outgoing::json(request.app().status()).header("cache-control", "no-store"))
}

async fn example(request: Incoming) -> Result<Outgoing> {
    let registry = &request.app().registry;
    let model = registry.get(&request.name(), None)?;
    let found = request
        .context
        .within_longest(async { Ok(model.example(registry.is_default(&model)).await) });
    let Example { path, content } =
        found.await?.ok_or_else(|| bad_input!("no request that it answers is known"))?;
    let body = content.into_body();
    let text = std::str::from_utf8(&body.bytes).ok().filter(|text| text.len() <= LARGEST_EXAMPLE);
    json_reply(json!({"path": path, "content_type": body.content_type, "body": text}))
}
