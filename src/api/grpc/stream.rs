//! Triton's `ModelStreamInfer`: many requests on one call, each admitted and counted by itself.

use std::{convert::Infallible, sync::Arc};

use berth_codec::{
    Heading,
    kserve::{generation, strings::StringRequest},
};
use berth_core::{
    bad_input, bail,
    compression::Compression,
    error::{Error, Result},
};
use berth_serve::{
    RequestContext, check_size,
    dispatch::{Exchange, TokenStream},
    registry::Service,
};
use bytes::{Bytes, BytesMut};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use http_body::Frame;
use http_body_util::{BodyDataStream, BodyExt, StreamBody};
use parking_lot::Mutex;
use prost::Message;
use tonic::{
    Status,
    body::Body,
    codegen::http::{HeaderMap, Request, Response},
};

use super::{
    message::{self, PREFIX},
    proto::{
        InferParameter, ModelInferRequest, ModelInferResponse, ModelStreamInferResponse,
        infer_parameter::ParameterChoice,
    },
    service,
    status::status_of,
};
use crate::v2::Transport;

/// Requests of one call. More wait in the client.
const AT_ONCE: usize = 64;

type Answers = BoxStream<'static, Result<(ModelInferResponse, bool)>>;

struct Messages {
    call: Arc<RequestContext>,
    chunks: BodyDataStream<Body>,
    /// What has come beyond the messages so far.
    rest: Bytes,
    compression: Option<Compression>,
}

impl Messages {
    /// Empty at the end of the call.
    async fn take(&mut self, most: usize) -> Result<Bytes> {
        while self.rest.is_empty() {
            let Some(chunk) = self.chunks.next().await else { break };
            self.rest =
                chunk.map_err(|status| bad_input!("the call has broken: {}", status.message()))?;
        }
        Ok(self.rest.split_to(most.min(self.rest.len())))
    }

    async fn next(&mut self) -> Result<Option<(Arc<RequestContext>, Bytes)>> {
        let app = self.call.app.clone();
        let first = tokio::select! {
            biased;
            first = self.take(PREFIX) => first?,
            () = app.health.stopping() => return app.health.ready().map(|()| None),
        };
        if first.is_empty() {
            return Ok(None);
        }
        let context = RequestContext::new(&app, self.call.protocol, self.call.id.clone());
        context.trace_within(&self.call, || "request".to_owned());
        let mut framed = BytesMut::from(first);
        let read = async {
            let size = |framed: &[u8]| PREFIX + message::length_in(framed).unwrap_or(0);
            while framed.len() < size(&framed) {
                check_size("the message", size(&framed) - PREFIX, &app.settings.max_request_size)?;
                let more = self.take(size(&framed) - framed.len()).await?;
                if more.is_empty() {
                    bail!("the call ends within a message");
                }
                context.memory.grow_to(framed.len() + more.len())?;
                framed.extend_from_slice(&more);
            }
            message::open(&context, framed.freeze(), self.compression).await
        };
        let framed = context.within_longest(read).await?;
        Ok(Some((context, framed.slice(PREFIX..))))
    }
}

/// A request that fails gets a message with its error, and the call goes on.
pub fn serve(call: Arc<RequestContext>, request: Request<Body>) -> Result<Response<Body>> {
    let (head, frames) = request.into_parts();
    let compression = message::compression_of(&head.headers)?;
    let adapter = service::adapter_in(&head.headers);
    let messages =
        Messages { call, chunks: frames.into_data_stream(), rest: Bytes::new(), compression };
    let failure = Arc::new(Mutex::new(None));
    let requests = stream::unfold((messages, failure.clone()), |(mut messages, failure)| async {
        let next = messages.next().await.map_err(|error| *failure.lock() = Some(error));
        Some((next.ok()??, (messages, failure)))
    });
    let replies = requests.flat_map_unordered(AT_ONCE, move |(context, bytes)| {
        stream::once(reply_to(context, bytes, adapter.clone())).flatten().boxed()
    });
    let end = stream::once(async move {
        let mut trailers = HeaderMap::new();
        _ = failure.lock().take().map_or(Status::ok(""), status_of).add_header(&mut trailers);
        Frame::trailers(trailers)
    });
    let frames = replies.map(Frame::data).chain(end).map(Ok::<_, Infallible>);
    let reply = Response::builder().header("content-type", "application/grpc");
    reply
        .body(Body::new(StreamBody::new(frames)))
        .map_err(|error| Error::internal(error.to_string()))
}

async fn reply_to(
    context: Arc<RequestContext>,
    bytes: Bytes,
    adapter: Option<String>,
) -> BoxStream<'static, Bytes> {
    let size = bytes.len();
    let decode = move || {
        ModelInferRequest::decode(bytes)
            .map_err(|error| bad_input!("the message cannot be read: {error}"))
    };
    let answers =
        async { answer(context.clone(), context.offload(size, decode).await?, adapter).await };
    let answers = answers.await;
    context.record(answers.as_ref().err());
    let answers = answers.unwrap_or_else(|error| stream::iter([Err(error)]).boxed());
    let frame = move |answer: Result<(ModelInferResponse, bool)>| {
        let error_message = answer.as_ref().err().map(Error::to_string).unwrap_or_default();
        let failed = || ModelInferResponse { id: context.reply_id().into(), ..Default::default() };
        let (mut response, is_last) = answer.unwrap_or_else(|_| (failed(), true));
        let is_last =
            InferParameter { parameter_choice: Some(ParameterChoice::BoolParam(is_last)) };
        response.parameters.insert("triton_final_response".into(), is_last);
        let reply = ModelStreamInferResponse { error_message, infer_response: Some(response) };
        let mut framed = [&[0][..], &(reply.encoded_len() as u32).to_be_bytes()].concat();
        // A vector grows as it must.
        _ = reply.encode(&mut framed);
        context.app.memory.holding(framed.into())
    };
    answers.map(frame).boxed()
}

async fn answer(
    context: Arc<RequestContext>,
    mut request: ModelInferRequest,
    adapter: Option<String>,
) -> Result<Answers> {
    request.parameters.remove("triton_enable_empty_final_response");
    let target = service::target_of(context, &request, adapter).await?;
    let generates = target.model.service() == Service::Generate;
    let is_streamed = generates && request.take_switch("stream") == Some(true);
    if generates && request.take_switch("exclude_input_in_output") == Some(false) && !is_streamed {
        bail!("an answer never repeats its prompt; set exclude_input_in_output");
    }
    if !is_streamed {
        let response = service::infer(target, request).await?;
        return Ok(stream::iter([Ok((response, true))]).boxed());
    }
    let StringRequest { inputs, fields, wanted } = request.strings(&target)?;
    let (prompts, _) = generation::infer(inputs, fields, &target.parameters)?;
    if prompts.options.n * prompts.groups.iter().map(|group| group.items.len()).sum::<usize>() > 1 {
        bail!("a stream has one prompt, and one answer");
    }
    let pieces = move |heading: &Heading, tokens: TokenStream| {
        let pieces = stream::unfold(
            (tokens, heading.clone(), wanted),
            |(mut tokens, heading, wanted)| async {
                if tokens.is_finished() {
                    return None;
                }
                let piece = tokens.next().await.and_then(|(_, delta)| {
                    let response = <ModelInferRequest as Transport>::encode(
                        &heading,
                        generation::piece(delta),
                        &wanted,
                    )?;
                    Ok((response, tokens.is_finished()))
                });
                let piece = piece.inspect_err(|error| tokens.fail(error));
                Some((piece, (tokens, heading, wanted)))
            },
        );
        Ok(pieces.boxed())
    };
    target.within_deadline(target.dispatch(Exchange::Stream(prompts, Box::new(pieces)))).await
}
