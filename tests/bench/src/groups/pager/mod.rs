//! What a page fault costs on a memory file. The host touches the pages, so nothing is emulated.

mod mapping;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use coppice_pager::{Attach, Pager};
use coppice_storage::{DataKey, ImageRef, Store};
use coppice_tests::{S3Server, Server, coppice, eventually};
use nix::{
    fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise},
    mount::{MntFlags, umount2},
};
use rand::seq::SliceRandom;
use tempfile::TempDir;

use self::mapping::{Mapping, PageReads};
use crate::{
    figure::{Figure, MIB, Measurement},
    groups::random_file::RandomFile,
    sampling::{percentile, scaled},
    servers::{Servers, store_config},
};

/// So far apart that neither the kernel nor the pager brings one in along with another.
const STRIDE: usize = 512 << 10;
const THREADS: usize = 8;
const PREFIX: &str = "pager";

pub async fn faults(servers: &Servers) -> Result<Measurement> {
    let (s3, len) = (servers.s3().await?, scaled(2048, 32) * MIB);
    let (plain, key) = (RandomFile::new(len)?, DataKey::generate());
    let store = Store::open(store_config(s3, s3.address(), PREFIX))?;
    let memory = plain.store(&store, &key).await?;
    let daemon = Daemon::start(s3).await?;
    let served = daemon.serve(memory, key).await?;

    let mut offsets = Vec::from_iter((0..usize::try_from(len)?).step_by(STRIDE));
    offsets.shuffle(&mut rand::rng());
    let (alone, together) = offsets.split_at(offsets.len() / 2);
    let mut figures = Vec::new();
    for (source, evict) in [("bucket", true), ("chunk cache", true), ("page cache", false)] {
        let touch = |path: &Path| -> Result<[PageReads; 2]> {
            let file = File::open(path)?;
            if evict {
                posix_fadvise(&file, 0, 0, POSIX_FADV_DONTNEED)?;
            }
            let mapping = Mapping::of(&file)?;
            Ok([mapping.touch(alone, 1), mapping.touch(together, THREADS)])
        };
        let (ours, baseline) = (touch(&served)?, touch(plain.path())?);
        ensure!(ours.iter().zip(&baseline).all(|(a, b)| a.words == b.words), "a page is wrong");
        let mut compare = |name: String, unit, of: &dyn Fn(&[PageReads; 2]) -> f64| {
            figures.push(Figure::new(name, unit, of(&ours)).with_baseline(of(&baseline)));
        };
        for percent in [50, 99] {
            let micros =
                |it: &[PageReads; 2]| percentile(&it[0].times, percent).as_secs_f64() * 1e6;
            compare(format!("{source}, p{percent}"), "µs", &micros);
        }
        compare(format!("{source}, {THREADS} threads"), "/s", &|it| it[1].per_second);
    }
    daemon.stop().await?;
    Ok(Measurement {
        method: format!(
            "Reading {} pages of a private mapping in random order, {} KiB apart: half by one \
             thread, for the latency, and half by {THREADS}. The image is random bytes on SeaweedFS \
             on loopback, with no syncing. Baseline: a plain file, read from the disk for the \
             first two and from the page cache for the last.",
            offsets.len(),
            STRIDE >> 10
        ),
        figures,
    })
}

/// A `coppice pager` with an empty cache.
struct Daemon {
    client: Pager,
    server: Server,
    dir: TempDir,
}

impl Daemon {
    const VM: &str = "bench";

    async fn start(s3: &S3Server) -> Result<Self> {
        let dir = TempDir::with_prefix("coppice-")?;
        let server = Server::new("coppice pager", dir.path().join("log"));
        let mut command = coppice();
        command.args(["pager", "--store", &format!("s3://{}/{PREFIX}", s3.bucket())]);
        command.args(["--chunk-cache-mib", "4096", "--chunk-cache"]).arg(dir.path().join("cache"));
        command.arg("--runtime-dir").arg(dir.path()).envs(s3.variables(s3.address()));
        server.start(&mut command)?;
        let socket = dir.path().join("pager.sock");
        let connect = async || {
            server.check()?;
            Ok(Pager::connect(&socket).await.ok())
        };
        let client = eventually("the pager", connect).await.with_context(|| server.log_tail())?;
        Ok(Self { client, server, dir })
    }

    async fn serve(&self, memory: ImageRef, key: DataKey) -> Result<PathBuf> {
        let attach = Attach {
            name: Self::VM.into(),
            memory: Some(memory),
            disk: ImageRef::zeros(MIB),
            layers: self.dir.path().join("layers"),
            keys: vec![key],
            prefetch: Vec::new(),
        };
        self.client.attach(attach).await?.memory.context("the pager serves no memory")
    }

    async fn stop(self) -> Result<()> {
        self.client.detach(Self::VM).await?;
        self.client.retire().await?;
        self.server.ended().await.map(drop)
    }
}

impl Drop for Daemon {
    /// One that is killed leaves its mount.
    fn drop(&mut self) {
        _ = umount2(&self.dir.path().join("images"), MntFlags::MNT_DETACH);
    }
}
