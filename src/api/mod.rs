//! The HTTP server: one module for each dialect. The only code that names actix.

mod adapters;
mod body;
mod call;
mod errors;
mod exchange;
mod generation;
mod kserve;
mod kserve_v1;
mod media;
mod offline;
mod openai;
mod operations;
mod pool;
mod records;
mod sagemaker;
mod sagemaker_text;
mod streaming;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpResponseBuilder, HttpServer, Resource, dev::ServerHandle,
    middleware::from_fn, web,
};

pub use offline::Offline;
pub use records::Tally;

use crate::{
    config::{Models, Settings},
    error::{Error, Kind, Result, quoted},
    health::Health,
    metrics::Metrics,
    registry::Registry,
};

/// Longer than any load balancer's, so that it is never the server that closes under a request.
const KEEP_ALIVE: Duration = Duration::from_secs(3610);
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client may go on sending a body that has been refused, before it is cut off.
const LINGER: Duration = Duration::from_secs(5);
/// More threads than this only contend for the queue.
const MAX_IO_THREADS: usize = 8;

const JSON_LENGTH: &str = "inference-header-content-length";

struct State {
    settings: Arc<Settings>,
    registry: Arc<Registry>,
    metrics: Metrics,
    health: Arc<Health>,
    pool: pool::Pool,
    /// In seconds since 1970.
    started: u64,
}

impl State {
    fn new(
        settings: Arc<Settings>,
        registry: Arc<Registry>,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> Self {
        let waiting = registry
            .all()
            .map(|model| {
                model.settings.max_queue.value.saturating_add(
                    model.settings.max_batch_size * usize::from(model.kind == Models::Text),
                )
            })
            .fold(0, usize::saturating_add);
        let pool = pool::Pool::new(cores(), waiting);
        let started = std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        Self { settings, registry, metrics, health, pool, started }
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

type Shared = web::Data<State>;

pub struct Server {
    pub address: SocketAddr,
    handle: ServerHandle,
}

impl Server {
    pub fn start(
        settings: Arc<Settings>,
        registry: Arc<Registry>,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> io::Result<Self> {
        let state = Shared::new(State::new(settings.clone(), registry, metrics, health));
        let app = move || {
            App::new()
                .app_data(state.clone())
                .wrap(from_fn(call::wrap))
                .configure(sagemaker::routes)
                .configure(kserve::routes)
                .configure(kserve_v1::routes)
                .configure(openai::routes)
                .configure(adapters::routes)
                .configure(operations::routes)
                .default_service(web::to(no_route))
        };
        let server = HttpServer::new(app)
            .workers(cores().min(MAX_IO_THREADS))
            .backlog(4096)
            .tcp_nodelay(true)
            .keep_alive(KEEP_ALIVE)
            .client_request_timeout(HEADER_TIMEOUT)
            .client_disconnect_timeout(LINGER)
            // Otherwise a handler runs on after its client has gone.
            .h1_allow_half_closed(false)
            .disable_signals()
            // The caller of `drain` sets the real limit.
            .shutdown_timeout(settings.shutdown_timeout.as_secs() + 2)
            .bind((settings.host.as_str(), settings.http_port))?;
        let address = server.addrs()[0];
        let running = server.run();
        let handle = running.handle();
        tokio::spawn(running);
        Ok(Self { address, handle })
    }

    /// Closes the port, and ends once every request in hand has been answered.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        self.handle.stop(true)
    }
}

/// A route whose wrong methods get an error in its dialect.
fn route<const N: usize>(paths: [&str; N]) -> Resource {
    async fn wrong_method(request: HttpRequest) -> Result<HttpResponse> {
        Err(Error::new(Kind::WrongMethod, format!("this route does not take {}", request.method())))
    }
    web::resource(paths.to_vec()).default_service(web::to(wrong_method))
}

async fn no_route(request: HttpRequest) -> Result<HttpResponse> {
    let path = quoted(request.path());
    Err(Error::new(
        Kind::NotFound,
        format!("there is no route {path}; try /invocations or /v2/models/NAME/infer"),
    ))
}

/// A header's value, unless it is empty or not text.
fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
}

fn query(request: &HttpRequest) -> Vec<(String, String)> {
    web::Query::from_query(request.query_string())
        .map_or_else(|_| Vec::new(), web::Query::into_inner)
}

/// JSON, or JSON of this length with binary tensors after it.
fn with_body(
    mut response: HttpResponseBuilder,
    body: Vec<u8>,
    json_length: Option<usize>,
) -> HttpResponse {
    match json_length {
        Some(length) => {
            response.content_type("application/octet-stream").insert_header((JSON_LENGTH, length))
        }
        None => response.content_type("application/json"),
    };
    response.body(body)
}
