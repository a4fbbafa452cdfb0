//! The table of routes, from which both the router and the OpenAPI document are made.

use actix_web::{
    FromRequest, Handler, HttpRequest, HttpResponse, Responder, Route, http::Method, web,
};

use crate::error::{Error, Kind, Result};

/// What the OpenAPI document says of a route. Bodies and parameters are named as in `openapi.json`.
#[derive(Clone, Copy, Default)]
pub struct About {
    pub summary: &'static str,
    pub takes: Option<&'static str>,
    pub gives: &'static str,
    pub parameters: &'static [&'static str],
}

pub fn about(summary: &'static str, gives: &'static str) -> About {
    About { summary, gives, ..About::default() }
}

impl About {
    pub fn taking(self, body: &'static str) -> Self {
        Self { takes: Some(body), ..self }
    }

    pub fn with(self, parameters: &'static [&'static str]) -> Self {
        Self { parameters, ..self }
    }
}

/// Paths that mean the same.
pub struct Place {
    pub section: &'static str,
    pub paths: Vec<String>,
    pub operations: Vec<(Method, About, Route)>,
}

impl Place {
    pub fn on<F, Arguments>(&mut self, method: Method, handler: F, about: About) -> &mut Self
    where
        F: Handler<Arguments, Output: Responder + 'static>,
        Arguments: FromRequest + 'static,
    {
        self.operations.push((method.clone(), about, web::method(method).to(handler)));
        self
    }
}

#[derive(Default)]
pub struct Routes {
    pub places: Vec<Place>,
    section: &'static str,
}

impl Routes {
    pub fn section(&mut self, name: &'static str, add: fn(&mut Self)) {
        self.section = name;
        add(self);
    }

    pub fn at(&mut self, paths: impl IntoIterator<Item: Into<String>>) -> &mut Place {
        let paths = paths.into_iter().map(Into::into).collect();
        self.places.push_mut(Place { section: self.section, paths, operations: Vec::new() })
    }

    pub fn mount(self, config: &mut web::ServiceConfig) {
        for Place { paths, operations, .. } in self.places {
            let resource = web::resource(paths).default_service(web::to(wrong_method));
            config.service(
                operations
                    .into_iter()
                    .fold(resource, |resource, (.., route)| resource.route(route)),
            );
        }
    }
}

async fn wrong_method(request: HttpRequest) -> Result<HttpResponse> {
    Err(Error::new(Kind::WrongMethod, format!("this route does not take {}", request.method())))
}
