//! What happens around every gRPC call, before its message is read: its id, access, the log and
//! the counts.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use berth_core::error::shortened;
use berth_core::{
    bad_input,
    error::{Error, Kind, quoted},
};
use berth_serve::{App, RequestContext, too_large};
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tonic::{
    Code, Status,
    body::Body,
    codegen::{
        Service,
        http::{HeaderValue, Request, Response},
    },
    service::Routes,
};

use super::{message, status::status_of, stream};
use crate::{access, connections::Connection};

const INFERENCE: &str = "/inference.GRPCInferenceService/";
/// Calls without tensors are small and not charged, so that health answers when memory is full.
const MAX_OTHER_CALL: usize = 64 << 10;

#[derive(Clone)]
pub struct Gate {
    pub app: Arc<App>,
    pub routes: Routes,
}

impl Service<Request<Body>> for Gate {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, task: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Service::<Request<Body>>::poll_ready(&mut self.routes, task)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let header = |name: &str| request.headers().get(name).map(HeaderValue::as_bytes);
        let app = self.app.clone();
        let uri = request.uri().clone();
        let context = access::begin(&app, "grpc", header);
        let is_health = is_health(uri.path());
        if !is_health {
            context.trace(|| shortened(uri.path().trim_start_matches('/'), 100), header);
        }
        let connection = request.extensions().get::<Arc<Connection>>();
        let permit = connection.map_or(Ok(()), |connection| connection.check());
        let access = permit.and_then(|()| access::check_key(&app, header));
        let access = if is_health { Ok(()) } else { access };
        request.extensions_mut().insert(context.clone());
        let mut routes = self.routes.clone();
        let mut unanswered = Unanswered((!is_health).then(|| context.clone()));
        Box::pin(async move {
            let admitted = match access {
                Ok(()) if uri.path().strip_prefix(INFERENCE) == Some("ModelStreamInfer") => {
                    unanswered.0.take();
                    let response = stream::serve(context, request);
                    return Ok(response.unwrap_or_else(|error| status_of(error).into_http()));
                }
                Ok(()) if uri.path().strip_prefix(INFERENCE) == Some("ModelInfer") => {
                    message::admit(&context, request).await
                }
                Ok(()) if !uri.path().starts_with("/grpc.reflection.") => Ok(request.map(limited)),
                access => access.map(|()| request),
            };
            let (mut response, error) = match admitted {
                Ok(request) => failure_in(routes.call(request).await?, uri.path(), &app),
                Err(error) => (status_of(error.clone()).into_http(), Some(error)),
            };
            if unanswered.0.take().is_some() {
                context.record(error.as_ref());
            }
            for (name, value) in access::reply_headers(&context, error.is_none()) {
                if let Ok(value) = HeaderValue::try_from(value) {
                    response.headers_mut().insert(name, value);
                }
            }
            let hold = move |data| app.memory.holding(data);
            Ok(response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&hold)))))
        })
    }
}

/// tonic drops a call whose deadline has passed, or whose caller has left.
struct Unanswered(Option<Arc<RequestContext>>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some(context) = &self.0 {
            let error = Error::new(Kind::Deadline, "the caller's deadline passed, or it left");
            context.record(Some(&error));
        }
    }
}

fn limited(body: Body) -> Body {
    Body::new(Limited::new(body, MAX_OTHER_CALL).map_err(|error| {
        if !error.is::<LengthLimitError>() {
            return Status::from_error(error);
        }
        let limit = MAX_OTHER_CALL >> 10;
        status_of(bad_input!("the message is larger than the limit of {limit} KB for this call"))
    }))
}

fn is_health(path: &str) -> bool {
    let method = path.strip_prefix(INFERENCE);
    path.starts_with("/grpc.health.v1.Health/")
        || matches!(method, Some("ServerLive" | "ServerReady" | "ModelReady"))
}

/// The error that a response carries. Those of tonic's own making get berth's words.
fn failure_in(response: Response<Body>, path: &str, app: &App) -> (Response<Body>, Option<Error>) {
    let status = response.extensions().get::<Status>().cloned();
    let status = status.or_else(|| Status::from_header_map(response.headers()));
    let Some(status) = status.filter(|status| status.code() != Code::Ok) else {
        return (response, None);
    };
    let ours = std::error::Error::source(&status).and_then(|source| source.downcast_ref::<Error>());
    let error = match (ours, status.code()) {
        (Some(error), _) => return (response, Some(error.clone())),
        (None, Code::OutOfRange | Code::ResourceExhausted) => {
            too_large("the message", &app.settings.max_request_size)
        }
        (None, Code::Internal | Code::Unknown) => {
            bad_input!("the message cannot be read: {}", status.message())
        }
        (None, _) => {
            let message = format!("{} is not supported", quoted(path));
            return (response, Some(Error::new(Kind::NotFound, message)));
        }
    };
    (status_of(error.clone()).into_http(), Some(error))
}
