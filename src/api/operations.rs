//! Routes for those who run the server.

use actix_web::{HttpResponse, web};

use super::{Shared, route};

pub fn routes(config: &mut web::ServiceConfig) {
    config.service(route(["/metrics"]).get(metrics));
}

async fn metrics(state: Shared) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(state.metrics.render())
}
