//! KServe's protocols: v1, and v2, which is the Open Inference Protocol.

pub mod generation;
pub mod grpc_cost;
pub mod runtime;
pub mod strings;
pub mod tasks;
pub mod unread;
pub mod v2;
pub mod wanted;
pub mod workflow;
