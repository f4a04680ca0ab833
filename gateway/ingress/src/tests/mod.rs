//! The ingress over real sockets, with the test speaking for the scheduler and the worker.

mod access;
mod answers;
mod audit;
mod changes;
mod commands;
mod connections;
mod continuity;
mod contract;
mod e2b;
mod entries;
mod events;
mod files;
mod fleet;
mod keys;
mod lifecycle;
mod peer;
mod ports;
mod requests;
mod rig;
mod routing;
mod tls;
