//! Backups of the ledger in the store, and what can be done with them while no scheduler runs.

mod archive;
mod needs;
mod revocations;

use std::collections::HashSet;

use coppice_proto::{Code, Error, Result, cluster::Backup};
use coppice_storage::{ClusterKey, Store};

pub(crate) use self::{
    archive::{Archive, Contents},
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
    /// How many of the chunks that it needs are not in the store.
    pub missing_chunks: usize,
}

/// The oldest first.
pub async fn list(store: &Store, key: &ClusterKey) -> Result<Vec<Backup>> {
    Archive { store, key }.list().await
}

/// Makes a backup of what a stopped scheduler's data folder holds.
pub async fn salvage(config: &Config) -> Result<Backup> {
    let (archive, blame) = (Archive::of(config), |cause| blame(config, cause));
    let ledger = recovery::salvage(&config.data_dir).await.map_err(blame)?;
    let never_joined = || blame(std::io::Error::other("it has never been part of a cluster"));
    let cluster = ledger.header.cluster.as_ref().ok_or_else(never_joined)?;
    let contents = Contents::of(&ledger, &config.cluster_key)?;
    archive.claim(&cluster.id, cluster.incarnation).await?;
    archive.publish(archive.upload(contents, None).await?).await
}

/// Readies the first founder's empty data folder to found the cluster again, as it was at a backup.
/// With no `id`, that is the newest. One that was made with `former_key` moves to the config's.
pub async fn restore(
    config: &Config,
    id: Option<&str>,
    former_key: Option<&ClusterKey>,
) -> Result<Restored> {
    if let Some(first) = config.founders.keys().next().filter(|first| **first != config.name) {
        let why = format!("a backup is restored on the founder that is first by name, {first}");
        return Err(Code::InvalidRequest.because(why));
    }
    recovery::prepare(&config.data_dir).map_err(|cause| blame(config, cause))?;
    let archive = Archive { store: &config.store, key: former_key.unwrap_or(&config.cluster_key) };
    let head = match id {
        Some(id) => archive.head(id).await?,
        None => {
            let none = || Code::NotFound.because(format!("{:?} holds no backup", config.store));
            archive.newest().await?.ok_or_else(none)?
        }
    };
    let mut ledger = archive.ledger(&head).await?;
    if let Some(former_key) = former_key {
        change_key(&mut ledger, former_key, &config.cluster_key)?;
    }
    let stored = config.store.objects().await.map_err(store_error)?;
    let stored: HashSet<_> = stored.iter().map(|object| needs::digest(&object.name)).collect();
    let missing_chunks = archive.needs(&head).await?.missing_from(&stored);

    ledger.reincarnate(archive.next_incarnation(ledger.incarnation()).await?, now_ms());
    ledger.revoke_again(RevocationLog(archive).entries().await?, now_ms());
    recovery::plant(&config.data_dir, &ledger).map_err(|cause| blame(config, cause))?;
    Ok(Restored { backup: head.about, missing_chunks })
}

fn blame(config: &Config, cause: std::io::Error) -> Error {
    Code::Conflict.because(config.blame(cause).to_string())
}
