//! What happens around every gRPC call, before its message is read: its id, access, the log and
//! the counts.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Limited};
use tonic::{
    Code, Status,
    body::Body,
    codegen::{
        Service,
        http::{HeaderValue, Request, Response},
    },
    service::Routes,
};

use super::message;
use crate::{
    api::{
        Shared, State, body,
        call::{self, Call},
        connections::Connection,
        errors::Protocol,
    },
    error::{Error, Kind, quoted, shortened},
};

const INFERENCE: &str = "/inference.GRPCInferenceService/";
/// Calls without tensors are small, and take no room, so that health answers when there is none.
const MAX_OTHER_CALL: usize = 64 << 10;
/// A status travels in a header, and clients refuse long ones.
const MAX_MESSAGE: usize = 600;

#[derive(Clone)]
pub struct Gate {
    pub state: Shared,
    pub routes: Routes,
}

impl Service<Request<Body>> for Gate {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Service::<Request<Body>>::poll_ready(&mut self.routes, context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let header = |name: &str| request.headers().get(name).map(HeaderValue::as_bytes);
        let (state, uri) = (self.state.clone(), request.uri().clone());
        let (call, is_health) =
            (Arc::new(Call::new(&state, Protocol::Grpc, header)), is_health(uri.path()));
        let seat = request.extensions().get::<Arc<Connection>>().map_or(Ok(()), |own| own.check());
        let access = match is_health {
            true => Ok(()),
            false => seat.and_then(|()| call::check_key(&state, header("authorization"))),
        };
        request.extensions_mut().insert(call.clone());
        let mut routes = self.routes.clone();
        let mut unanswered = Unanswered((!is_health).then(|| (call.clone(), state.clone())));
        Box::pin(async move {
            let admitted = match access {
                Ok(()) if uri.path().strip_prefix(INFERENCE) == Some("ModelInfer") => {
                    message::admit(&state, &call, request).await
                }
                Ok(()) if !uri.path().starts_with("/grpc.reflection.") => {
                    Ok(request.map(|body| Body::new(Limited::new(body, MAX_OTHER_CALL))))
                }
                access => access.map(|()| request),
            };
            let (mut response, error) = match admitted {
                Ok(request) => failure_in(routes.call(request).await?, uri.path(), &state),
                Err(error) => (Status::from(error.clone()).into_http(), Some(error)),
            };
            if unanswered.0.take().is_some() {
                call.record(&state, error.as_ref());
            }
            for (name, value) in call.reply_headers(error.is_none()) {
                if let Ok(value) = HeaderValue::try_from(value) {
                    response.headers_mut().insert(name, value);
                }
            }
            let hold = move |data| state.memory.holding(data);
            Ok(response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&hold)))))
        })
    }
}

/// tonic drops a call whose deadline has passed, or whose caller has left.
struct Unanswered(Option<(Arc<Call>, Shared)>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some((call, state)) = &self.0 {
            call.record(
                state,
                Some(&Error::new(Kind::Deadline, "the caller's deadline passed, or it left")),
            );
        }
    }
}

fn is_health(path: &str) -> bool {
    let own = path.strip_prefix(INFERENCE);
    path.starts_with("/grpc.health.v1.Health/")
        || matches!(own, Some("ServerLive" | "ServerReady" | "ModelReady"))
}

/// The error that a response carries. Those of tonic's own making get berth's words.
fn failure_in(
    response: Response<Body>,
    path: &str,
    state: &State,
) -> (Response<Body>, Option<Error>) {
    let status = response
        .extensions()
        .get::<Status>()
        .cloned()
        .or_else(|| Status::from_header_map(response.headers()));
    let Some(status) = status.filter(|status| status.code() != Code::Ok) else {
        return (response, None);
    };
    let own = std::error::Error::source(&status).and_then(|source| source.downcast_ref::<Error>());
    let error = match (own, status.code()) {
        (Some(error), _) => return (response, Some(error.clone())),
        (None, Code::OutOfRange | Code::ResourceExhausted) => {
            body::too_large("the message", &state.settings.max_request_size)
        }
        (None, Code::Internal | Code::Unknown) => {
            Error::bad_input(format!("the message cannot be read: {}", status.message()))
        }
        (None, _) => {
            return (
                response,
                Some(Error::new(Kind::NotFound, format!("{} is not supported", quoted(path)))),
            );
        }
    };
    (Status::from(error.clone()).into_http(), Some(error))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            Kind::BadInput | Kind::StrayHeader | Kind::NotAcceptable | Kind::UnsupportedMedia => {
                Code::InvalidArgument
            }
            Kind::Unauthenticated => Code::Unauthenticated,
            Kind::Forbidden => Code::PermissionDenied,
            Kind::NotFound => Code::NotFound,
            Kind::WrongMethod => Code::Unimplemented,
            Kind::Conflict => Code::AlreadyExists,
            Kind::TooLarge | Kind::OutOfMemory => Code::ResourceExhausted,
            Kind::Unavailable | Kind::Full => Code::Unavailable,
            Kind::Deadline => Code::DeadlineExceeded,
            Kind::Handler(..500) | Kind::Unimplemented => Code::InvalidArgument,
            Kind::Handler(507) => Code::ResourceExhausted,
            Kind::Internal | Kind::Handler(_) => Code::Internal,
        };
        let mut status = Self::new(code, shortened(&error.message, MAX_MESSAGE));
        status.set_source(Arc::new(error));
        status
    }
}
