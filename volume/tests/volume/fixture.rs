//! Calls by path, and what tests do to a volume from outside.

use std::collections::BTreeMap;
use std::{ops::Deref, path::Path, sync::Arc};

use bytes::Bytes;
use coppice_proto::volumes::{Attributes, Create, DATA_BYTES, OpenFile, ROOT_INODE, Rename};
use coppice_storage::{ImageRef, Keyring, Store, StoreConfig, Verified};
use coppice_volume::{
    Client, Coordinator, Errno, Origin, SavedSession, Session, testing::MemoryVolume,
};
use nix::libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use rand::{Rng, SeedableRng, rngs::SmallRng};

pub const FILE: u32 = S_IFREG | 0o644;
pub const DIRECTORY: u32 = S_IFDIR | 0o755;
pub const SYMLINK: u32 = S_IFLNK | 0o777;
pub const BLOCK: usize = 64 << 10;
pub const MIB: usize = 1 << 20;

/// Every path in a volume, with its bytes if it is a regular file.
pub type Tree = BTreeMap<String, Option<Bytes>>;

pub struct Mount(Client);

impl Deref for Mount {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl From<Arc<Session>> for Mount {
    fn from(session: Arc<Session>) -> Self {
        Self(Client::new(session))
    }
}

impl Mount {
    pub async fn new(volume: &MemoryVolume) -> Self {
        volume.session().await.into()
    }

    pub async fn restored(volume: &MemoryVolume, saved: &SavedSession, origin: Origin) -> Self {
        volume.restore(Some(saved), origin).await.into()
    }

    pub async fn save(&self) -> SavedSession {
        self.session().freeze().await.save().await.unwrap()
    }

    pub async fn stat(&self, path: &str) -> Result<Attributes, Errno> {
        let mut found = self.attributes(ROOT_INODE).await?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            found = self.lookup(found.inode, name).await?;
        }
        Ok(found)
    }

    /// A path's directory, and its last name.
    pub async fn place(&self, path: &str) -> Result<(u64, Bytes), Errno> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.stat(directory).await?.inode, name.to_owned().into()))
    }

    pub async fn make(&self, path: &str, mode: u32) -> Result<u64, Errno> {
        let (parent, name) = self.place(path).await?;
        Ok(self.create(Create { parent, name, mode, ..Create::default() }).await?.inode)
    }

    pub async fn delete(&self, path: &str) -> Result<(), Errno> {
        let is_directory = self.stat(path).await?.mode & S_IFMT == S_IFDIR;
        let (parent, name) = self.place(path).await?;
        self.remove(parent, name, is_directory).await
    }

    pub async fn mv(&self, from: &str, to: &str) -> Result<(), Errno> {
        let ((parent, name), (new_parent, new_name)) =
            (self.place(from).await?, self.place(to).await?);
        self.rename(Rename { parent, name, new_parent, new_name, no_replace: false }).await
    }

    pub async fn ln(&self, from: &str, to: &str) -> Result<(), Errno> {
        let (inode, (parent, name)) = (self.stat(from).await?.inode, self.place(to).await?);
        self.link(inode, parent, name).await.map(drop)
    }

    /// Opens a file, and makes it first if it is missing.
    pub async fn file(&self, path: &str) -> OpenFile {
        let inode = match self.stat(path).await {
            Ok(found) => found.inode,
            Err(_) => self.make(path, FILE).await.unwrap(),
        };
        self.open(inode).await.unwrap().0
    }

    pub async fn put(&self, path: &str, data: impl Into<Bytes>) {
        let mut file = self.file(path).await;
        self.truncate(&mut file, 0).await.unwrap();
        self.write(&mut file, 0, data.into()).await.unwrap();
        self.publish(&file).await.unwrap();
        self.close(file).await.unwrap();
    }

    pub async fn get(&self, path: &str) -> Bytes {
        let (file, _) = self.open(self.stat(path).await.unwrap().inode).await.unwrap();
        let data = self.read_all(&file).await.unwrap();
        self.close(file).await.unwrap();
        data
    }

    pub async fn read_all(&self, file: &OpenFile) -> Result<Bytes, Errno> {
        let mut data = Vec::new();
        loop {
            let piece = self.read(file, data.len() as u64, DATA_BYTES.try_into().unwrap()).await?;
            data.extend_from_slice(&piece);
            if piece.len() < DATA_BYTES {
                return Ok(data.into());
            }
        }
    }

    pub async fn names(&self, directory: u64) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        loop {
            let after = names.last().cloned().unwrap_or_default();
            let page = self.read_directory(directory, after).await.unwrap();
            names
                .extend(page.entries.iter().map(|it| String::from_utf8(it.name.to_vec()).unwrap()));
            if page.is_last {
                return names;
            }
        }
    }

    pub async fn tree(&self) -> Tree {
        let (mut tree, mut unread) = (Tree::new(), vec![(String::new(), ROOT_INODE)]);
        while let Some((directory, inode)) = unread.pop() {
            for name in self.names(inode).await {
                let (found, path) =
                    (self.lookup(inode, &name).await.unwrap(), format!("{directory}/{name}"));
                let kind = found.mode & S_IFMT;
                unread.extend((kind == S_IFDIR).then(|| (path.clone(), found.inode)));
                let data = if kind == S_IFREG { Some(self.get(&path).await) } else { None };
                tree.insert(path, data);
            }
        }
        tree
    }
}

pub fn random_bytes(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes.into()
}

/// The same volume through a store in `directory`, with nothing cached.
pub fn in_directory(volume: &MemoryVolume, directory: &Path) -> MemoryVolume {
    let store = Store::open(StoreConfig::new(format!("file://{}", directory.display()))).unwrap();
    MemoryVolume { store, ..volume.clone() }
}

/// Deletes every chunk that the head, the sessions and `roots` do not need, and checks that all of
/// those are still whole. It returns how many it deleted.
pub async fn collect(
    volume: &MemoryVolume,
    sessions: &[&Session],
    mut roots: Vec<ImageRef>,
) -> usize {
    let mut dead =
        Vec::from_iter(volume.store.objects().await.unwrap().into_iter().map(|it| it.name));
    for session in sessions {
        let pins = session.backend().pins().await;
        dead.retain(|name| !pins.uploads.contains(name.upload_id()));
        roots.extend(pins.images);
    }
    roots.push(volume.head.head().await.root.tree);
    let keyring = Keyring::from_iter([volume.key.clone()]);
    let live = volume.store.reachable(&roots, &keyring).await.unwrap();
    dead.retain(|name| !live.contains(name));
    volume.store.delete(&dead).await.unwrap();
    let mut verified = Verified::default();
    for root in &roots {
        volume.store.verify(root, &keyring, &mut verified).await.unwrap();
    }
    dead.len()
}
