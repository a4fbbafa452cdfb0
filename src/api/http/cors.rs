//! Lets the pages of other sites call the server.

use actix_web::{HttpRequest, http::Method};
use berth_config::Settings;

use super::outgoing::Outgoing;

/// The request's origin, if it is an allowed one.
pub fn origin<'a>(request: &'a HttpRequest, settings: &Settings) -> Option<&'a str> {
    let allowed = Some(&settings.allowed_origins).filter(|all| !all.is_empty())?;
    let origin = request.headers().get("origin")?.to_str().ok()?;
    allowed.iter().any(|one| one == "*" || one.trim_end_matches('/') == origin).then_some(origin)
}

/// The answer to a browser that asks first, as it does with no key.
pub fn preflight(request: &HttpRequest) -> Option<Outgoing> {
    let asked = |name: &str| request.headers().get(name).cloned();
    let method =
        asked("access-control-request-method").filter(|_| request.method() == Method::OPTIONS)?;
    let reply = Outgoing::whole("")
        .header("access-control-allow-methods", method)
        .header("access-control-max-age", "600");
    Some(match asked("access-control-request-headers") {
        Some(headers) => reply.header("access-control-allow-headers", headers),
        None => reply,
    })
}

pub fn allow(reply: Outgoing, origin: &str, settings: &Settings) -> Outgoing {
    let reply = reply.header("access-control-allow-origin", origin).header("vary", "Origin");
    match settings.allows_credentials {
        true => reply.header("access-control-allow-credentials", "true"),
        false => reply,
    }
}
