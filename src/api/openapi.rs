//! The OpenAPI document. Its paths come from the router's own table, and `openapi.json` holds the
//! shapes of the bodies.

use serde_json::{Value, json};

use super::{
    State,
    errors::Protocol,
    gate,
    routes::{About, Routes},
    v2,
};
use crate::{codec, error::Result};

pub fn document(routes: &Routes, state: &State) -> Result<Value> {
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {"title": v2::SERVER_NAME, "version": v2::VERSION, "description": env!("CARGO_PKG_DESCRIPTION")},
        "paths": {},
        "components": codec::parse_json::<Value>(include_str!("openapi.json"))?,
    });
    let example_model = state.registry.names().into_iter().next();
    for place in &routes.places {
        for path in &place.paths {
            for (method, about, _) in &place.operations {
                let mut operation = operation(path, about, example_model.as_deref());
                operation["tags"] = json!([place.section]);
                if state.settings.api_key.is_some() && !gate::is_health(path) {
                    operation["security"] = json!([{"ApiKey": []}]);
                }
                document["paths"][path][method.as_str().to_lowercase()] = operation;
            }
        }
    }
    Ok(document)
}

fn reference(kind: &str, name: &str) -> Value {
    json!({"$ref": format!("#/components/{kind}/{name}")})
}

fn operation(path: &str, about: &About, example_model: Option<&str>) -> Value {
    let in_path = path.split('{').skip(1).filter_map(|rest| rest.split('}').next()).map(|name| {
        let mut parameter =
            json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        let is_model = name == "model" || (name == "name" && !path.contains("/adapters"));
        example_model
            .filter(|_| is_model)
            .into_iter()
            .for_each(|model| parameter["example"] = model.into());
        parameter
    });
    let others = about.parameters.iter().map(|name| reference("parameters", name));
    let error = match Protocol::of_path(path) {
        Protocol::V1 | Protocol::V2 | Protocol::Grpc => "KServeError",
        Protocol::OpenAi => "OpenAiError",
        Protocol::SageMaker | Protocol::Other => "SageMakerError",
    };
    let mut operation = json!({
        "summary": about.summary,
        "parameters": in_path.chain(others).collect::<Value>(),
        "responses": {"200": reference("responses", about.gives), "default": reference("responses", error)},
    });
    about
        .takes
        .into_iter()
        .for_each(|body| operation["requestBody"] = reference("requestBodies", body));
    operation
}
