//! Each volume's latest root in the bucket, so that a restore finds what was synced after its backup.
//!
//! ```text
//! volumes/ID-REVISION    a `VolumeRecord`, compressed and sealed
//! ```
//!
//! A record is of a state that the ledger has committed, and its name has only one content. So a late
//! write by a deposed leader changes nothing, and the highest revision is always the one to trust.

use std::{collections::BTreeMap, fmt};

use coppice_proto::{Code, Result};
use coppice_storage::{DataKey, KeyId, SealedDir};
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;

use crate::{
    Config,
    keys::Keys,
    ledger::Ledger,
    storage::store_error,
    stored::{Tenant, Volume, VolumeRecord},
};

pub const CONCURRENT_REQUESTS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordName {
    pub volume: String,
    pub revision: u64,
}

impl RecordName {
    fn parse(name: &str) -> Option<Self> {
        let (volume, revision) = name.split_once('-')?;
        let parsed = Self { volume: volume.into(), revision: revision.parse().ok()? };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for RecordName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:020}", self.volume, self.revision)
    }
}

impl VolumeRecord {
    /// The record holds its tenant's key unwrapped, so that it outlives a change of the cluster key.
    pub fn of(ledger: &Ledger, keys: &Keys, volume: Volume) -> Result<Self> {
        let key = keys.data_key(ledger, Some(&volume.info.tenant))?;
        let tenant = ledger.tenants.get(&volume.info.tenant).unwrap_or_default();
        let tenant = Tenant { data_key: Default::default(), ..tenant };
        let (key_id, key) = (key.id().as_bytes().to_vec().into(), key.secret().to_vec().into());
        Ok(Self { volume, tenant, key_id, key })
    }

    fn data_key(&self) -> Option<DataKey> {
        let id = KeyId::from_bytes(self.key_id[..].try_into().ok()?);
        Some(DataKey::from_parts(id, self.key[..].try_into().ok()?))
    }
}

#[derive(Clone)]
pub struct VolumeRecords(SealedDir);

impl VolumeRecords {
    pub fn new(config: &Config, keys: &Keys, ledger: &Ledger) -> Result<Self> {
        Ok(Self(config.store.sealed_dir("volumes", keys.bucket_key(ledger)?)))
    }

    /// Lists each volume's latest revision, and the records that those have replaced.
    pub async fn list(&self) -> Result<(BTreeMap<String, u64>, Vec<RecordName>)> {
        let (mut latest, mut replaced) = (BTreeMap::new(), Vec::new());
        let names = self.0.names().await.map_err(store_error)?;
        // The names are sorted, so a volume's revisions rise.
        for RecordName { volume, revision } in names.iter().filter_map(|it| RecordName::parse(it)) {
            let earlier = latest.insert(volume.clone(), revision);
            replaced.extend(earlier.map(|revision| RecordName { volume, revision }));
        }
        Ok((latest, replaced))
    }

    pub async fn put(&self, record: &VolumeRecord) -> Result<()> {
        let (volume, revision) = (record.volume.info.id.clone(), record.volume.revision);
        let name = RecordName { volume, revision }.to_string();
        self.0.put(&name, record.encode_to_vec()).await.map_err(store_error)
    }

    pub async fn delete(&self, name: &RecordName) -> Result<()> {
        self.0.delete(&name.to_string()).await.map_err(store_error)
    }

    async fn get(&self, name: RecordName) -> Result<(VolumeRecord, DataKey)> {
        let content =
            self.0.get(&name.to_string()).await.map_err(store_error)?.ok_or_else(|| {
                let why =
                    format!("volumes/{name} has just been replaced; stop every scheduler first");
                Code::Conflict.because(why)
            })?;
        let record = VolumeRecord::decode(content).ok();
        let with_key = record.and_then(|record| record.data_key().map(|key| (record, key)));
        with_key.ok_or_else(|| Code::Internal.because(format!("volumes/{name} is malformed")))
    }
}

/// Brings a backup's volumes up to their latest records, and returns how many that changed or added.
/// What each held at the backup is kept as a version with the backup's id.
pub async fn recover(
    config: &Config,
    ledger: &mut Ledger,
    backup_id: &str,
    now_ms: u64,
) -> Result<usize> {
    let keys = Keys::new(config.cluster_key.clone());
    let store = VolumeRecords::new(config, &keys, ledger)?;
    let (mut latest, _) = store.list().await?;
    latest.retain(|_, revision| *revision > ledger.header.revision);
    let reads = latest.into_iter().map(|(volume, revision)| RecordName { volume, revision });
    let reads = stream::iter(reads).map(|name| store.get(name)).buffered(CONCURRENT_REQUESTS);
    let mut records: Vec<_> = reads.try_collect().await?;
    // A name goes to the volume that took it last.
    records.sort_by_key(|(record, _)| record.volume.serial);

    let mut recovered = 0;
    for (VolumeRecord { volume, mut tenant, .. }, key) in records {
        let is_known = ledger.tenants.contains(&tenant.id);
        if is_known && keys.data_key(ledger, Some(&tenant.id))?.id() != key.id() {
            let (volume, tenant) = (volume.info.id, tenant.id);
            tracing::warn!(volume, tenant, "not recovered: its tenant has been made anew");
            continue;
        }
        tenant.data_key = config.cluster_key.wrap(&key).into();
        recovered += usize::from(ledger.recover_volume(volume, &tenant, backup_id, now_ms));
    }
    Ok(recovered)
}
