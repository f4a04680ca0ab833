//! The layout of backups in the object store.
//!
//! ```text
//! backups/ID        a format number, and a sealed head that names two images
//! chunks/ID/…       those images: the ledger, and the chunks that it needs
//! incarnations/N    empty; a restore has begun incarnation N
//! ```
//!
//! The head is written last, so any backup that is listed is complete.

use std::io;

use bytes::Bytes;
use coppice_proto::{Code, Error, Result, cluster::Backup};
use coppice_storage::{
    Appender, ClusterKey, DataKey, ImageRef, Keyring, ObjectDir, ObjectInfo, Store,
};
use futures::{TryStreamExt, future::try_join_all};
use prost::Message;
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::required_chunks::RequiredChunks;
use crate::{
    Config,
    ledger::{Holders, Ledger, Roots, Sections},
    raft::{now_ms, recovery},
    storage::store_error,
    stored::{BackupHead, FORMAT, check_format},
};

const PIPE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct BackupStore<'a> {
    pub store: &'a Store,
    pub key: &'a ClusterKey,
}

/// A point-in-time view of the ledger. The expensive parts are computed later, without the ledger's
/// lock.
pub struct Contents {
    info: Backup,
    sections: Box<dyn FnOnce() -> Sections + Send>,
    roots: Box<dyn FnOnce() -> Roots + Send>,
    keyring: Keyring,
}

impl Contents {
    pub fn of(ledger: &Ledger, key: &ClusterKey) -> Result<Self> {
        let info = Backup {
            created_unix_ms: now_ms(),
            sandboxes: ledger.state_counts.values().sum(),
            snapshots: ledger.snapshots.len() as u64,
            ..Backup::default()
        };
        let (sections, roots) = (Box::new(ledger.freeze()), Box::new(ledger.roots(Holders::First)));
        let keyring = ledger.wrapped_keys().map(|wrapped| key.unwrap(&wrapped));
        let keyring = keyring.collect::<Result<_, _>>().map_err(store_error)?;
        Ok(Self { info, sections, roots, keyring })
    }
}

/// An id is `bk`, a counter that orders backups regardless of clocks, and a tag.
fn parse_id(id: &str) -> Option<(u32, &str)> {
    let (count, tag) = id.strip_prefix("bk")?.split_at_checked(8)?;
    let is_valid = tag.len() == 8 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    Some((count.parse().ok().filter(|_| is_valid)?, tag))
}

fn tag_of(request: &str) -> String {
    blake3::hash(request.as_bytes()).to_hex()[..8].to_owned()
}

impl<'a> BackupStore<'a> {
    pub fn of(config: &'a Config) -> Self {
        Self { store: &config.store, key: &config.cluster_key }
    }

    /// Lists the backups' ids, oldest first.
    pub async fn ids(self) -> Result<Vec<String>> {
        let mut ids = self.heads().names().await.map_err(store_error)?;
        ids.retain(|id| parse_id(id).is_some());
        Ok(ids)
    }

    pub async fn list(self) -> Result<Vec<Backup>> {
        let heads = try_join_all(self.ids().await?.iter().map(|id| self.find_own(id))).await?;
        Ok(heads.into_iter().flatten().map(|head| head.info).collect())
    }

    pub async fn newest(self) -> Result<Option<BackupHead>> {
        match self.ids().await?.last() {
            Some(id) => self.find(id).await,
            None => Ok(None),
        }
    }

    /// The oldest backup that this cluster key can decrypt.
    pub async fn oldest(self) -> Result<Option<Backup>> {
        for id in self.ids().await? {
            if let Some(head) = self.find_own(&id).await? {
                return Ok(Some(head.info));
            }
        }
        Ok(None)
    }

    /// Finds the backup that an earlier attempt of this request made.
    pub async fn find_by_request(self, request: &str) -> Result<Option<BackupHead>> {
        match self.ids().await?.iter().find(|id| id.ends_with(&tag_of(request))) {
            Some(id) => self.find(id).await,
            None => Ok(None),
        }
    }

    pub async fn head(self, id: &str) -> Result<BackupHead> {
        self.find(id).await?.ok_or_else(|| no_such(id))
    }

    async fn find(self, id: &str) -> Result<Option<BackupHead>> {
        parse_id(id).ok_or_else(|| no_such(id))?;
        let Some(object) = self.heads().get(id).await.map_err(store_error)? else {
            return Ok(None);
        };
        // An object too short to have a format number fails to decrypt, like any other altered one.
        let split = object.split_first_chunk().map(|(it, rest)| (u32::from_be_bytes(*it), rest));
        let (format, sealed) = split.unwrap_or((FORMAT, &[]));
        check_format(format).map_err(|cause| unreadable(id, &cause))?;
        let head = self.key.open(&format!("backup {id}"), sealed).map_err(|_| {
            Code::Forbidden.because(format!(
                "backup {id} was made with another cluster key, or has been altered"
            ))
        })?;
        BackupHead::decode(&*head).map(Some).map_err(|cause| unreadable(id, &cause.into()))
    }

    /// Like [`Self::find`], but skips a backup that was made with another cluster key.
    async fn find_own(self, id: &str) -> Result<Option<BackupHead>> {
        match self.find(id).await {
            Err(error) if error.code == Code::Forbidden => {
                tracing::warn!("{}", error.message);
                Ok(None)
            }
            found => found,
        }
    }

    /// Uploads everything except the head, which [`Self::publish`] writes.
    pub async fn upload(self, contents: Contents, request: Option<&str>) -> Result<BackupHead> {
        let Contents { info, sections, roots, keyring } = contents;
        let last = self.ids().await?.last().and_then(|id| Some(parse_id(id)?.0));
        let tag = request.map_or_else(|| format!("{:08x}", rand::random::<u32>()), tag_of);
        let id = format!("bk{:08}{tag}", last.unwrap_or(0) + 1);

        let roots = spawn_blocking(roots).await.map_err(internal)?;
        let RequiredChunks(needs) = RequiredChunks::find(self.store, &roots, &keyring).await?;
        let key = DataKey::generate();
        let upload = self.store.upload(&id, key.clone(), Keyring::default());
        let ledger = store_dump(upload.appender(), sections).await?.to_bytes().into();
        let needs = upload.write_bytes(&needs).await.map_err(store_error)?.to_bytes().into();
        let bytes = upload.finish().await.map_err(store_error)?.uploaded_bytes;
        let (info, key) = (Backup { id, bytes, ..info }, self.key.wrap(&key).into());
        Ok(BackupHead { info, key, ledger, needs })
    }

    pub async fn publish(self, head: BackupHead) -> Result<Backup> {
        let id = &head.info.id;
        let sealed = self.key.seal(&format!("backup {id}"), &head.encode_to_vec());
        let object = [&FORMAT.to_be_bytes()[..], &sealed].concat();
        self.heads().put(id, object.into()).await.map_err(store_error)?;
        Ok(head.info)
    }

    /// Deletes only the head. The collector deletes the chunks.
    pub async fn delete(self, id: &str) -> Result<()> {
        if !self.ids().await?.iter().any(|kept| kept == id) {
            return Err(no_such(id));
        }
        self.heads().delete(id).await.map_err(store_error)
    }

    pub async fn ledger(self, head: &BackupHead) -> Result<Ledger> {
        let dump = self.read(head, &head.ledger).await?;
        recovery::decode(&*dump).map_err(|cause| unreadable(&head.info.id, &cause))
    }

    pub async fn needs(self, head: &BackupHead) -> Result<RequiredChunks> {
        self.read(head, &head.needs).await.map(RequiredChunks)
    }

    /// Removes from `unused`, and returns, every object that belongs to a backup or that one
    /// references.
    pub async fn spare(self, unused: &mut Vec<ObjectInfo>) -> Result<Vec<ObjectInfo>> {
        let ids = self.ids().await?;
        let own = |it: &mut ObjectInfo| ids.iter().any(|id| id == it.name.upload_id());
        let mut spared = Vec::from_iter(unused.extract_if(.., own));
        for id in ids.iter().rev() {
            if unused.is_empty() {
                break;
            }
            let needs = async {
                match self.find_own(id).await? {
                    Some(head) => self.needs(&head).await,
                    None => Ok(RequiredChunks(Bytes::new())),
                }
            };
            let needs = needs.await.map_err(|error| match error.code {
                Code::StoreUnavailable => error,
                code => code.because(format!(
                    "{}; nothing is collected until `coppice cluster backup --delete {id}`",
                    error.message
                )),
            })?;
            spared.extend(unused.extract_if(.., |object| needs.contains(&object.name)));
        }
        Ok(spared)
    }

    /// Checks that the store belongs to this cluster, and that no restore has superseded this
    /// incarnation.
    pub async fn claim(self, cluster_id: &str, incarnation: u32) -> Result<()> {
        self.store.claim(cluster_id).await.map_err(store_error)?;
        match self.last_incarnation().await? {
            last if last > incarnation => Err(Code::Conflict.because(format!(
                "a backup has been restored from this store, so these schedulers may neither \
                 collect nor back up; stop them, or if that restore was given up, delete the \
                 object incarnations/{last}"
            ))),
            _ => Ok(()),
        }
    }

    /// The counter is kept in the store, so that two restores of one backup get different
    /// incarnations.
    pub async fn next_incarnation(self, restored: u32) -> Result<u16> {
        let next = u16::try_from(self.last_incarnation().await?.max(restored).saturating_add(1));
        let next =
            next.map_err(|_| Code::LimitExceeded.because("a cluster has 65,535 restores"))?;
        self.incarnations().put(&next.to_string(), Bytes::new()).await.map_err(store_error)?;
        Ok(next)
    }

    async fn last_incarnation(self) -> Result<u32> {
        let names = self.incarnations().names().await.map_err(store_error)?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).max().unwrap_or(0))
    }

    async fn read(self, head: &BackupHead, image: &[u8]) -> Result<Bytes> {
        let read = async {
            let keyring = Keyring::from_iter([self.key.unwrap(&head.key)?]);
            self.store.image(ImageRef::from_bytes(image)?, keyring).read_all().await
        };
        read.await.map_err(store_error)
    }

    fn heads(self) -> ObjectDir<'a> {
        self.store.object_dir("backups")
    }

    fn incarnations(self) -> ObjectDir<'a> {
        self.store.object_dir("incarnations")
    }
}

/// Streams the dump through a pipe, because a second copy of a large ledger might not fit in
/// memory.
async fn store_dump(
    mut image: Appender<'_>,
    sections: impl FnOnce() -> Sections + Send + 'static,
) -> Result<ImageRef> {
    let (writer, reader) = tokio::io::duplex(PIPE_BYTES);
    let writer = SyncIoBridge::new(writer);
    let writing = spawn_blocking(move || recovery::encode(writer, &sections()));
    let mut pieces = ReaderStream::with_capacity(reader, PIPE_BYTES);
    while let Some(piece) = pieces.try_next().await.map_err(internal)? {
        image.append(&piece).await.map_err(store_error)?;
    }
    writing.await.map_err(internal)?.map_err(internal)?;
    image.finish().await.map_err(store_error)
}

fn no_such(id: &str) -> Error {
    Code::NotFound.because(format!("there is no backup {id:.80}"))
}

fn unreadable(id: &str, cause: &io::Error) -> Error {
    Code::Conflict.because(format!("backup {id} cannot be read: {cause}"))
}

fn internal(cause: impl std::fmt::Display) -> Error {
    Code::Internal.because(format!("writing a backup: {cause}"))
}
