//! Sends the reply of users' own code as it is.

use std::{future::ready, sync::Arc};

use actix_web::http::header::{HeaderName, HeaderValue};
use berth_core::{
    error::{Error, Kind, Result},
    raw::Reply,
};
use berth_serve::RequestContext;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::outgoing::{CONNECTION_HEADERS, Outgoing};

pub fn pass_on(
    Reply { status, headers, body, rest, .. }: Reply,
    context: Arc<RequestContext>,
) -> Result<Outgoing> {
    let mut reply = match rest {
        None => Outgoing::whole(body),
        Some(rest) => {
            let rest = stream::unfold((context, rest), |(context, mut rest)| async {
                let piece = tokio::select! {
                    piece = rest.recv() => piece?,
                    error = context.app.health.given_up() => Err(error),
                };
                Some((piece.inspect_err(|error| context.record_late(error)), (context, rest)))
            });
            let pieces = stream::iter([Ok(body)]).chain(rest);
            Outgoing::stream(pieces.try_filter(|piece| ready(!piece.is_empty())))
        }
    };
    reply.status = status;
    for (name, value) in headers {
        match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            (Ok(name), _) if CONNECTION_HEADERS.contains(&name.as_str()) => {}
            (Ok(name), Ok(value)) => reply.headers.push((name, value)),
            _ => {
                let message = "the handler set a header that cannot be sent";
                return Err(Error::new(Kind::Handler(500), message));
            }
        }
    }
    Ok(reply)
}
