//! Routes for those who run the server, and for those who write its clients.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, http::Method};
use utoipa_swagger_ui::Config;

use super::{
    Shared, all_routes, no_route, openapi,
    routes::{Routes, about},
};
use crate::error::Result;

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

pub fn routes(routes: &mut Routes) {
    routes.at(["/metrics"]).on(Method::GET, metrics, about("Prometheus metrics", "Text"));
    routes.at(["/openapi.json"]).on(Method::GET, document, about("This document", "Document"));
    routes.at(["/docs"]).on(Method::GET, docs, about("This document as a page", "Text"));
    routes.at(["/docs/{file}"]).on(
        Method::GET,
        docs_file,
        about("The page's script and style", "Text"),
    );
}

async fn metrics(state: Shared) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(state.metrics.render())
}

async fn document(state: Shared) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(openapi::document(&all_routes(), &state)?))
}

async fn docs() -> HttpResponse {
    HttpResponse::Ok().content_type("text/html; charset=utf-8").body(DOCS_PAGE)
}

async fn docs_file(http: HttpRequest) -> Result<HttpResponse> {
    let name = Some(http.match_info().query("file"))
        .filter(|name| DOCS_PAGE.contains(&format!("\"docs/{name}\"")));
    let file =
        name.and_then(|name| utoipa_swagger_ui::serve(name, Arc::new(Config::default())).ok()?);
    let Some(file) = file else { return no_route(http).await };
    let mut response = HttpResponse::Ok();
    if file.gzpipped {
        response.insert_header(("content-encoding", "gzip"));
    }
    Ok(response.content_type(file.content_type).body(file.bytes.into_owned()))
}
