//! A volume that is mounted on this host, by the guest's FUSE code over a TCP connection to the
//! host's. Only the VM, and the scheduler's part in a commit, are left out.

use std::{
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
};

use anyhow::Result;
use coppice_fuse::Mounts;
use coppice_proto::agent::VolumeMount;
use coppice_storage::Store;
use coppice_tests::S3Server;
use coppice_volume::testing::MemoryVolume;
use coppice_worker::size_store;
use tempfile::TempDir;
use tokio::{net::TcpStream, task::JoinSet};

use crate::{figure::MIB, servers::store_config};

/// A volume as one worker sees it, with that worker's caches.
pub struct WorkerView {
    pub volume: MemoryVolume,
    _cache: TempDir,
}

impl WorkerView {
    /// A worker that has nothing cached.
    pub fn new(s3: &S3Server, volume: &MemoryVolume) -> Result<Self> {
        let dir = TempDir::with_prefix("coppice-volume-cache-")?;
        let config = size_store(store_config(s3, s3.proxy().address(), "volumes"));
        let config = config.with_disk_caches(dir.path(), 4096 * MIB);
        let volume = MemoryVolume { store: Store::open(config)?, ..volume.clone() };
        Ok(Self { volume, _cache: dir })
    }

    /// A sandbox's mount, with an empty page cache of its own.
    pub async fn mount(&self) -> Result<HostMount> {
        let dir = MountPoint::new()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let stream = TcpStream::connect(listener.local_addr()?).await?;
        stream.set_nodelay(true)?;
        let (session, mut serving) = (self.volume.session().await, JoinSet::new());
        let spec = VolumeMount { path: dir.path().display().to_string(), ..VolumeMount::default() };
        let served = spec.clone();
        serving.spawn(async move { _ = session.serve(stream, &served.path).await });
        let mounts = Mounts::start(listener)?;
        mounts.set(&[spec])?;
        Ok(HostMount { mounts, _serving: serving, dir })
    }
}

/// Dropping it unmounts the volume.
pub struct HostMount {
    mounts: Mounts,
    _serving: JoinSet<()>,
    dir: MountPoint,
}

impl HostMount {
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Returns once every closed file is in the bucket.
    pub async fn sync(&self) -> Result<()> {
        Ok(self.mounts.sync().await?)
    }
}

/// An empty directory. Unlike a `TempDir`, it never deletes what is mounted on it.
pub struct MountPoint(PathBuf);

impl MountPoint {
    pub fn new() -> Result<Self> {
        Ok(Self(TempDir::with_prefix("coppice-mount-")?.keep()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        _ = std::fs::remove_dir(&self.0);
    }
}
