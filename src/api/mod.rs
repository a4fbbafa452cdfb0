//! The servers: one module for each dialect. The only code that names actix or tonic.

mod adapters;
mod body;
mod call;
mod cloud_events;
mod connections;
mod errors;
mod exchange;
mod generation;
mod grpc;
mod hosted;
mod kserve;
mod kserve_v1;
mod media;
mod memory;
mod multi_model;
mod offline;
mod openai;
mod openapi;
mod operations;
mod pool;
mod records;
mod routes;
mod sagemaker;
mod sagemaker_tasks;
mod sagemaker_text;
mod streaming;
mod target;
mod tasks;
mod v2;
mod workflows;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpResponseBuilder, HttpServer, dev::ServerHandle,
    middleware::from_fn, web,
};
use futures_util::future::{OptionFuture, join};
use serde_json::{Value, json};

pub use offline::{Offline, probe_workflows};
pub use records::{Layout, Tally};

use crate::{
    config::{Models, Settings},
    error::{Error, Failure, Kind, Result, quoted},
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
    memory: Arc<memory::Memory>,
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
            .iter()
            .map(|model| {
                model.settings.max_queue.value.saturating_add(
                    model.settings.max_batch_size * usize::from(model.kind == Models::Decoder),
                )
            })
            .fold(0, usize::saturating_add);
        let pool = pool::Pool::new(
            cores(),
            if waiting == 0 { settings.usual.max_queue.value } else { waiting },
        );
        let started = std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
        let memory = memory::Memory::new(registry.request_memory(&settings));
        Self { settings, registry, metrics, health, pool, memory, started }
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

type Shared = web::Data<State>;

pub struct Server {
    pub address: SocketAddr,
    pub grpc_address: Option<SocketAddr>,
    handle: ServerHandle,
    grpc: Option<grpc::Server>,
}

impl Server {
    pub fn start(
        settings: Arc<Settings>,
        registry: Arc<Registry>,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> Result<Self, Failure> {
        let state = Shared::new(State::new(settings.clone(), registry, metrics, health));
        let cannot_listen = |port: u16, flag: &str, error| {
            Failure::new(format!("cannot listen on {}:{port}: {error}", settings.host))
                .line(format!("choose another --host or {flag}"))
        };
        let connections = connections::Connections::new(&settings);
        connections.allow_open_files();
        let start_grpc = |port| {
            grpc::Server::start(state.clone(), connections.clone(), port)
                .map_err(|error| cannot_listen(port, "--grpc-port", error))
        };
        let grpc = settings.grpc_port.map(start_grpc).transpose()?;
        let app = move || {
            App::new()
                .app_data(state.clone())
                .wrap(from_fn(call::wrap))
                .configure(|config| all_routes().mount(config))
                .default_service(web::to(no_route))
        };
        let server = HttpServer::new(app)
            .workers(cores().min(MAX_IO_THREADS))
            .max_connections(connections.most_sockets())
            .on_connect(move |socket, data| {
                if let Some(socket) = socket.downcast_ref::<tokio::net::TcpStream>() {
                    data.insert(connections.open(socket));
                }
            })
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
            .bind((settings.host.as_str(), settings.http_port))
            .map_err(|error| cannot_listen(settings.http_port, "--http-port", error))?;
        let address = server.addrs()[0];
        let running = server.run();
        let handle = running.handle();
        tokio::spawn(running);
        Ok(Self { address, grpc_address: grpc.as_ref().map(|grpc| grpc.address), handle, grpc })
    }

    /// Closes the ports, and ends once every request in hand has been answered.
    pub async fn drain(self) {
        join(self.handle.stop(true), OptionFuture::from(self.grpc.map(grpc::Server::drain))).await;
    }
}

/// The router tries them in order, so inference comes first.
fn all_routes() -> routes::Routes {
    let mut all = routes::Routes::default();
    all.section("SageMaker", sagemaker::routes);
    all.section("KServe v2", kserve::routes);
    all.section("KServe v1", kserve_v1::routes);
    all.section("OpenAI", openai::routes);
    all.section("SageMaker multi-model", multi_model::routes);
    all.section("Adapters", adapters::routes);
    all.section("Operations", operations::routes);
    all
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

/// A name in the path. The router leaves these three characters encoded.
fn in_path(request: &HttpRequest, key: &str) -> Option<String> {
    let name = request.match_info().get(key)?;
    Some(match name.contains('%') {
        true => name
            .replace("%2F", "/")
            .replace("%2f", "/")
            .replace("%2B", "+")
            .replace("%2b", "+")
            .replace("%25", "%"),
        false => name.to_owned(),
    })
}

fn name_in_path(request: &HttpRequest) -> String {
    in_path(request, "name").unwrap_or_default()
}

/// One page of a listing, as SageMaker asks for it. `list` gives up to a number of named items that
/// come after a name.
fn page(
    request: &HttpRequest,
    key: &str,
    list: impl FnOnce(&str, usize) -> Vec<(String, Value)>,
) -> Result<HttpResponse> {
    const PAGE_SIZE: usize = 100;
    let query = query(request);
    let given = |name| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
    let limit = given("limit")
        .map_or(Some(PAGE_SIZE), |limit| limit.parse().ok().filter(|&limit| limit > 0));
    let limit = limit.ok_or_else(|| Error::bad_input("limit is a whole number above zero"))?;
    let items = list(given("next_page_token").unwrap_or_default(), limit.saturating_add(1));
    let token = (items.len() > limit).then(|| items[limit - 1].0.clone());
    let mut reply =
        json!({key: items.into_iter().take(limit).map(|(_, item)| item).collect::<Value>()});
    token.into_iter().for_each(|token| reply["nextPageToken"] = token.into());
    Ok(HttpResponse::Ok().json(reply))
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
