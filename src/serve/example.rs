//! A request that a model answers, on the route that the users of such a model know.

use berth_codec::replay::Body;
use berth_core::{
    infer::{Input, Request},
    task::Task,
    tensor::{Element, HostTensor},
};
use serde_json::{Value, json};

use crate::registry::{Model, Service};

pub struct Example {
    pub path: String,
    pub content: Content,
}

pub enum Content {
    Json(Value),
    /// For v2.
    Tensors(Request),
    Sample(Body),
}

impl Content {
    pub fn into_body(self) -> Body {
        let input = |Input { name, values }: &Input| {
            let tensor = &values.tensor;
            let datatype = tensor.datatype().to_string();
            json!({"name": name, "datatype": datatype, "shape": tensor.shape(), "data": Value::from_iter(numbers(tensor))})
        };
        match self {
            Self::Json(value) => Body::json(&value),
            Self::Tensors(request) => {
                Body::json(&json!({"inputs": Value::from_iter(request.inputs.iter().map(input))}))
            }
            Self::Sample(body) => body,
        }
    }
}

pub fn numbers(tensor: &HostTensor) -> impl ExactSizeIterator<Item = Value> {
    tensor.elements().map(|element| match element {
        Element::Bool(value) => value.into(),
        Element::Integer(value) => i64::try_from(value).unwrap_or(i64::MAX).into(),
        // With the digits of an f32, and no more.
        Element::Float(value) => {
            (value as f32).to_string().parse().map_or(Value::Null, Value::Number)
        }
    })
}

impl Model {
    /// `is_default` says that `/invocations` leads to it.
    pub async fn example(&self, is_default: bool) -> Option<Example> {
        let name = percent_encoding::utf8_percent_encode(&self.name, IN_PATHS);
        let version = |start| {
            self.version.as_ref().map(|version| format!("{start}{version}")).unwrap_or_default()
        };
        let invocations = match is_default && self.version.is_none() {
            true => "/invocations".to_owned(),
            false => format!("/predictions/{name}{}", version("/")),
        };
        let (path, content) =
            match (self.service(), self.tensor_info().and_then(|known| known.warmed_with)) {
                (_, Some(request)) => (
                    format!("/v2/models/{name}{}/infer", version("/versions/")),
                    Content::Tensors(request),
                ),
                (Service::Generate, _) => self.prompt_example(invocations),
                (Service::Task(_), _) => self.task_example(invocations).await?,
                _ => {
                    let (content_type, bytes) = self.sample()?.ok()?;
                    (invocations, Content::Sample(Body { content_type, bytes }))
                }
            };
        Some(Example { path, content })
    }

    fn prompt_example(&self, invocations: String) -> (String, Content) {
        let model = self.shown_name();
        let text = self.services.info.text.as_ref();
        let (path, body) = if self.task().is_some_and(Task::rewrites) {
            (
                invocations,
                json!({"inputs": "Once upon a time", "parameters": {"max_new_tokens": 32}}),
            )
        } else if text.is_some_and(|text| text.tokenization.chat_template().is_some()) {
            let messages = json!([{"role": "user", "content": "Tell me a story"}]);
            (
                "/v1/chat/completions".into(),
                json!({"model": model, "messages": messages, "max_tokens": 32}),
            )
        } else {
            (
                "/v1/completions".into(),
                json!({"model": model, "prompt": "Once upon a time", "max_tokens": 32}),
            )
        };
        (path, Content::Json(body))
    }

    /// It names an adapter if there is one, since the base may have no head.
    async fn task_example(&self, invocations: String) -> Option<(String, Content)> {
        let service = self.services.task.as_ref()?;
        let adapters = self.adapters.as_ref()?;
        let first = adapters.list("", 1).pop().map(|(name, _)| name);
        let name = first.filter(|_| adapters.default_name.is_none());
        let adapter = match name.as_ref().or(adapters.default_name.as_ref()) {
            Some(name) => Some(adapters.get(name).await.ok()?),
            None => None,
        };
        let (texts, parameters) = service.example(adapter.as_deref())?;
        let model = name.as_deref().unwrap_or(self.shown_name());
        let inputs = match (service.task(adapter.as_deref()), &texts[..]) {
            (Task::SentenceEmbedding, [text]) => {
                return Some((
                    "/v1/embeddings".into(),
                    Content::Json(json!({"model": model, "input": text})),
                ));
            }
            (Task::Ranking, [query, text]) => {
                let body = json!({"model": model, "query": query, "documents": [text]});
                return Some(("/v1/rerank".into(), Content::Json(body)));
            }
            (_, [question, context]) => json!({"question": question, "context": context}),
            (_, texts) => texts.first()?.as_str().into(),
        };
        let mut body = json!({"inputs": inputs});
        if parameters != json!({}) {
            body["parameters"] = parameters;
        }
        if let Some(name) = name {
            body["adapters"] = name.into();
        }
        Some((invocations, Content::Json(body)))
    }
}

/// What a name cannot have in a path.
pub const IN_PATHS: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
