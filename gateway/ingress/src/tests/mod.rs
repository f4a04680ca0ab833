//! Tests of the ingress over real sockets. Each test plays the scheduler and the worker.

mod access;
mod audit;
mod commands;
mod connections;
mod contract;
mod diffs;
mod e2b;
mod entries;
mod errors;
mod events;
mod failover;
mod files;
mod fleet;
mod harness;
mod history;
mod keys;
mod lifecycle;
mod lifecycle_events;
mod mock_server;
mod port_addresses;
mod ports;
mod requests;
mod routing;
mod stored_files;
mod timelines;
mod tls;
