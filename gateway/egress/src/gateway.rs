//! What all the sandboxes of one gateway share.

use std::time::Duration;

use rustls::ClientConfig;

use crate::{
    Config, Limits, Result,
    certificates::Certificates,
    connection::Pipes,
    outside::{Bounds, Resolver, trust},
};

pub struct Gateway {
    pub bounds: Bounds,
    pub resolver: Resolver,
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
            bounds: Bounds::new(config.open_ranges.clone(), config.fleet.clone()),
            resolver: Resolver::new(config.resolver),
            trust: trust::load(config.upstream_ca.as_deref())?,
            certificates: Certificates::default(),
            pipes: Pipes::default(),
            limits: config.limits,
            handshake_time: config.handshake_time,
        })
    }
}
