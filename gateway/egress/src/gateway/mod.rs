//! What all the sandboxes of one gateway share.

mod address_filter;
mod certificates;
mod outbound;
mod pipes;
mod proxy;
mod resolver;
pub mod trust;

use std::time::Duration;

use rustls::ClientConfig;

pub use self::{
    address_filter::aliases,
    outbound::{ANY_PORT, Outbound},
    pipes::PIPE_BYTES,
    proxy::handshake,
    resolver::{Resolved, Resolver, names_in},
};
use self::{certificates::Certificates, pipes::Pipes};
use crate::{
    config::{Config, Limits},
    error::Result,
};

pub struct Gateway {
    pub outbound: Outbound,
    pub trust: ClientConfig,
    pub certificates: Certificates,
    pub pipes: Pipes,
    pub limits: Limits,
    pub handshake_time: Duration,
}

impl Gateway {
    /// Reads every file that the gateway will ever need.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            outbound: Outbound::new(&config.outbound),
            trust: trust::load(config.outbound.upstream_ca.as_deref())?,
            certificates: Certificates::default(),
            pipes: Pipes::default(),
            limits: config.limits,
            handshake_time: config.handshake_time,
        })
    }
}
