//! KServe's v2 protocol over gRPC, with the standard health and reflection services.

mod gate;
mod message;
mod proto;
mod service;
mod socket;
mod status;
mod stream;
mod tensors;

use std::{future::ready, io, net::SocketAddr, sync::Arc};

use berth_serve::App;
use futures_util::{StreamExt, TryStreamExt, stream::unfold};
use proto::grpc_inference_service_server::{GrpcInferenceServiceServer, SERVICE_NAME};
use tokio::{sync::oneshot, task::JoinHandle};
use tonic::{
    codec::CompressionEncoding::{Deflate, Gzip},
    service::Routes,
    transport::server::TcpIncoming,
};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::connections::Connections;

/// The services whose health can be asked for. The empty name is the whole server's.
const SERVICES: [&str; 2] = ["", SERVICE_NAME];
/// HTTP/2's own 64 KB would make a large tensor wait for many round trips.
const WINDOW: u32 = 4 << 20;
/// On one connection. More wait in the client.
const MAX_STREAMS: u32 = 1024;

pub struct Server {
    pub address: SocketAddr,
    health: HealthReporter,
    close: oneshot::Sender<()>,
    running: JoinHandle<()>,
}

impl Server {
    pub fn start(
        app: Arc<App>,
        connections: Arc<Connections>,
        port: u16,
        threads: usize,
    ) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind((app.settings.host.as_str(), port))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).thread_name("grpc").enable_all().build()?;
        // It runs until the process ends.
        let runtime = Box::leak(Box::new(runtime));
        let _entered = runtime.enter();

        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?)
            .with_nodelay(Some(true))
            .try_filter_map(move |stream| ready(Ok(socket::Socket::new(stream, &connections))));
        let (close, closed) = oneshot::channel();
        // tonic would keep the port open while it drains, but this drops it.
        let incoming =
            unfold(incoming.take_until(closed), async |mut open| Some((open.next().await?, open)));
        let (health, health_service) = tonic_health::server::health_reporter();
        let routes = routes(&app)?.add_service(health_service).prepare();
        let gate = gate::Gate { routes, app: app.clone() };
        let reporter = health.clone();
        let stall_timeout = app.settings.stall_timeout;
        runtime.spawn(async move {
            report(&reporter, ServingStatus::Serving).await;
            app.health.stopping().await;
            report(&reporter, ServingStatus::NotServing).await;
        });
        let server = tonic::transport::Server::builder()
            // A client that has vanished, or has stopped reading, answers no ping.
            .http2_keepalive_interval(Some(stall_timeout))
            .http2_keepalive_timeout(Some(stall_timeout))
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(4 * WINDOW)
            .max_concurrent_streams(MAX_STREAMS);
        let running = runtime.spawn(async {
            if let Err(error) =
                server.serve_with_incoming_shutdown(gate, incoming, std::future::pending()).await
            {
                tracing::error!(%error, "the gRPC server has stopped");
            }
        });
        Ok(Self { address, health, close, running })
    }

    pub async fn drain(mut self) {
        _ = self.close.send(());
        // A watch of health would otherwise never end.
        for name in SERVICES {
            self.health.clear_service_status(name).await;
        }
        _ = self.running.await;
    }
}

async fn report(reporter: &HealthReporter, status: ServingStatus) {
    for name in SERVICES {
        reporter.set_service_status(name, status).await;
    }
}

fn routes(app: &Arc<App>) -> io::Result<Routes> {
    let inference = GrpcInferenceServiceServer::new(service::Service(app.clone()))
        .accept_compressed(Gzip)
        .accept_compressed(Deflate)
        .max_decoding_message_size(app.settings.max_request_size.value.0 as usize);
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(inference)
        .add_service(reflection().build_v1().map_err(io::Error::other)?)
        .add_service(reflection().build_v1alpha().map_err(io::Error::other)?))
}
