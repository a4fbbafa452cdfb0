//! The OpenAPI document. Its paths come from the router's own table, and `openapi.json` holds the
//! shapes of the bodies.

use berth_core::error::Result;
use berth_serve::App;
use serde_json::{Value, json};

use super::routes::{About, Operation, Routes};

pub fn document(routes: &Routes, app: &App) -> Result<Value> {
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {"title": "berth", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION")},
        "paths": {},
        "components": berth_codec::parse_json::<Value>(include_str!("openapi.json"))?,
    });
    let example_model = app.registry.names().into_iter().next();
    for resource in &routes.resources {
        for path in &resource.paths {
            for Operation { section, method, about, .. } in &resource.operations {
                let protocol = routes.protocol_of(method, path);
                let mut operation = operation(path, about, example_model.as_deref());
                operation["responses"]["default"] = reference("responses", protocol.error_schema);
                operation["tags"] = json!([section]);
                if app.settings.api_key.is_some()
                    && (about.checks_key || !(protocol.is_health)(path))
                {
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
        if let Some(model) = example_model.filter(|_| is_model) {
            parameter["example"] = model.into();
        }
        parameter
    });
    let others = about.parameters.iter().map(|name| reference("parameters", name));
    let mut operation = json!({
        "summary": about.summary,
        "parameters": in_path.chain(others).collect::<Value>(),
        "responses": {"200": reference("responses", about.gives)},
    });
    if let Some(body) = about.takes {
        operation["requestBody"] = reference("requestBodies", body);
    }
    operation
}
