//! Stateful sessions, which are opened and closed through `/invocations`.

use std::{ops::ControlFlow, sync::Arc, time::SystemTime};

use berth_core::{bail, error::Result, session::Session};

use crate::http::{Incoming, Outgoing};

pub const SESSION_ID: &str = "x-amzn-sagemaker-session-id";
const NEW: &str = "NEW_SESSION";

/// Answers a request that opens or closes a session, and gives the session of any other.
pub async fn enter(request: &mut Incoming) -> Result<ControlFlow<Outgoing, Arc<Session>>> {
    let id = request.header(SESSION_ID).unwrap_or_default().to_owned();
    let kind = request.peek().await?.request_type;
    let app = request.app();
    let reply = |text: String| Outgoing::new("text/plain; charset=utf-8", text.into_bytes());
    if id == NEW {
        let session = app.sessions.open(&app.settings)?;
        if kind.as_deref() != Some(NEW) {
            session.close();
            bail!(r#"a session is opened with the body {{"requestType": "{NEW}"}}"#);
        }
        let expires =
            humantime::format_rfc3339_seconds(SystemTime::now() + app.settings.session_timeout);
        let opened = reply(format!("Session {} created", session.id));
        let header = format!("{}; Expires={expires}", session.id);
        return Ok(ControlFlow::Break(opened.header("x-amzn-sagemaker-new-session-id", header)));
    }
    let session = app.sessions.get(&id, &app.settings)?;
    if kind.as_deref() != Some("CLOSE") {
        return Ok(ControlFlow::Continue(session));
    }
    session.close();
    let closed = reply(format!("Session {id} closed"));
    Ok(ControlFlow::Break(closed.header("x-amzn-sagemaker-closed-session-id", id)))
}
