//! The path to a model's own code, which reads bodies itself and may answer with a stream.

use actix_web::{
    HttpRequest, HttpResponse,
    http::{
        StatusCode,
        header::{HeaderName, HeaderValue},
    },
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{body::Source, exchange, memory::Reading, query, target::Target};
use crate::{
    codec::{Whole, strings, v2},
    error::{Error, Kind, Result, shortened},
    hosted::{Message, Reply, Route},
};

/// They are about one connection, or about a body as it travelled.
const NOT_PASSED_ON: [&str; 6] = [
    "connection",
    "content-encoding",
    "content-length",
    "expect",
    "keep-alive",
    "transfer-encoding",
];

impl Target {
    /// Keeps the request's headers and query for the handler. `media` are its Content-Type and
    /// its Accept, which may have come under other names.
    pub fn pass_on(&mut self, http: &HttpRequest, media: [Option<&str>; 2]) {
        let has_key = self.state.settings.api_key.is_some();
        let is_passed = |name: &str| {
            let is_secret = has_key && name == "authorization";
            !(is_secret
                || NOT_PASSED_ON.contains(&name)
                || ["content-type", "accept"].contains(&name))
        };
        let others = http.headers().iter().filter(|(name, _)| is_passed(name.as_str()));
        let others = others.map(|(name, value)| {
            (name.as_str().to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        let media = ["content-type", "accept"]
            .into_iter()
            .zip(media)
            .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
        (self.message.headers, self.message.query) = (others.chain(media).collect(), query(http));
    }

    pub async fn host(&self, message: Message) -> Result<Reply> {
        exchange::refuse_adapter(self.adapters.first().map(String::as_str))?;
        if let Some(graph) = self.model.servable.graph() {
            return self.host_by_steps(graph, message).await;
        }
        self.model
            .servable
            .host(Message { id: self.call.id.clone(), ..message }, self.call.deadline(&self.model))
            .await
    }

    /// The same, with a stream joined, and a bad status as an error.
    pub async fn host_whole(&self, message: Message) -> Result<Reply> {
        let mut reply = self.host(message).await?;
        if let Some(mut rest) = reply.rest.take() {
            let mut body = Vec::from(reply.body);
            while let Some(piece) = rest.recv().await {
                body.extend_from_slice(&piece?);
            }
            reply.body = body.into();
        }
        match reply.status {
            400.. => Err(Error::new(
                Kind::Handler(reply.status),
                shortened(&String::from_utf8_lossy(&reply.body), 600),
            )),
            _ => Ok(reply),
        }
    }

    /// It may be a gzip file that the handler wants as it is.
    async fn read(&self, body: impl Source) -> Result<Bytes> {
        let body = body.read(&self.state, &self.call, true).await?;
        let has_steps = self.model.servable.graph().is_some();
        let reading = if has_steps { Reading::Values } else { Reading::Tensors };
        self.state.pool.admit(body.size(), move || body.open(reading)).await
    }

    pub async fn host_invocation(self, body: impl Source) -> Result<HttpResponse> {
        let message = self.message.clone();
        let answer = async { self.host(Message { body: self.read(body).await?, ..message }).await };
        let Reply { status, headers, body, rest, .. } = self.within_deadline(answer).await?;
        let mut response = HttpResponse::build(
            StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        );
        for (name, value) in headers {
            match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
                (Ok(name), _)
                    if name != "content-encoding" && NOT_PASSED_ON.contains(&name.as_str()) => {}
                (Ok(name), Ok(value)) => _ = response.insert_header((name, value)),
                _ => {
                    return Err(Error::new(
                        Kind::Handler(500),
                        "the handler set a header that cannot be sent",
                    ));
                }
            }
        }
        let Some(rest) = rest else { return Ok(response.body(body)) };
        // An error cuts the connection, which is the only sign that fits every format.
        let rest = stream::unfold((self, rest), async |(target, mut rest)| {
            let piece = tokio::select! {
                piece = rest.recv() => piece?,
                error = target.state.health.given_up() => Err(error),
            };
            piece.as_ref().err().into_iter().for_each(|error| target.call.record_late(error));
            Some((piece, (target, rest)))
        });
        let pieces = stream::iter([Ok(body)])
            .chain(rest)
            .filter(|piece| std::future::ready(!matches!(piece, Ok(piece) if piece.is_empty())));
        Ok(response.streaming(pieces))
    }

    pub async fn host_v1(&self, body: impl Source) -> Result<Vec<u8>> {
        let answer = async {
            self.host_whole(Message {
                body: self.read(body).await?,
                route: Route::V1,
                ..self.message.clone()
            })
            .await
        };
        Ok(self.within_deadline(answer).await?.body.into())
    }

    pub async fn host_v2(&self, body: impl Source, json_length: Option<usize>) -> Result<Whole> {
        let question = move |body: &Bytes| strings::are_in(body, json_length);
        let (holds_strings, body) = exchange::look(&self.state, &self.call, body, question).await?;
        let reading = if holds_strings { Reading::Values } else { Reading::Tensors };
        let call = self.call.clone();
        let decode =
            move |body: Bytes| v2::decode_any(&body, json_length, |id| _ = call.body_id.set(id));
        let (inputs, mut fields, wanted) =
            exchange::decode_as(reading, &self.state, &self.call, body, decode).await?;
        exchange::refuse_adapter(
            fields.take::<String>("adapter")?.as_deref().filter(|name| !name.is_empty()),
        )?;
        let route =
            Route::V2(inputs, serde_json::from_value(fields.into_value()).unwrap_or_default());
        let outputs = self
            .within_deadline(self.host_whole(Message { route, ..self.message.clone() }))
            .await?
            .tensors;
        let (heading, size) = (
            self.heading([].iter()),
            outputs.iter().map(|output| 8 * output.content.shape().iter().product::<usize>()).sum(),
        );
        let (whole, non_finite) =
            self.state.pool.run(size, move || v2::encode(&heading, &outputs, &wanted)).await?;
        self.model.metrics.non_finite.inc_by(non_finite);
        Ok(whole)
    }
}
