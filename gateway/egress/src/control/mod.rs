//! How a worker controls a gateway: protobuf frames over a Unix socket, which also carries
//! descriptors, as gRPC cannot.

pub mod client;
pub mod service;
mod wire;
