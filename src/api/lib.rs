//! The HTTP and gRPC servers. The only crate that names actix or tonic.

mod access;
mod body;
mod connections;
mod dialects;
mod grpc;
mod http;
mod server;
mod v2;

pub use server::Server;
