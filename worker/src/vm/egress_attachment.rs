//! A VM's attachment to the egress gateway.
//!
//! It runs apart from the task that owns the sandbox, since neither a change of policy nor recovery
//! from a gateway's death may wait for an operation.

use std::{convert::Infallible, future::pending, sync::Arc};

use anyhow::{Context, Result};
use coppice_egress::{Access, Attach, Egress, Error, Sockets};
use coppice_proto::{
    agent::USER_LINK,
    cluster::{self, Assignment},
};
use tokio::sync::{Mutex, Notify, watch};

use crate::{
    daemon::{egress::RETRY_INTERVAL, supervisor::RunningDaemon},
    host::Host,
    sys::{network::NetworkSlot, process::Process},
};

#[derive(Clone)]
pub struct EgressAttachment {
    host: Arc<Host>,
    /// The name by which the gateway knows the VM.
    name: String,
    assignments: watch::Receiver<Assignment>,
    /// Absent while there is no VM. The lock is held for each exchange with the gateway, to keep
    /// them in order.
    attachment: Arc<Mutex<Option<Attachment>>>,
    retry: Arc<Notify>,
}

/// What is needed to attach a VM again after a gateway's restart.
struct Attachment {
    slot: NetworkSlot,
    lookups: Vec<String>,
}

impl EgressAttachment {
    pub fn new(host: &Arc<Host>, name: &str, assignments: watch::Receiver<Assignment>) -> Self {
        let (host, name) = (host.clone(), name.to_owned());
        Self { host, name, assignments, attachment: Arc::default(), retry: Arc::default() }
    }

    /// Attaches this slot to the gateway. If it is attached already, its connections carry on.
    pub async fn connect(&self, slot: NetworkSlot, lookups: Vec<String>) -> Result<()> {
        *self.attachment.lock().await = Some(Attachment { slot, lookups });
        let enforced = self.enforce().await.inspect_err(|_| self.retry.notify_one());
        enforced.map(drop).context("attaching it to the egress gateway")
    }

    /// Stops attaching the VM. The gateway is told to detach it when its directory is removed.
    pub async fn disconnect(&self) {
        self.attachment.lock().await.take();
    }

    /// Applies each change of the sandbox's policy and secrets, and sends its revision once it is
    /// in force.
    pub async fn follow(&self, enforced: &watch::Sender<u64>) -> Infallible {
        let mut assignments = self.assignments.clone();
        loop {
            let (assignment, gateway) = match self.enforce().await {
                Ok(in_force) => in_force,
                Err(error) => {
                    tracing::warn!("applying its network policy: {error:#}");
                    tokio::time::sleep(RETRY_INTERVAL).await;
                    continue;
                }
            };
            enforced.send_replace(assignment.access.as_ref().map_or(0, |access| access.revision));
            let changed = async {
                if assignments.wait_for(|latest| latest.access != assignment.access).await.is_err()
                {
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

    /// Applies the latest assignment. Returns it, with the gateway process that enforces it.
    async fn enforce(&self) -> Result<(Assignment, Process)> {
        let (this, attachment) = (self.clone(), self.attachment.clone().lock_owned().await);
        // A caller that gives up must not free the lock while an attachment is on its way.
        tokio::spawn(async move { this.exchange(attachment.as_ref()).await }).await?
    }

    async fn exchange(&self, attachment: Option<&Attachment>) -> Result<(Assignment, Process)> {
        let gateway = self.host.gateway.get().await?;
        let assignment = self.assignments.borrow().clone();
        let cluster::Access { network, secrets, .. } =
            assignment.access.clone().unwrap_or_default();
        let access = Access { network: network.unwrap_or_default(), secrets };
        let allows_udp = !access.network.allow_udp.is_empty();
        // Update even without an attachment, since an earlier worker process may have attached the
        // VM.
        match (
            gateway.kill_if_stuck(gateway.client.update(&self.name, access.clone()).await),
            attachment,
        ) {
            (Err(Error::NotAttached(_)), None) => {}
            (Err(Error::NotAttached(name)), Some(Attachment { slot, lookups })) => {
                let sockets = slot.enter(|| Ok(Sockets::open(USER_LINK.host_ip)?)).await?;
                let attach = Attach { name, sockets, access, lookups: lookups.clone() };
                gateway.kill_if_stuck(gateway.client.attach(attach).await)?;
            }
            (updated, _) => updated?,
        }
        if let Some(Attachment { slot, .. }) = attachment.filter(|_| allows_udp) {
            self.open_udp_ports(&gateway, slot).await?;
        }
        Ok((assignment, gateway.process))
    }

    async fn open_udp_ports(
        &self,
        gateway: &RunningDaemon<Egress>,
        slot: &NetworkSlot,
    ) -> Result<()> {
        let ports = match gateway.kill_if_stuck(gateway.client.missing_udp_ports(&self.name).await)
        {
            // An adopted gateway may predate UDP. It still enforces the rest of the policy.
            Err(error @ Error::Refused(_)) => {
                tracing::warn!("its UDP rules have no effect: {error}");
                Vec::new()
            }
            ports => ports?,
        };
        if !ports.is_empty() {
            let sockets = slot.enter(move || Ok(Sockets::open_udp(&ports)?)).await?;
            gateway.kill_if_stuck(gateway.client.add_udp_sockets(&self.name, sockets).await)?;
        }
        Ok(())
    }
}
