//! A sandbox's way out: its attachment to the egress gateway.
//!
//! It is kept apart from the task that owns the sandbox, since a change of policy must not wait
//! for an operation, and nor must the way back after a gateway's death.

use std::{convert::Infallible, future::pending, sync::Arc};

use anyhow::{Context, Result};
use coppice_egress::{Access, Attach, Error, Sockets};
use coppice_proto::{
    agent::USER_LINK,
    cluster::{self, Assignment},
};
use tokio::sync::{Mutex, Notify, watch};

use crate::{
    daemon::egress::RETRY_INTERVAL,
    host::Host,
    sys::{network::Slot, process::Process},
};

#[derive(Clone)]
pub struct Uplink {
    host: Arc<Host>,
    /// That of the placement.
    name: String,
    orders: watch::Receiver<Assignment>,
    /// Absent while there is no VM. Locked for each exchange with the gateway, so none overtakes.
    plug: Arc<Mutex<Option<Plug>>>,
    retry: Arc<Notify>,
}

/// What it takes to attach a VM, as often as need be.
struct Plug {
    slot: Slot,
    lookups: Vec<String>,
}

impl Uplink {
    pub fn new(host: &Arc<Host>, name: &str, orders: watch::Receiver<Assignment>) -> Self {
        let (host, name) = (host.clone(), name.to_owned());
        Self { host, name, orders, plug: Arc::default(), retry: Arc::default() }
    }

    /// Has the gateway serve this slot. If it does already, its connections carry on.
    pub async fn plug_in(&self, slot: Slot, lookups: Vec<String>) -> Result<()> {
        *self.plug.lock().await = Some(Plug { slot, lookups });
        let enforced = self.enforce().await.inspect_err(|_| self.retry.notify_one());
        enforced.map(drop).context("attaching it to the egress gateway")
    }

    /// Nothing attaches the VM again once this returns. Its folder is what detaches it.
    pub async fn unplug(&self) {
        self.plug.lock().await.take();
    }

    /// Holds the gateway to the sandbox's orders, and sends each revision that comes into force.
    pub async fn follow(&self, enforced: &watch::Sender<u64>) -> Infallible {
        let mut orders = self.orders.clone();
        loop {
            let (order, gateway) = match self.enforce().await {
                Ok(in_force) => in_force,
                Err(error) => {
                    tracing::warn!("applying its network policy: {error:#}");
                    tokio::time::sleep(RETRY_INTERVAL).await;
                    continue;
                }
            };
            enforced.send_replace(order.access.as_ref().map_or(0, |access| access.revision));
            let changed = async {
                if orders.wait_for(|latest| latest.access != order.access).await.is_err() {
                    pending().await
                }
            };
            tokio::select! {
                () = changed => {}
                () = self.retry.notified() => {}
                () = gateway.exited() => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Returns the orders that are now in force, and the gateway that holds to them.
    async fn enforce(&self) -> Result<(Assignment, Process)> {
        let (this, plug) = (self.clone(), self.plug.clone().lock_owned().await);
        // A caller that gives up must not free the lock while an attachment is on its way.
        tokio::spawn(async move { this.exchange(plug.as_ref()).await }).await?
    }

    async fn exchange(&self, plug: Option<&Plug>) -> Result<(Assignment, Process)> {
        let gateway = self.host.gateway.get().await?;
        let order = self.orders.borrow().clone();
        let cluster::Access { network, secrets, .. } = order.access.clone().unwrap_or_default();
        let access = Access { network: network.unwrap_or_default(), secrets };
        // Even with no plug, since an earlier worker process may have attached it.
        match (gateway.vet(gateway.client.update(&self.name, access.clone()).await), plug) {
            (Err(Error::NotAttached(_)), None) => {}
            (Err(Error::NotAttached(name)), Some(Plug { slot, lookups })) => {
                let sockets = slot.enter(|| Ok(Sockets::open(USER_LINK.host_ip)?)).await?;
                let attach = Attach { name, sockets, access, lookups: lookups.clone() };
                gateway.vet(gateway.client.attach(attach).await)?;
            }
            (updated, _) => updated?,
        }
        Ok((order, gateway.process))
    }
}
