//! Requests to the Hub, with huggingface_hub's rules for tokens, redirects, retries and pages.

use std::{io, time::Duration};

use berth_core::{
    bad_input,
    error::{Error, Kind, Result, shortened},
};
use serde::de::DeserializeOwned;
use ureq::{Body, http::Response};
use url::Url;

use super::home;
use crate::{cancel::Cancel, http::Agents, source::variable};

/// Tries in a row that bring no bytes.
const TRIES: u32 = 6;
const MAX_REDIRECTS: usize = 20;
const MAX_PAGES: usize = 1000;
const MAX_PAGE: u64 = 64 << 20;

pub struct Client {
    agents: Agents,
    pub endpoint: String,
    token: Option<String>,
    pub repository: String,
    pub cancel: Cancel,
}

/// Why one try has failed.
pub enum Failure {
    Network(String),
    Refused(Box<Response<Body>>),
    /// Trying again cannot help.
    Final(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Network(error.to_string())
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        Self::Network(error.to_string())
    }
}

pub fn header<'a>(reply: &'a Response<Body>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn seconds_in(name: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(variable(name)?.parse().ok()?).ok()
}

impl Client {
    pub fn new(repository: &str, cancel: Cancel) -> Self {
        let patience = |name| seconds_in(name).or(Some(Duration::from_secs(120)));
        let agents = Agents::new(|config| {
            config
                .timeout_recv_response(patience("HF_HUB_ETAG_TIMEOUT"))
                .timeout_per_read(patience("HF_HUB_DOWNLOAD_TIMEOUT"))
        });
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self {
            agents,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: home::token(),
            repository: repository.to_owned(),
            cancel,
        }
    }

    pub fn url(&self, path: &str) -> Result<Url> {
        let url = Url::parse(&format!("{}/{path}", self.endpoint));
        url.map_err(|error| bad_input!("HF_ENDPOINT is {}: {error}", self.endpoint))
    }

    /// The token goes only to the endpoint's own scheme, host and port, or to its HTTPS.
    pub fn get(&self, url: &Url, from: u64) -> Result<Response<Body>, Failure> {
        let own = self.url("").map_err(Failure::Final)?;
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agents.for_url(&url).get(url.as_str());
            let is_own = url.host() == own.host()
                && url.port() == own.port()
                && (url.scheme() == own.scheme() || url.scheme() == "https");
            if let Some(token) = self.token.as_ref().filter(|_| is_own) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            let reply = request.call()?;
            let next = header(&reply, "location").and_then(|location| url.join(location).ok());
            match next.filter(|_| reply.status().is_redirection()) {
                Some(next) => url = next,
                None if reply.status().is_success() => return Ok(reply),
                None => return Err(Failure::Refused(reply.into())),
            }
        }
        Err(Failure::Network("it redirects without end".into()))
    }

    /// Repeats `attempt` until it succeeds, is refused, or stops raising its count of bytes.
    pub fn persist<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut(&mut u64) -> Result<T, Failure>,
    ) -> Result<T> {
        let mut tries = 0;
        let mut progress = 0;
        loop {
            let before = progress;
            let failure = match attempt(&mut progress) {
                Ok(done) => return Ok(done),
                Err(failure) => failure,
            };
            tries = if progress > before { 1 } else { tries + 1 };
            let error = self.explain(what, &failure);
            let pause = match &failure {
                _ if error.kind != Kind::Unavailable || tries == TRIES => return Err(error),
                Failure::Final(_) => return Err(error),
                Failure::Network(_) => Duration::from_millis(50 << tries),
                Failure::Refused(reply) => {
                    let pause =
                        Duration::from_secs(asked_pause(reply).unwrap_or(1 << (tries - 1).min(3)));
                    tracing::warn!("{error}; trying again in {pause:?}");
                    pause
                }
            };
            self.cancel.sleep(pause)?;
        }
    }

    pub fn explain(&self, what: &str, failure: &Failure) -> Error {
        let Self { repository, endpoint, .. } = self;
        let cannot =
            |cause| bad_input!("cannot fetch {what} of {repository} from {endpoint}: {cause}");
        let reply = match failure {
            Failure::Final(error) => return error.clone(),
            Failure::Network(cause) => return cannot(cause.clone()).with_kind(Kind::Unavailable),
            Failure::Refused(reply) => reply,
        };
        let status = reply.status().as_u16();
        let reason =
            header(reply, "x-error-message").map(|text| format!(" ({})", shortened(text, 200)));
        let error = cannot(format!("http status: {status}{}", reason.unwrap_or_default()));
        match header(reply, "x-error-code") {
            _ if matches!(status, 408 | 429 | 500..) => error.with_kind(Kind::Unavailable),
            Some("GatedRepo") if self.token.is_some() => {
                error.advise(format!("ask for access at {endpoint}/{repository}"))
            }
            _ => error
                .advise("check the name and the revision; a gated or private model needs HF_TOKEN"),
        }
    }

    /// Also returns the next page, if there is one.
    pub fn ask<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Failure> {
        let mut reply = self.get(url, 0)?;
        let links = reply.headers().get_all("link").iter().filter_map(|links| links.to_str().ok());
        let next = links.flat_map(|links| links.split('<')).find_map(|link| {
            let (target, parameters) = link.split_once('>')?;
            url.join(target).ok().filter(|_| parameters.replace('"', "").contains("rel=next"))
        });
        let page = reply.body_mut().with_config().limit(MAX_PAGE).read_to_vec()?;
        Ok((serde_json::from_slice(&page).map_err(io::Error::from)?, next))
    }

    pub fn list<T: DeserializeOwned>(&self, question: &str) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let mut url = self.url(&format!("api/models/{}/{question}", self.repository))?;
        for _ in 0..MAX_PAGES {
            let (page, next) = self.persist("the listing", |_| self.ask::<Vec<T>>(&url))?;
            all.extend(page);
            let Some(next) = next else { return Ok(all) };
            url = next;
        }
        Err(bad_input!("the listing of {} has over {MAX_PAGES} pages", self.repository))
    }
}

/// In seconds, from `RateLimit: "api";r=0;t=55` or from `Retry-After`.
fn asked_pause(reply: &Response<Body>) -> Option<u64> {
    let limit = header(reply, "ratelimit").filter(|limit| limit.contains("r=0"));
    let reset =
        limit.and_then(|limit| limit.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    Some(reset.or(header(reply, "retry-after"))?.trim().parse::<u32>().ok()? as u64 + 1)
}
