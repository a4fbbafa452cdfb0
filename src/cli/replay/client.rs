//! One side of a replay: a server, and the model that is asked there.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_api::Server;
use berth_codec::replay::{Body, Recorded};
use berth_config::replay::Variant;
use berth_core::{
    bad_input, bail,
    error::{Error, Result},
};
use berth_serve::{App, example::IN_PATHS, registry::Model};
use berth_store::Agents;
use percent_encoding::utf8_percent_encode;
use url::Url;

const MAX_CONNECTIONS: usize = 4096;
const MAX_REPLY: u64 = 1 << 30;

#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    /// If it has a path, every request goes there.
    url: Url,
    /// As a path has it.
    name: String,
    headers: Vec<(&'static str, String)>,
    /// It replaces each request's own. An empty name is the base model.
    adapter: Option<String>,
}

pub struct Answer {
    pub status: u16,
    pub body: Body,
    pub time: Duration,
}

/// A model of this process, behind a port of its own.
pub struct Local {
    pub model: Arc<Model>,
    pub client: Client,
    server: Server,
}

impl Local {
    pub async fn start(app: &Arc<App>, variant: &Variant) -> Result<Self> {
        let usual = app.registry.default_model().map_err(|_| {
            bad_input!("there are several models, or none").advise("name one with --default-model")
        })?;
        let model = app.registry.get(&usual.name, variant.version.as_deref())?;
        let server = Server::start_private(app.with_only(model.clone()))?;
        let url = format!("http://{}", server.address);
        let mut client = Client::new(&url, &model, app.settings.api_key.as_deref())?;
        if let Some(name) = variant.adapter.as_ref().filter(|name| !name.is_empty()) {
            model.adapters()?.get(name).await?;
        }
        client.adapter.clone_from(&variant.adapter);
        Ok(Self { model, client, server })
    }

    pub async fn stop(self) {
        self.server.stop().await;
    }
}

impl Client {
    /// Its requests have the name and the time of `like`.
    pub fn new(url: &str, like: &Model, key: Option<&str>) -> Result<Self> {
        let url = Url::parse(url).map_err(|error| bad_input!("{url} is no URL: {error}"))?;
        let timeout = like.settings.request_timeout.value.saturating_mul(2);
        let agents = Agents::new(|config| {
            let config = config.timeout_global(Some(timeout)).max_idle_connections(MAX_CONNECTIONS);
            config.max_idle_connections_per_host(MAX_CONNECTIONS)
        });
        Ok(Self {
            agent: agents.for_url(&url).clone(),
            url,
            name: utf8_percent_encode(&like.name, IN_PATHS).to_string(),
            headers: Vec::from_iter(key.map(|key| ("authorization", format!("Bearer {key}")))),
            adapter: None,
        })
    }

    pub fn as_sent<'a>(&self, recorded: &'a Recorded) -> Cow<'a, Recorded> {
        let turn = |name: &String| Cow::Owned(recorded.for_adapter(name));
        self.adapter.as_ref().map_or(Cow::Borrowed(recorded), turn)
    }

    /// It fails only if no reply comes.
    pub fn send(&self, recorded: &Recorded) -> Result<Answer> {
        let recorded = self.as_sent(recorded);
        let path = recorded.path_for(&self.name);
        if !path.starts_with('/') {
            bail!("request {} has the path {path:?}, which must start with a slash", recorded.id);
        }
        let url = match self.url.path() {
            "/" => format!("{}{path}", &self.url[..url::Position::BeforePath]),
            _ => self.url.to_string(),
        };
        let failed = |error: ureq::Error| {
            let host = &self.url[url::Position::BeforeHost..url::Position::AfterPort];
            Error::internal(format!("request {} got no reply from {host}: {error}", recorded.id))
        };
        let mut request = self.agent.post(url).content_type(&recorded.request.content_type);
        let is_replaced = |name: &str| self.headers.iter().any(|(own, _)| *own == name);
        for (name, value) in recorded.headers.iter().filter(|(name, _)| !is_replaced(name)) {
            request = request.header(name, value);
        }
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let started = Instant::now();
        let mut reply = request.send(&recorded.request.bytes[..]).map_err(failed)?;
        let bytes =
            reply.body_mut().with_config().limit(MAX_REPLY).read_to_vec().map_err(failed)?;
        let time = started.elapsed();
        let content_type =
            reply.headers().get("content-type").and_then(|value| value.to_str().ok());
        let body =
            Body { content_type: content_type.unwrap_or_default().into(), bytes: bytes.into() };
        Ok(Answer { status: reply.status().as_u16(), body, time })
    }
}

impl Answer {
    pub fn is_good(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Its status, with the message of an error.
    pub fn summary(&self) -> String {
        if self.is_good() {
            return self.status.to_string();
        }
        let body = self.body.as_json().unwrap_or_default();
        let places = ["/message", "/error/message", "/error"];
        let message = places.iter().find_map(|place| body.pointer(place)?.as_str());
        let whole = String::from_utf8_lossy(&self.body.bytes);
        format!(
            "{} ({})",
            self.status,
            berth_core::error::shortened(message.unwrap_or(&whole), 300)
        )
    }
}
