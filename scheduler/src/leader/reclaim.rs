//! The records that workers keep of their sandboxes, and taking them back after a restore.
//!
//! A record is a keyed hash followed by a `PlacementRecord`. The hash is what keeps a worker from
//! claiming another's sandbox, and with it that tenant's keys and secrets.

use bytes::Bytes;
use coppice_mesh::Peer;
use coppice_proto::{Code, Result};
use prost::Message;

use super::{Leader, presence::Standing, references, store_error, workers::check_host};
use crate::{
    ledger::Ledger,
    stored::{Command, Operation, PlacementRecord, Sandbox, worker::Duty},
};

impl Leader {
    /// Empty while the sandbox is being created, when nobody has been told of it.
    pub(super) fn sign_record(&self, ledger: &Ledger, sandbox: &Sandbox) -> Bytes {
        if sandbox.operation().is_some_and(Operation::is_create) {
            return Bytes::new();
        }
        let tenant = ledger.tenants.get(&sandbox.tenant).unwrap_or_default();
        let record = PlacementRecord { sandbox: sandbox.clone(), tenant }.encode_to_vec();
        [self.record_hash(&record).as_bytes(), &record[..]].concat().into()
    }

    fn open_record(&self, signed: &[u8]) -> Option<PlacementRecord> {
        let (hash, record) = signed.split_first_chunk()?;
        // This comparison takes constant time.
        (self.record_hash(record) == *hash).then(|| PlacementRecord::decode(record).ok())?
    }

    fn record_hash(&self, record: &[u8]) -> blake3::Hash {
        let key =
            blake3::derive_key("coppice placement record v1", self.config.cluster_key.secret());
        let mut hasher = blake3::Hasher::new_keyed(&key);
        hasher.update(self.cluster_id.as_bytes()).update(record).finalize()
    }

    pub async fn reclaim(&self, peer: &Peer, signed: &[u8]) -> Result<()> {
        let foreign = || Code::StaleEpoch.because("the record was not signed by this cluster key");
        let record = self.open_record(signed).ok_or_else(foreign)?;
        let check = |ledger: &Ledger| {
            check_host(ledger, peer, &record.sandbox)?;
            ledger.host(record.sandbox.worker().unwrap_or_default())?;
            ledger.check_reclaim(&record)
        };
        self.replica.read(check).await??;
        self.check_stored(&record).await?;
        tracing::info!(sandbox = record.sandbox.id, "reclaiming it from its worker");
        self.replica.commit(Command::Reclaim(record)).await
    }

    /// A worker that was cut off for long may hold a VM whose snapshot has since been collected.
    async fn check_stored(
        &self,
        PlacementRecord { sandbox, tenant }: &PlacementRecord,
    ) -> Result<()> {
        let platform = self.replica.peek(|ledger| self.data_key(ledger, None))?;
        let own = self.config.cluster_key.unwrap(&tenant.data_key).map_err(store_error)?;
        let (images, keys) = (references(&sandbox.head)?, [own, platform].into_iter().collect());
        match self.config.store.reachable(&images, &keys).await {
            Ok(_) => Ok(()),
            Err(error) if error.is_transient() => Err(store_error(error)),
            Err(error) => Err(Code::StaleEpoch
                .because(format!("the last snapshot of sandbox {} is gone: {error}", sandbox.id))),
        }
    }

    /// Holds back the start of a sandbox from a backup until every worker has offered its VMs.
    /// Otherwise an early request would replace one of them with an older state.
    pub(super) fn await_reclaims(&self, ledger: &Ledger, sandbox: &Sandbox) -> Result<()> {
        if !ledger.may_be_reclaimed(sandbox) {
            return Ok(());
        }
        let wait = || Err(Code::Unavailable.because("the workers are reporting after a restore"));
        // This gives a worker that the backup does not know the time to join.
        if self.started.elapsed() < self.config.unreachable_after {
            return wait();
        }
        let rooms = self.rooms.lock();
        for (name, _) in ledger.hosts.iter().filter(|(_, it)| it.worker.duty() != Duty::Lost) {
            let offered_to = rooms.of(name).and_then(|room| room.heartbeat.as_ref()?.offered_to);
            match (offered_to, self.presence.standing(name)) {
                (Some(incarnation), _) if incarnation == ledger.incarnation() => {}
                (None, Standing::Attending) => {}
                (_, Standing::Attending | Standing::Away) => return wait(),
                (_, Standing::Silent) => {
                    return Err(Code::WorkerUnreachable.because(format!(
                        "worker {name} has not reported since the cluster was restored, and may \
                         hold a later state of sandbox {}; bring it back, or declare it lost",
                        sandbox.id
                    )));
                }
            }
        }
        Ok(())
    }
}
