//! The table of routes, from which both the router and the OpenAPI document are made.

use actix_web::http::Method;
use berth_config::Like;
use berth_core::error::Result;
use futures_util::future::LocalBoxFuture;

use super::{
    incoming::Incoming,
    outgoing::Outgoing,
    protocol::{OTHER, Protocol},
};

pub type Handler = Box<dyn Fn(Incoming) -> LocalBoxFuture<'static, Result<Outgoing>>>;

/// What the OpenAPI document says of a route. Bodies and parameters are named as in `openapi.json`.
#[derive(Clone, Copy, Default)]
pub struct About {
    pub summary: &'static str,
    pub takes: Option<&'static str>,
    pub gives: &'static str,
    pub parameters: &'static [&'static str],
    /// The gate lets it through as health, and yet it needs the key.
    pub checks_key: bool,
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
pub struct Resource {
    /// That of the routes that are being added.
    section: &'static str,
    pub paths: Vec<String>,
    pub operations: Vec<Operation>,
}

pub struct Operation {
    pub section: &'static str,
    pub method: Method,
    pub about: About,
    pub handler: Handler,
}

impl Resource {
    /// The first dialect that has a method at a path keeps it.
    pub fn on<F: Future<Output = Result<Outgoing>> + 'static>(
        &mut self,
        method: Method,
        handler: impl Fn(Incoming) -> F + 'static,
        about: About,
    ) -> &mut Self {
        let handler: Handler = Box::new(move |request| Box::pin(handler(request)));
        if self.operations.iter().all(|earlier| earlier.method != method) {
            self.operations.push(Operation { section: self.section, method, about, handler });
        }
        self
    }
}

#[derive(Default)]
pub struct Routes {
    /// A server may have other replies at a path than berth has by itself.
    pub like: Option<Like>,
    pub resources: Vec<Resource>,
    protocols: Vec<Protocol>,
    section: &'static str,
}

impl Routes {
    /// `name` heads these routes in the OpenAPI document.
    pub fn section(&mut self, name: &'static str, add: fn(&mut Self)) {
        self.section = name;
        add(self);
    }

    pub fn claim(&mut self, protocol: Protocol) {
        self.protocols.push(protocol);
    }

    pub fn at(&mut self, paths: impl IntoIterator<Item: Into<String>>) -> &mut Resource {
        let paths = Vec::from_iter(paths.into_iter().map(Into::into));
        let resource = match self.resources.iter().position(|known| known.paths == paths) {
            Some(index) => &mut self.resources[index],
            None => {
                self.resources.push_mut(Resource { section: "", paths, operations: Vec::new() })
            }
        };
        resource.section = self.section;
        resource
    }

    /// The route that a mistyped path most likely stands for, with capitals for what it names.
    pub fn nearest(&self, path: &str) -> Option<String> {
        const LONGEST: usize = 200;
        const LEAST_LIKENESS: f64 = 0.6;
        let path = Some(path.to_lowercase()).filter(|path| path.len() <= LONGEST)?;
        let given = Vec::from_iter(path.split('/'));
        let likeness = |pattern: &String| {
            // What the caller has in a name's place is taken for the name.
            let filled =
                pattern.split('/').enumerate().map(|(index, step)| match step.split_once('}') {
                    Some((_, rest)) => {
                        let name = given.get(index).and_then(|step| step.split(':').next());
                        format!("{}{rest}", name.unwrap_or("name"))
                    }
                    None => step.to_owned(),
                });
            let names = pattern.matches('{').count() as f64;
            strsim::normalized_damerau_levenshtein(&path, &Vec::from_iter(filled).join("/"))
                - 0.05 * names
        };
        let patterns = self.resources.iter().flat_map(|resource| &resource.paths);
        let scored = patterns.map(|pattern| (likeness(pattern), pattern)).rev();
        let (_, best) = scored
            .filter(|(score, _)| *score >= LEAST_LIKENESS)
            .max_by(|a, b| a.0.total_cmp(&b.0))?;
        let parts = best.split(['{', '}']).enumerate();
        Some(
            parts
                .map(|(index, part)| if index % 2 == 1 { part.to_uppercase() } else { part.into() })
                .collect(),
        )
    }

    pub fn protocol_of(&self, method: &Method, path: &str) -> &Protocol {
        self.protocols.iter().find(|protocol| (protocol.owns)(method, path)).unwrap_or(&OTHER)
    }
}
