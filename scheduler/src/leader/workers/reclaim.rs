//! Signs the records that workers keep of their sandboxes, and accepts them back after a restore.
//!
//! A record is a keyed hash followed by a `PlacementRecord`. The hash is what keeps a worker from
//! claiming another's sandbox, and with it that tenant's keys and secrets.

use std::sync::Arc;

use bytes::Bytes;
use coppice_mesh::Peer;
use coppice_proto::{Code, Error, Result, cluster::Images};
use coppice_storage::Keyring;
use prost::Message;

use super::authorize::check_host;
use crate::{
    leader::context::Context,
    ledger::Ledger,
    storage::{references, store_error},
    stored::{Command, Operation, PlacementRecord, Sandbox, sandbox::Phase},
};

pub struct Reclaimer {
    cx: Arc<Context>,
}

impl Reclaimer {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone() }
    }

    /// Returns nothing while the sandbox is being created, since no client knows of it yet.
    pub fn sign_record(&self, ledger: &Ledger, sandbox: &Sandbox) -> Bytes {
        if sandbox.operation().is_some_and(Operation::is_create) {
            return Bytes::new();
        }
        let mut tenant = ledger.tenants.get(&sandbox.tenant).unwrap_or_default();
        // A default policy can be large, and can hold credentials that this sandbox does not use.
        tenant.defaults = None;
        let mut sandbox = sandbox.clone();
        if let Some(Phase::Placed(placement)) = &mut sandbox.phase {
            // It may be collected long before a reclaim, and an unreadable root stops collection.
            // A worker that reclaims a sandbox rebases it at once.
            placement.previous_head = None;
        }
        let record = PlacementRecord { sandbox, tenant }.encode_to_vec();
        [self.record_hash(&record).as_bytes(), &record[..]].concat().into()
    }

    fn open_record(&self, signed: &[u8]) -> Option<PlacementRecord> {
        let (hash, record) = signed.split_first_chunk()?;
        // This comparison takes constant time.
        (self.record_hash(record) == *hash).then(|| PlacementRecord::decode(record).ok())?
    }

    fn record_hash(&self, record: &[u8]) -> blake3::Hash {
        let key =
            blake3::derive_key("coppice placement record v1", self.cx.config.cluster_key.secret());
        let mut hasher = blake3::Hasher::new_keyed(&key);
        hasher.update(self.cx.cluster_id.as_str().as_bytes()).update(record).finalize()
    }

    pub async fn reclaim(&self, peer: &Peer, signed: &[u8]) -> Result<()> {
        let foreign = || Code::StaleEpoch.because("the record was not signed by this cluster key");
        let mut record = self.open_record(signed).ok_or_else(foreign)?;
        let check = |ledger: &Ledger| {
            check_host(ledger, peer, &record.sandbox)?;
            ledger.host(record.sandbox.worker().unwrap_or_default())?;
            ledger.check_reclaim(&record)
        };
        self.cx.replica.read(check).await??;
        self.check_stored(&mut record).await?;
        tracing::info!(sandbox = record.sandbox.id, "reclaiming it from its worker");
        self.cx.replica.commit(Command::Reclaim(record)).await
    }

    /// Checks that every image that the record's VM reads still exists. Any may have been collected
    /// during a long partition. A history or a base disk that is gone is only left out.
    async fn check_stored(
        &self,
        PlacementRecord { sandbox, tenant }: &mut PlacementRecord,
    ) -> Result<()> {
        let platform = self.cx.replica.read_local(|ledger| self.cx.keys.data_key(ledger, None))?;
        let own = self.cx.config.cluster_key.unwrap(&tenant.data_key).map_err(store_error)?;
        let keys = [own, platform].into_iter().collect();
        for image in [&mut sandbox.history, &mut sandbox.base_disk] {
            let lone = image.clone().map(|disk| Images { disk, machine: None });
            if self.find_loss(lone.as_slice(), &keys).await?.is_some() {
                *image = None;
            }
        }
        match self.find_loss(&sandbox.roots(), &keys).await? {
            None => Ok(()),
            Some(error) => Err(Code::StaleEpoch
                .because(format!("a snapshot that sandbox {} reads is gone: {error}", sandbox.id))),
        }
    }

    /// Returns why the images cannot be read, if one of them is gone for good.
    async fn find_loss(&self, images: &[Images], keys: &Keyring) -> Result<Option<Error>> {
        let images = images.iter().map(references).collect::<Result<Vec<_>>>()?.concat();
        match self.cx.config.store.reachable(&images, keys).await {
            Err(error) if error.is_transient() => Err(store_error(error)),
            outcome => Ok(outcome.err().map(store_error)),
        }
    }
}
