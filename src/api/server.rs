//! Opens the ports, and closes them without losing a request.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use actix_web::{HttpServer, dev::ServerHandle};
use berth_config::{Like, Settings};
use berth_core::error::{Error, Result};
use berth_serve::App;
use futures_util::future::{OptionFuture, join, join_all};

use crate::{
    connections::Connections,
    dialects, grpc,
    http::{Routes, gate},
};

/// Longer than any load balancer's, so that it is never the server that closes under a request.
const KEEP_ALIVE: Duration = Duration::from_secs(3610);
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client may go on sending a body that has been refused, before it is cut off.
const LINGER: Duration = Duration::from_secs(5);
/// More threads than this only contend for the queue.
const MAX_IO_THREADS: usize = 8;

pub struct Server {
    pub address: SocketAddr,
    pub grpc_address: Option<SocketAddr>,
    pub management_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    handles: Vec<ServerHandle>,
    grpc: Option<grpc::Server>,
}

fn cannot_listen(settings: &Settings, port: u16, flag: &str, error: io::Error) -> Error {
    Error::internal(format!("cannot listen on {}:{port}: {error}", settings.host))
        .advise(format!("choose another --host or {flag}"))
}

impl Server {
    pub fn start(app: Arc<App>) -> Result<Self> {
        let settings = &app.settings;
        let threads = io_threads();
        let connections = Connections::new(settings);
        connections.allow_open_files();
        let start_grpc = |port| {
            grpc::Server::start(app.clone(), connections.clone(), port, threads)
                .map_err(|error| cannot_listen(settings, port, "--grpc-port", error))
        };
        let grpc = settings.grpc_port.map(start_grpc).transpose()?;
        let mut handles = Vec::new();
        let mut open = |port, flag, threads, routes| {
            let opened =
                listen(app.clone(), connections.clone(), (&settings.host, port), threads, routes);
            let (address, handle) =
                opened.map_err(|error| cannot_listen(settings, port, flag, error))?;
            handles.push(handle);
            Ok::<_, Error>(address)
        };
        let management = settings.management_port;
        let management = management
            .map(|port| open(port, "--management-port", 1, dialects::management as RoutesFor));
        let metrics =
            settings.metrics_port.map(|port| open(port, "--metrics-port", 1, dialects::metrics));
        Ok(Self {
            management_address: management.transpose()?,
            metrics_address: metrics.transpose()?,
            address: open(settings.http_port, "--http-port", threads, dialects::routes)?,
            grpc_address: grpc.as_ref().map(|grpc| grpc.address),
            handles,
            grpc,
        })
    }

    /// On a free port of the loopback, for berth's own requests.
    pub fn start_private(app: Arc<App>) -> Result<Self> {
        let connections = Connections::new(&app.settings);
        connections.allow_open_files();
        let opened = listen(app, connections, ("127.0.0.1", 0), io_threads(), dialects::routes);
        let (address, handle) = opened
            .map_err(|error| Error::internal(format!("cannot listen on the loopback: {error}")))?;
        let handles = vec![handle];
        Ok(Self {
            address,
            grpc_address: None,
            management_address: None,
            metrics_address: None,
            handles,
            grpc: None,
        })
    }

    /// Closes the ports at once.
    pub async fn stop(self) {
        join_all(self.handles.iter().map(|handle| handle.stop(false))).await;
    }

    /// Closes the ports, and ends once every request in hand has been answered.
    pub async fn drain(self) {
        let http = join_all(self.handles.iter().map(|handle| handle.stop(true)));
        join(http, OptionFuture::from(self.grpc.map(grpc::Server::drain))).await;
    }
}

fn io_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_IO_THREADS)
}

type RoutesFor = fn(Option<Like>) -> Routes;

fn listen(
    app: Arc<App>,
    connections: Arc<Connections>,
    address: (&str, u16),
    threads: usize,
    routes: RoutesFor,
) -> io::Result<(SocketAddr, ServerHandle)> {
    let settings = app.settings.clone();
    let like = settings.platform.like;
    let router =
        move || actix_web::App::new().configure(|config| gate::mount(config, &app, routes(like)));
    let server = HttpServer::new(router)
        .workers(threads)
        .max_connections(connections.most_sockets().div_ceil(threads))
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
        .bind(address)?;
    let address = server.addrs()[0];
    let running = server.run();
    let handle = running.handle();
    tokio::spawn(running);
    Ok((address, handle))
}
