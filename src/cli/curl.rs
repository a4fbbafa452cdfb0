//! A shell command that sends a model the request that it was warmed with.

use serde_json::json;

use crate::{
    config::Settings,
    registry::Model,
    servable::{Input, Request},
    tensor::{Element, HostTensor},
};

/// A larger tensor is not spelled out: the command repeats its first value.
const MAX_PRINTED_VALUES: usize = 512;

pub fn command(model: &Model, request: &Request, settings: &Settings) -> String {
    let host = match settings.host.as_str() {
        "0.0.0.0" | "::" => "localhost".to_owned(),
        host if host.contains(':') => format!("[{host}]"),
        host => host.to_owned(),
    };
    let version =
        model.version.as_ref().map(|version| format!("/versions/{version}")).unwrap_or_default();
    let url = format!(
        "http://{host}:{}/v2/models/{}{version}/infer",
        settings.http_port,
        model.name.replace(' ', "%20")
    );
    let key = if settings.api_key.is_some() {
        r#" -H "Authorization: Bearer $BERTH_API_KEY""#
    } else {
        ""
    };
    let input = |Input { name, values }: &Input| {
        let tensor = &values.tensor;
        let start = format!(
            r#"{{"name":{},"datatype":"{}","shape":{},"data":["#,
            json!(name),
            tensor.datatype(),
            json!(tensor.shape())
        );
        format!("{}{}]}}", within_quotes(&start), data(tensor))
    };
    let inputs: Vec<String> = request.inputs.iter().map(input).collect();
    format!(
        r#"echo '{{"inputs":[{}]}}' | curl '{}'{key} -d @-"#,
        inputs.join(","),
        within_quotes(&url)
    )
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
