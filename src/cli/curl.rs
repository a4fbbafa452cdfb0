//! A shell command that sends a model a request that it answers.

use berth_config::Settings;
use berth_core::{
    infer::{Input, Request},
    tensor::{Element, HostTensor},
};
use berth_serve::registry::Model;
use serde_json::json;

/// A larger tensor is not spelled out: the command repeats its first value.
const MAX_PRINTED_VALUES: usize = 512;

/// The command that posts its standard input to one of the model's v2 routes, or with none, to its
/// `/predictions`.
fn post(model: &Model, route: &str, settings: &Settings) -> String {
    let host = match settings.host.as_str() {
        "0.0.0.0" | "::" => "localhost".to_owned(),
        host if host.contains(':') => format!("[{host}]"),
        host => host.to_owned(),
    };
    let name = model.name.replace(' ', "%20");
    let path = match (route, &model.version) {
        ("", None) => format!("predictions/{name}"),
        ("", Some(version)) => format!("predictions/{name}/{version}"),
        (_, None) => format!("v2/models/{name}/{route}"),
        (_, Some(version)) => format!("v2/models/{name}/versions/{version}/{route}"),
    };
    let url = format!("http://{host}:{}/{path}", settings.http_port);
    let key =
        settings.api_key.as_ref().map_or("", |_| r#" -H "Authorization: Bearer $BERTH_API_KEY""#);
    format!("curl '{}'{key} -d @-", within_quotes(&url))
}

pub fn text_command(model: &Model, settings: &Settings) -> String {
    format!(r#"echo '{{"text_input":"Once upon a time"}}' | {}"#, post(model, "generate", settings))
}

/// It names an adapter if there is one, since the base may have no head.
pub async fn task_command(model: &Model, settings: &Settings) -> Option<String> {
    let service = model.services.task.as_ref()?;
    let adapters = model.adapters.as_ref()?;
    let first = adapters.list("", 1).pop().map(|(name, _)| name);
    let name = adapters.default_name.clone().or(first);
    let adapter = match &name {
        Some(name) => Some(adapters.get(name).await.ok()?),
        None => None,
    };
    let (texts, mut parameters) = service.example(adapter.as_deref())?;
    if let Some(name) = name {
        parameters["adapter"] = name.into();
    }
    let input =
        json!({"name": "text", "datatype": "BYTES", "shape": [1, texts.len()], "data": texts});
    let body = json!({"inputs": [input], "parameters": parameters}).to_string();
    Some(format!("echo '{}' | {}", within_quotes(&body), post(model, "infer", settings)))
}

pub fn sample_command(model: &Model, settings: &Settings) -> Option<String> {
    let sample = model.settings.sample.as_ref().filter(|sample| sample.starts_with(['[', '{']))?;
    let sample = within_quotes(sample);
    let post = post(model, "", settings);
    Some(format!("printf %s '{sample}' | {post} -H 'Content-Type: application/json'"))
}

pub fn tensor_command(model: &Model, request: &Request, settings: &Settings) -> String {
    let input = |Input { name, values }: &Input| {
        let name = json!(name);
        let datatype = values.tensor.datatype();
        let shape = json!(values.tensor.shape());
        let start = format!(r#"{{"name":{name},"datatype":"{datatype}","shape":{shape},"data":["#);
        format!("{}{}]}}", within_quotes(&start), data(&values.tensor))
    };
    let inputs: Vec<String> = request.inputs.iter().map(input).collect();
    format!(r#"echo '{{"inputs":[{}]}}' | {}"#, inputs.join(","), post(model, "infer", settings))
}

fn data(tensor: &HostTensor) -> String {
    let mut values = tensor.elements().map(|element| match element {
        Element::Bool(value) => value.to_string(),
        Element::Integer(value) => value.to_string(),
        Element::Float(value) => (value as f32).to_string(),
    });
    match values.len() {
        ..=MAX_PRINTED_VALUES => values.collect::<Vec<_>>().join(","),
        count => format!(
            r#"'"$(yes -- {} | head -n {count} | paste -sd, -)"'"#,
            values.next().unwrap_or_default()
        ),
    }
}

/// `text` as it must be written between a shell's single quotes.
fn within_quotes(text: &str) -> String {
    text.replace('\'', r"'\''")
}
