//! What happens around every HTTP request: its id, access, the log, the counts and its error's body.

use std::{rc::Rc, sync::Arc};

use actix_web::{
    HttpRequest, HttpResponse,
    http::{ConnectionType, Method, header::HeaderValue},
    web,
};
use berth_core::error::{Error, Kind, Result, quoted};
use berth_serve::{App, registry::Model};

use super::{
    cors,
    incoming::Incoming,
    outgoing::Outgoing,
    routes::{Resource, Routes},
};
use crate::{access, connections::Connection};

pub fn mount(config: &mut web::ServiceConfig, app: &Arc<App>, routes: Routes) {
    let routes = Rc::new(routes);
    let route_to = |resource: Option<usize>| {
        let gate = Rc::new(Gate { app: app.clone(), routes: routes.clone(), resource });
        web::to(move |http, payload| gate.clone().answer(http, payload))
    };
    for (index, resource) in routes.resources.iter().enumerate() {
        config.service(web::resource(resource.paths.clone()).route(route_to(Some(index))));
    }
    config.app_data(routes.clone()).default_service(route_to(None));
}

struct Gate {
    app: Arc<App>,
    routes: Rc<Routes>,
    /// `None` for the paths that have no route.
    resource: Option<usize>,
}

impl Gate {
    async fn answer(self: Rc<Self>, http: HttpRequest, payload: web::Payload) -> HttpResponse {
        // The path as the router reads it, so that an encoded one cannot pass for health.
        let path = http.match_info().as_str();
        let protocol = self.routes.protocol_of(http.method(), path);
        let origin = cors::origin(&http, &self.app.settings);
        let preflight = origin.and_then(|_| cors::preflight(&http));
        let is_health = preflight.is_some() || (protocol.is_health)(path);
        let header = |name: &str| http.headers().get(name).map(HeaderValue::as_bytes);
        let context = access::begin(&self.app, protocol.name, header);
        if !is_health {
            let pattern =
                || http.match_pattern().map(|path| format!(" {path}")).unwrap_or_default();
            let method = || if self.resource.is_some() { http.method().as_str() } else { "HTTP" };
            context.trace(|| format!("{}{}", method(), pattern()), header);
        }
        let connection = http.conn_data::<Connection>().map_or(Ok(()), Connection::check);
        let must_close = connection.is_err();
        let admitted = connection.and_then(|()| access::check_key(&self.app, header));
        let outcome = match admitted {
            _ if let Some(reply) = preflight => Ok(reply),
            Err(error) if !is_health => Err(error),
            _ => self.route(Incoming::new(http.clone(), payload, context.clone())).await,
        };

        let generates = context.model.get().is_some_and(|model| model.services.generate.is_some());
        if !is_health {
            if let Err(error) = &outcome
                && let Some(model) = self.meant_model(&http, error)
            {
                context.model.get_or_init(|| model);
            }
            // A handler script may send a bad status with a body of its own.
            let status =
                outcome.as_ref().ok().map(|reply| reply.status).filter(|&status| status >= 400);
            let chosen = status
                .map(|status| Error::new(Kind::Handler(status), "the handler chose this status"));
            context.record(outcome.as_ref().err().or(chosen.as_ref()));
        }
        let model = context.model.get();
        let headers = access::reply_headers(&context, outcome.is_ok());
        let mut reply = outcome.unwrap_or_else(|error| {
            Outgoing::error(&error, (protocol.error_body)(&error, generates))
        });
        if let Some(model) = model {
            model.metrics.non_finite.inc_by(reply.non_finite);
        }
        for (name, value) in headers {
            reply = reply.header(name, value);
        }
        if let Some(origin) = origin {
            reply = cors::allow(reply, origin, &self.app.settings);
        }
        let mut response = reply.into_response(&self.app);
        if must_close || self.app.health.is_stopping() {
            response.head_mut().set_connection_type(ConnectionType::Close);
        }
        response
    }

    /// For a request that failed before it had found its model.
    fn meant_model(&self, http: &HttpRequest, error: &Error) -> Option<Arc<Model>> {
        let registry = &self.app.registry;
        let is_call =
            self.resource.is_some() && [Method::POST, Method::PUT].contains(http.method());
        match http.match_info().get("name") {
            _ if !is_call || error.kind == Kind::Unauthenticated => None,
            Some(name) => registry.get(name, http.match_info().get("version")).ok(),
            None if http.match_info().segment_count() > 0 || registry.names().len() > 1 => None,
            None => registry.default_model().ok(),
        }
    }

    async fn route(&self, request: Incoming) -> Result<Outgoing> {
        let Some(index) = self.resource else { return Err(no_route(&request)) };
        let Resource { operations, .. } = &self.routes.resources[index];
        let method = request.http.method();
        match operations.iter().find(|operation| operation.method == method) {
            Some(operation) => (operation.handler)(request).await,
            None => {
                Err(Error::new(Kind::WrongMethod, format!("this route does not take {method}")))
            }
        }
    }
}

pub fn no_route(request: &Incoming) -> Error {
    let path = quoted(request.http.path());
    let routes = request.http.app_data::<Rc<Routes>>();
    let nearest = routes.and_then(|routes| routes.nearest(request.http.path()));
    let advice = nearest.unwrap_or("/invocations or /v2/models/NAME/infer".into());
    let message = format!("there is no route {path}; try {advice}");
    Error::new(Kind::NotFound, message)
}
