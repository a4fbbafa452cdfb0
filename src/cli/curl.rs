//! A shell command that sends a model a request that it answers.

use berth_config::Settings;
use berth_core::{infer::Input, tensor::HostTensor};
use berth_serve::example::{Content, Example, numbers};
use serde_json::json;

/// A larger tensor is not spelled out: the command repeats its first value.
const MAX_PRINTED_VALUES: usize = 512;
const MAX_PRINTED_SAMPLE: usize = 4096;

/// `None` for a sample that is no short text.
pub fn command(Example { path, content }: &Example, settings: &Settings) -> Option<String> {
    let host = match settings.host.as_str() {
        "0.0.0.0" | "::" => "localhost".to_owned(),
        host if host.contains(':') => format!("[{host}]"),
        host => host.to_owned(),
    };
    let url = within_quotes(&format!("http://{host}:{}{path}", settings.http_port));
    let key =
        settings.api_key.as_ref().map_or("", |_| r#" -H "Authorization: Bearer $BERTH_API_KEY""#);
    let curl = |content_type: &str| {
        format!("curl '{url}'{key} -H 'Content-Type: {}'", within_quotes(content_type))
    };
    Some(match content {
        Content::Json(body) => {
            format!("{} -d '{}'", curl("application/json"), within_quotes(&body.to_string()))
        }
        // They may be too long for an argument.
        Content::Tensors(request) => {
            let inputs = Vec::from_iter(request.inputs.iter().map(input)).join(",");
            format!(r#"echo '{{"inputs":[{inputs}]}}' | {} -d @-"#, curl("application/json"))
        }
        Content::Sample(body) => {
            let text = std::str::from_utf8(&body.bytes)
                .ok()
                .filter(|text| text.len() <= MAX_PRINTED_SAMPLE)?;
            format!(
                "printf %s '{}' | {} --data-binary @-",
                within_quotes(text.trim_end()),
                curl(&body.content_type)
            )
        }
    })
}

fn input(Input { name, values }: &Input) -> String {
    let name = json!(name);
    let datatype = values.tensor.datatype();
    let shape = json!(values.tensor.shape());
    let start = format!(r#"{{"name":{name},"datatype":"{datatype}","shape":{shape},"data":["#);
    format!("{}{}]}}", within_quotes(&start), data(&values.tensor))
}

fn data(tensor: &HostTensor) -> String {
    let mut values = numbers(tensor).map(|value| value.to_string());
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
