//! What the API does, apart from how it is asked. A front, such as [`crate::native`], translates
//! its requests into these calls.
//!
//! Each takes a [`Caller`], which only [`Operations::authenticate`] makes.

mod backoff;
mod channel;
mod check;
mod cluster;
mod commands;
mod distrust;
mod events;
mod excerpt;
mod files;
mod network;
mod reach;
mod routes;
mod sandboxes;
mod snapshots;
mod watch;

use std::{collections::HashMap, sync::Arc};

use coppice_proto::{
    ApiKey, Call, Code, Error, Idempotency, Result, cluster::scheduler_client::SchedulerClient,
};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Request, Response, Status, transport::Channel};

use self::routes::Routes;
pub use self::{
    check::invalid,
    events::{EventId, Events, Happening},
    files::{Content, Download},
};
use crate::limits::{self, Limits};

/// Room for a full page of sandboxes, each with the largest environment and labels.
const SCHEDULER_MESSAGE_BYTES: usize = 256 << 20;

pub struct Operations {
    pub limits: Limits,
    scheduler: SchedulerClient<Channel>,
    routes: RwLock<Routes>,
    /// By endpoint.
    workers: Mutex<HashMap<String, Channel>>,
    streams: Arc<Semaphore>,
}

/// Who is asking, and as part of what.
#[derive(Clone, Debug)]
pub struct Caller {
    call: Call,
    admin: bool,
}

/// Which page of a list to get.
#[derive(Clone, Debug, Default)]
pub struct Paging {
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}

impl Operations {
    pub fn new(scheduler: &str, limits: Limits) -> Result<Self> {
        Ok(Self {
            limits,
            scheduler: SchedulerClient::new(channel::to(scheduler)?)
                .max_decoding_message_size(SCHEDULER_MESSAGE_BYTES),
            routes: RwLock::default(),
            workers: Mutex::default(),
            streams: Arc::new(Semaphore::new(limits.open_streams)),
        })
    }

    /// Succeeds from the time that the copy of the routes has first caught up.
    pub fn ready(&self) -> Result<()> {
        if self.routes.read().has_caught_up() {
            return Ok(());
        }
        Err(Code::Unavailable.because("this gateway has not heard from a scheduler yet; try again"))
    }

    pub fn authenticate(&self, key: &ApiKey, traceparent: String) -> Result<Caller> {
        self.ready()?;
        let routes = self.routes.read();
        let known = routes.key(&key.digest());
        let known = known.ok_or_else(|| Code::Unauthorized.because("the API key is not valid"))?;
        let call = Call { tenant: known.tenant.clone(), traceparent, ..Call::default() };
        Ok(Caller { call, admin: known.admin })
    }

    fn scheduler(&self) -> SchedulerClient<Channel> {
        self.scheduler.clone()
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

impl Caller {
    #[must_use]
    pub fn with_idempotency(mut self, idempotency: Option<Idempotency>) -> Self {
        self.call.idempotency = idempotency;
        self
    }

    /// The call that the caller asked for.
    fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }

    /// For calls made along the way, which must not use up the idempotency key.
    fn aside(&self) -> Self {
        self.clone().with_idempotency(None)
    }
}

impl Paging {
    fn checked_limit(&self) -> Result<u32> {
        check::within("limit", self.limit.unwrap_or(limits::DEFAULT_PAGE_ITEMS), limits::PAGE_ITEMS)
    }
}

/// The scheduler's answer.
fn answer<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(scheduler_error)
}

fn scheduler_error(status: Status) -> Error {
    if std::error::Error::source(&status).is_none() {
        return status.into();
    }
    tracing::debug!(%status, "a call to the scheduler broke");
    Code::Unavailable.because("the scheduler cannot be reached; try again")
}
