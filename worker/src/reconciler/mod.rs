//! The worker's side of its conversation with the schedulers: orders in, reports and heartbeats
//! out. It decides everything and touches nothing, since all that it does goes through a
//! [`Machine`] and a [`Fence`]. That is what lets the simulation run it as it is.

mod backoff;
mod context;
mod eviction;
mod lease;
mod machine;
mod meters;
mod placement;
mod pressure;
mod reclaim;
mod reporter;
mod roster;
mod sandbox;
mod shutdown;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc};

use anyhow::{Result, bail};
use coppice_mesh::{Link, Schedulers};
use coppice_proto::{
    Call, Code, Error,
    cluster::{Hello, Orders, fleet_client::FleetClient},
};
use futures::{Stream, TryStreamExt};
use tonic::Status;

#[cfg(test)]
pub(crate) use self::sandbox::Door;
use self::{context::Means, pressure::MemoryEvictor, roster::Roster, shutdown::Shutdown};
pub use self::{
    lease::Revoked,
    machine::{Activity, Berth, Condition, Fence, Guest, Machine, Shortage, Upload},
    meters::zero_meters,
    placement::PlacementId,
    roster::Census,
    sandbox::Visit,
    shutdown::ShutdownLimits,
};

/// Far above one page of orders.
const MAX_ORDERS_BYTES: usize = 64 << 20;

pub struct Setup {
    pub schedulers: Schedulers,
    pub hello: Hello,
    pub machine: Arc<dyn Machine>,
    pub fence: Arc<dyn Fence>,
    /// Keeps this worker's retries out of step with the others'.
    pub seed: u64,
}

pub struct Reconciler {
    hello: Hello,
    means: Arc<Means>,
    roster: Roster,
}

impl Reconciler {
    pub fn new(Setup { schedulers, hello, machine, fence, seed }: Setup) -> Self {
        let cpus = hello.largest.unwrap_or_default().vcpus;
        let means = Arc::new(Means::new(schedulers, machine, fence, cpus, seed));
        Self { hello, roster: Roster::new(means.clone()), means }
    }

    /// Follows orders through any outage. Returns only if it must not follow them any more.
    pub async fn run(&self) -> anyhow::Error {
        let Self { hello, means, roster } = self;
        let evictor = MemoryEvictor::new(means);
        let error = tokio::select! {
            biased;
            Err(error) = self.attend() => error,
            revoked = means.lease.renew(&means.schedulers, hello, &*means.machine, &means.jitter) => {
                revoked.into()
            }
            never = evictor.run(roster) => match never {},
        };
        if error.is::<Revoked>() {
            self.roster.abandon().await;
        }
        error
    }

    /// Lets a call in to the placement that it is meant for.
    pub fn enter(&self, call: &Call) -> coppice_proto::Result<(Visit, Link)> {
        self.roster.door(call)?.enter()
    }

    /// As [`Self::enter`], for a call that must not keep the sandbox awake.
    pub fn look_in(&self, call: &Call) -> coppice_proto::Result<(Visit, Link)> {
        self.roster.door(call)?.look_in()
    }

    /// The placement that `call` is meant for.
    pub fn placement(&self, call: &Call) -> coppice_proto::Result<PlacementId> {
        self.roster.placement(call)
    }

    /// Absent until a leader's first orders, and once it has left.
    pub fn census(&self) -> Option<Census> {
        self.roster.census()
    }

    /// Has every sandbox moved or suspended, and fails if any is left. [`Self::run`] must be
    /// running meanwhile. Drop this to give up early. Either way, call [`Self::leave`] next.
    pub async fn shut_down(&self, limits: ShutdownLimits) -> Result<()> {
        Shutdown { means: &self.means, roster: &self.roster }.run(limits).await
    }

    /// Stops looking after the sandboxes. Their VMs run on, for the next worker to adopt.
    /// After [`Self::shut_down`] has begun, it also flushes their disks, once no call can reach them.
    pub async fn leave(&self) {
        self.roster.leave().await;
        if self.means.lease.is_shutting_down() {
            shutdown::flush_disks(&*self.means.machine).await;
        }
    }

    async fn attend(&self) -> Result<Infallible> {
        let mut fleet = FleetClient::new(self.means.schedulers.clone())
            .max_decoding_message_size(MAX_ORDERS_BYTES);
        let mut backoff = self.means.jitter.backoff();
        'attend: loop {
            let error = match fleet.attend(self.hello.clone()).await {
                Ok(mut stream) => loop {
                    match next_orders(stream.get_mut()).await {
                        Ok(Some(orders)) => {
                            if orders.complete {
                                self.means.machine.belong_to(&orders.cluster_id)?;
                                backoff.reset();
                            }
                            if let Some(revocations) = &orders.revocations {
                                self.means.schedulers.revoke(revocations);
                            }
                            let (means, roster) = (&self.means, &self.roster);
                            if reclaim::offer_placements(means, roster, orders.incarnation).await? {
                                continue 'attend;
                            }
                            self.means.schedulers.learn(&orders.schedulers);
                            self.means.machine.heed(&orders);
                            self.roster.obey(orders)?;
                        }
                        Ok(None) => break Code::NoLeader.because("the orders ended"),
                        Err(status) => break status.into(),
                    }
                },
                Err(status) => Error::from(status),
            };
            match error.code {
                Code::Unauthorized => bail!(Revoked(error)),
                Code::Forbidden | Code::InvalidRequest => {
                    bail!("the scheduler does not take this worker: {error}")
                }
                _ if backoff.is_news() => tracing::warn!("following the scheduler: {error}"),
                _ => {}
            }
            backoff.wait().await;
        }
    }
}

/// Joins the pages of the next orders. Part of them would pass for all, and have the rest released.
async fn next_orders(
    pages: &mut (impl Stream<Item = Result<Orders, Status>> + Unpin),
) -> Result<Option<Orders>, Status> {
    let mut assignments = Vec::new();
    while let Some(mut page) = pages.try_next().await? {
        assignments.append(&mut page.assignments);
        if !page.more {
            return Ok(Some(Orders { assignments, ..page }));
        }
    }
    Ok(None)
}
