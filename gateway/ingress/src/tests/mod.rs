//! The ingress over real sockets, with the test speaking for the scheduler and the worker.

mod commands;
mod connections;
mod contract;
mod events;
mod files;
mod lifecycle;
mod peer;
mod requests;
mod rig;
mod routing;
