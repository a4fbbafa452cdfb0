//! Routes for those who run the server, and for those who write its clients.

use std::{rc::Rc, sync::Arc};

use actix_web::http::Method;
use berth_core::error::Result;
use utoipa_swagger_ui::Config;

use crate::http::{Incoming, Outgoing, Routes, about, gate::no_route, json_reply, openapi};

/// Every address is relative, so that it works behind a proxy that adds a prefix.
const DOCS_PAGE: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<title>berth</title>
<link rel="stylesheet" href="docs/swagger-ui.css">
<link rel="icon" href="docs/favicon-32x32.png">
<div id="page"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: '#page', validatorUrl: null})</script>
</html>
"#;

pub fn metrics_route(routes: &mut Routes) {
    routes.at(["/metrics"]).on(Method::GET, metrics, about("Prometheus metrics", "Text"));
}

pub fn routes(routes: &mut Routes) {
    metrics_route(routes);
    routes.at(["/openapi.json"]).on(Method::GET, document, about("This document", "Document"));
    routes.at(["/docs"]).on(Method::GET, docs, about("This document as a page", "Text"));
    let files = about("The page's script and style", "Text");
    routes.at(["/docs/{file}"]).on(Method::GET, docs_file, files);
}

async fn metrics(request: Incoming) -> Result<Outgoing> {
    let media_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(Outgoing::new(media_type, request.app().render_metrics().into_bytes()))
}

async fn document(request: Incoming) -> Result<Outgoing> {
    let routes = request.http.app_data::<Rc<Routes>>().ok_or_else(|| no_route(&request))?;
    json_reply(openapi::document(routes, request.app())?)
}

async fn docs(_: Incoming) -> Result<Outgoing> {
    Ok(Outgoing::new("text/html; charset=utf-8", Vec::from(DOCS_PAGE)))
}

async fn docs_file(request: Incoming) -> Result<Outgoing> {
    let name =
        request.in_path("file").filter(|name| DOCS_PAGE.contains(&format!("\"docs/{name}\"")));
    let file =
        name.and_then(|name| utoipa_swagger_ui::serve(&name, Arc::new(Config::default())).ok()?);
    let file = file.ok_or_else(|| no_route(&request))?;
    let reply = Outgoing::whole(file.bytes.into_owned()).header("content-type", file.content_type);
    Ok(if file.gzpipped { reply.header("content-encoding", "gzip") } else { reply })
}
