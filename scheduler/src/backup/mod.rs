//! Backups of the ledger in the object store, and the offline commands that list, make and restore
//! them.

mod backup_store;
mod required_chunks;
mod revocations;
pub(crate) mod volume_records;

use std::collections::HashSet;

use coppice_proto::{Code, Error, Result, cluster::Backup};
use coppice_storage::{ClusterKey, Store};

pub(crate) use self::{
    backup_store::{BackupStore, Contents},
    revocations::RevocationLog,
};
use crate::{
    Config,
    keys::change_key,
    raft::{now_ms, recovery},
    storage::store_error,
};

#[derive(Debug)]
#[non_exhaustive]
pub struct Restored {
    pub backup: Backup,
    /// How many of the chunks that the backup references are missing from the store.
    pub missing_chunks: usize,
    /// How many volumes had changed since the backup, or were made after it.
    pub recovered_volumes: usize,
}

/// Lists the backups, oldest first.
pub async fn list(store: &Store, key: &ClusterKey) -> Result<Vec<Backup>> {
    BackupStore { store, key }.list().await
}

/// Makes a backup of what a stopped scheduler's data directory holds.
pub async fn salvage(config: &Config) -> Result<Backup> {
    let (backup_store, data_error) = (BackupStore::of(config), |cause| data_error(config, cause));
    let ledger = recovery::salvage(&config.data_dir).await.map_err(data_error)?;
    let never_joined = || data_error(std::io::Error::other("it has never been part of a cluster"));
    let cluster = ledger.header.cluster.as_ref().ok_or_else(never_joined)?;
    let contents = Contents::of(&ledger, &config.cluster_key)?;
    backup_store.claim(&cluster.id, cluster.incarnation).await?;
    backup_store.publish(backup_store.upload(contents, None).await?).await
}

/// Prepares the first founder's empty data directory to bootstrap the cluster from a backup.
/// Without `id`, it uses the newest backup. A backup made with `former_key` is re-sealed with the
/// config's key.
pub async fn restore(
    config: &Config,
    id: Option<&str>,
    former_key: Option<&ClusterKey>,
) -> Result<Restored> {
    if let Some(first) = config.founders.keys().next().filter(|first| **first != config.name) {
        let why = format!("a backup is restored on the founder that is first by name, {first}");
        return Err(Code::InvalidRequest.because(why));
    }
    recovery::prepare(&config.data_dir).map_err(|cause| data_error(config, cause))?;
    let backup_store =
        BackupStore { store: &config.store, key: former_key.unwrap_or(&config.cluster_key) };
    let head = match id {
        Some(id) => backup_store.head(id).await?,
        None => {
            let none = || Code::NotFound.because(format!("{:?} holds no backup", config.store));
            backup_store.newest().await?.ok_or_else(none)?
        }
    };
    let mut ledger = backup_store.ledger(&head).await?;
    if let Some(former_key) = former_key {
        change_key(&mut ledger, former_key, &config.cluster_key)?;
    }
    let stored = config.store.objects().await.map_err(store_error)?;
    let stored: HashSet<_> =
        stored.iter().map(|object| required_chunks::digest(&object.name)).collect();
    let missing_chunks = backup_store.needs(&head).await?.missing_from(&stored);

    // This fences any scheduler that still runs, so the bucket gains no usage after it is read.
    let incarnation = backup_store.next_incarnation(ledger.incarnation()).await?;
    let later_usage = crate::usage::since_backup(config, &ledger).await?;
    ledger.skip_recorded_usage(head.info.created_unix_ms, later_usage);
    let recovered_volumes =
        volume_records::recover(config, &mut ledger, &head.info.id, now_ms()).await?;
    ledger.start_incarnation(incarnation, now_ms());
    ledger.revoke_again(RevocationLog(backup_store).entries().await?, now_ms());
    recovery::write_seed(&config.data_dir, &ledger).map_err(|cause| data_error(config, cause))?;
    Ok(Restored { backup: head.info, missing_chunks, recovered_volumes })
}

fn data_error(config: &Config, cause: std::io::Error) -> Error {
    Code::Conflict.because(config.data_error(cause).to_string())
}
