//! What the API does, apart from how it is asked. A front, such as [`crate::native`], translates
//! its requests into these calls.
//!
//! Each takes a [`Caller`], which says on whose behalf it acts.

mod backoff;
mod batch;
mod binding;
mod callers;
mod channel;
mod check;
mod cluster;
mod commands;
mod distrust;
mod entries;
mod events;
mod excerpt;
mod file_watch;
mod files;
mod fleet;
mod generations;
mod interruption;
mod keyring;
mod leader;
mod lifecycle;
mod metrics;
mod network;
mod port_token;
mod ports;
mod ranges;
mod reach;
mod records;
mod routes;
mod running;
mod sandboxes;
mod snapshots;
mod templates;
mod tenants;
mod tunnel;
mod watch;
mod watchers;

use std::{collections::HashMap, sync::Arc};

use coppice_mesh::{Dialer, Link, Schedulers};
use coppice_proto::{Code, Result};
use parking_lot::RwLock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::{
    binding::Binding,
    callers::{Caller, Trace},
    check::invalid,
    events::{EventId, Events, Happening},
    files::{Content, Download},
    fleet::WorkerAction,
    interruption::rolled_back,
    port_token::Signer,
    ports::{Pass, Port},
    ranges::{Portion, Range},
    reach::refusal,
    routes::Placement,
    running::Running,
    templates::BuildLog,
    tunnel::{Arrival, Inbound, Outbound, Tunnel},
    watchers::WatcherId,
};
use self::{
    generations::Generations,
    keyring::{Key, Keyring},
    leader::{Repeat, answer, call, scheduler_error},
    routes::Routes,
};
use crate::limits::{self, Limits};

pub struct Operations {
    pub limits: Limits,
    schedulers: Schedulers,
    dialer: Dialer,
    keyring: tokio::sync::watch::Sender<Keyring>,
    routes: RwLock<Routes>,
    generations: Generations,
    /// By name and endpoint, since a link accepts only the worker that it was made for.
    workers: RwLock<HashMap<(String, String), Link>>,
    streams: Arc<Semaphore>,
    key_lookups: Semaphore,
    port_lookups: Semaphore,
}

/// Which page of a list to get.
#[derive(Clone, Debug, Default)]
pub struct Paging {
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}

impl Operations {
    pub fn new(schedulers: Schedulers, dialer: Dialer, limits: Limits) -> Self {
        Self {
            limits,
            schedulers,
            dialer,
            keyring: Default::default(),
            routes: RwLock::default(),
            generations: Generations::default(),
            workers: RwLock::default(),
            streams: Arc::new(Semaphore::new(limits.open_streams)),
            port_lookups: Semaphore::new(ports::LOOKUPS),
            key_lookups: Semaphore::new(limits::KEY_LOOKUPS),
        }
    }

    /// Succeeds from the time that the copy of the routes has first caught up.
    pub fn ready(&self) -> Result<()> {
        if self.routes.read().has_caught_up() {
            return Ok(());
        }
        Err(Code::Unavailable.because("this gateway has not heard from a scheduler yet; try again"))
    }

    pub fn open_streams(&self) -> usize {
        self.limits.open_streams - self.streams.available_permits()
    }

    /// A place among the open streams, held until it is dropped.
    fn open_stream(&self) -> Result<OwnedSemaphorePermit> {
        Arc::clone(&self.streams).try_acquire_owned().map_err(|_| {
            Code::LimitExceeded.because(format!(
                "this gateway has {} streams open, which is its limit; close some, or try again",
                self.limits.open_streams
            ))
        })
    }
}

impl Paging {
    pub fn checked_limit(&self) -> Result<u32> {
        check::within("limit", self.limit.unwrap_or(limits::DEFAULT_PAGE_ITEMS), limits::PAGE_ITEMS)
    }
}
