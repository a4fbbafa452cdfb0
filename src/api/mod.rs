//! The servers: one module for each dialect. The only code that names actix or tonic.

mod adapters;
mod body;
mod call;
mod cloud_events;
mod connections;
mod errors;
mod exchange;
mod gate;
mod generation;
mod grpc;
mod hosted;
mod http;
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
    App, HttpRequest, HttpResponse, HttpServer, dev::ServerHandle, middleware::from_fn, web,
};
use futures_util::future::{OptionFuture, join};
use http::{JSON_LENGTH, header, in_path, name_in_path, page, query, with_body};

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
                .wrap(from_fn(gate::wrap))
                .configure(|config| all_routes().mount(config))
                .default_service(web::to(no_route))
        };
        let workers = cores().min(MAX_IO_THREADS);
        let server = HttpServer::new(app)
            .workers(workers)
            .max_connections(connections.most_sockets().div_ceil(workers))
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
