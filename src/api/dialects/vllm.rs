//! vLLM's routes beyond OpenAI's.

use actix_web::http::Method;
use berth_codec::{Fields, tei, vllm};
use berth_core::error::Result;
use berth_serve::{Reading, dispatch::Target};
use serde_json::{Value, json};

use crate::http::{
    Incoming, Outgoing, Protocol, Routes, about, json_reply, openai_error, perform_by_name,
    target_by_name,
};

const OWN_PATHS: [&str; 9] = [
    "/classify",
    "/detokenize",
    "/health",
    "/rerank",
    "/score",
    "/tokenize",
    "/tokenizer_info",
    "/v2/rerank",
    "/version",
];

const PROTOCOL: Protocol = Protocol {
    name: "vllm",
    owns: |_, path| OWN_PATHS.contains(&path),
    is_health: |path| path == "/health",
    error_body: openai_error,
    error_schema: "OpenAiError",
};

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let score = |request| perform_by_name(request, vllm::score);
    let scoring = about("Score pairs of texts", "Listing").taking("Score");
    routes.at(["/score", "/v1/score"]).on(Method::POST, score, scoring);
    let rerank = |request| perform_by_name(request, |fields, _| tei::rerank(fields));
    let ranking = about("Rank documents for a query", "Ranked").taking("Rerank");
    routes.at(["/rerank", "/v2/rerank"]).on(Method::POST, rerank, ranking);
    let classify = |request| perform_by_name(request, |fields, _| vllm::classify(fields));
    let classifying = about("Classify texts", "Listing").taking("Classify");
    routes.at(["/classify"]).on(Method::POST, classify, classifying);
    let encoding = about("A prompt's or a chat's tokens", "Document").taking("Tokenize");
    routes.at(["/tokenize"]).on(Method::POST, tokenize, encoding);
    let decoding = about("The text of tokens", "Document").taking("Detokenize");
    routes.at(["/detokenize"]).on(Method::POST, detokenize, decoding);
    let special = about("The special tokens and the chat template", "Document");
    routes.at(["/tokenizer_info"]).on(Method::GET, tokenizer_info, special);
    routes.at(["/health"]).on(Method::GET, health, about("Readiness", "Status"));
    routes.at(["/version"]).on(Method::GET, version, about("berth's version", "Document"));
}

async fn health(request: Incoming) -> Result<Outgoing> {
    request.app().health.ready()?;
    json_reply(json!({"status": "Healthy"}))
}

async fn version(_: Incoming) -> Result<Outgoing> {
    json_reply(json!({"version": env!("CARGO_PKG_VERSION")}))
}

async fn read<T: Send + 'static>(
    request: &mut Incoming,
    decode: fn(Fields) -> Result<T>,
) -> Result<(Target, T)> {
    let read = move |body: bytes::Bytes| {
        let mut fields = Fields::parse(&body)?;
        Ok((fields.take("model")?, decode(fields)?))
    };
    let (model, decoded) = request.decode(Reading::Values, read).await?;
    Ok((target_by_name(request, model).await?, decoded))
}

async fn tokenize(mut request: Incoming) -> Result<Outgoing> {
    let (target, asked) = read(&mut request, vllm::tokenize).await?;
    let tokens = target.tokenize(asked.prompt, asked.adds_special_tokens);
    let (ids, strings) = target.within_deadline(tokens).await?;
    let max_length = target.text_info()?.max_length;
    let size = 16 * ids.len();
    let encode = move || {
        let strings = asked.wants_strings.then_some(strings);
        json_reply(json!({
            "count": ids.len(), "max_model_len": max_length, "tokens": ids, "token_strs": strings,
        }))
    };
    request.context.offload(size, encode).await
}

async fn detokenize(mut request: Incoming) -> Result<Outgoing> {
    let (target, ids) = read(&mut request, vllm::detokenize).await?;
    json_reply(json!({"prompt": target.within_deadline(target.detokenize(ids)).await?}))
}

async fn tokenizer_info(request: Incoming) -> Result<Outgoing> {
    let target = request.target(None).await?;
    let tokenization = target.within_deadline(target.tokenization()).await?;
    let mut info: Value = json!(tokenization.special_tokens());
    info["tokenizer_class"] = "PreTrainedTokenizerFast".into();
    info["chat_template"] = tokenization.chat_template().into();
    json_reply(info)
}
