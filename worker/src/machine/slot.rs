//! The room that one placement has on this host: a folder, and a way out.

use std::{convert::Infallible, sync::Arc};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use coppice_proto::{UploadId, cluster::Assignment};
use tokio::sync::watch;

use crate::{
    host::Host,
    pool::Pool,
    reconciler::{Berth, Guest, PlacementId, Upload},
    vm::{
        ANSWER_LIMIT, Folder, Identity, Uplink, Vm,
        snapshot::{Diff, Keys, Snapshot},
    },
};

pub struct HostBerth {
    host: Arc<Host>,
    pool: Arc<Pool>,
    id: Identity,
    uplink: Uplink,
}

impl HostBerth {
    pub fn new(host: Arc<Host>, pool: Arc<Pool>, orders: watch::Receiver<Assignment>) -> Self {
        let order = orders.borrow().clone();
        let folder = Folder::new(&host.vms, PlacementId::of(&order).to_string());
        let uplink = Uplink::new(&host, folder.name(), orders);
        let id = Identity { folder, hostname: order.sandbox, size: order.size.unwrap_or_default() };
        Self { host, pool, id, uplink }
    }

    async fn take_or_restore(&self, order: &Assignment) -> Result<Vm> {
        let Self { host, pool, id, uplink } = self;
        if let Some(mut vm) = pool.take(order, &id.folder)? {
            let handed = vm.hand_to(id.clone(), uplink).await;
            ensure!(!host.fence.has_killed(id.folder.name()).await, "its lease has ended");
            match handed {
                Ok(()) => return Ok(vm),
                Err(error) => tracing::warn!("a pooled VM was of no use: {error:#}"),
            }
            self.clear().await?;
        }
        let (head, keys) = (Snapshot::head_of(order)?, Keys::decode(&order.keys)?);
        let vm = Vm::start(host, id.clone(), &head, &keys, Some(uplink)).await?;
        // Its files are worth reaching even if what it starts is broken.
        if head.machine.is_none()
            && let Err(error) = vm.vitals().within(ANSWER_LIMIT, vm.agent().launch()).await
        {
            tracing::warn!("running its template's start command: {error:#}");
        }
        Ok(vm)
    }

    async fn clear(&self) -> Result<()> {
        self.uplink.unplug().await;
        self.id.folder.remove(&self.host).await
    }
}

#[async_trait]
impl Berth for HostBerth {
    async fn start(&self, order: &Assignment) -> Result<Box<dyn Guest>> {
        if self.id.folder.exists() {
            // An earlier process got this far, but no user has seen the result.
            self.clear().await?;
        }
        let started = self.take_or_restore(order).await;
        if started.is_err() {
            // The placement's end would see to this too, but that takes a leader.
            _ = self.clear().await;
        }
        Ok(Box::new(started?))
    }

    async fn adopt(&self, _: &Assignment) -> Result<Box<dyn Guest>> {
        Ok(Box::new(Vm::adopt(&self.host, self.id.clone(), &self.uplink).await?))
    }

    fn salvage(&self, order: &Assignment, upload: &UploadId) -> Result<Upload> {
        let (head, diff) = (Snapshot::head_of(order)?, Diff::of_disk(self.id.folder.layers()));
        let upload = Keys::decode(&order.keys)?.upload(&self.host.store, upload.as_str())?;
        Ok(Box::pin(async move { diff.upload(&head, upload).await }))
    }

    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible {
        self.uplink.follow(enforced).await
    }

    async fn unplug(&self) {
        self.uplink.unplug().await;
    }
}
