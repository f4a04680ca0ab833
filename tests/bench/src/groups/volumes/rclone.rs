//! The baseline: `rclone mount` on the same store, through the same delay.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::fs::MetadataExt,
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use coppice_tests::{S3Server, Server, until};
use nix::mount::{MntFlags, umount2};
use serde_json::Value;
use tempfile::TempDir;

use super::host_mount::MountPoint;

/// These spare it every request that it can do without, and let it send as much at once as we do.
const TUNING: &str = "--s3-no-check-bucket --s3-no-head --s3-disable-checksum --use-server-modtime \
    --s3-upload-concurrency 8 --s3-chunk-size 16M --buffer-size 64M --max-read-ahead 1M \
    --transfers 32";
/// Large files are quickest streamed. A close then returns once the file is in the bucket.
pub const STREAMING: &str = "--vfs-cache-mode off";
/// Small files are quickest written to its cache, and uploaded from there many at a time.
pub const CACHING: &str = "--vfs-cache-mode writes --vfs-write-back 100ms";

pub struct Rclone {
    control: SocketAddr,
    // These three drop in this order.
    server: Server,
    dir: MountPoint,
    _state: TempDir,
}

impl Rclone {
    /// Mounts `prefix`, with nothing cached.
    pub async fn mount(s3: &S3Server, prefix: &str, mode: &str) -> Result<Self> {
        let (dir, state) = (MountPoint::new()?, TempDir::with_prefix("coppice-rclone-")?);
        let control = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let (id, secret) = s3.credentials();
        let mut command = Command::new("rclone");
        command
            .args(["mount", &format!(":s3:{}/{prefix}", s3.bucket())])
            .arg(dir.path())
            .args(TUNING.split(' ').chain(mode.split(' ')))
            .args(["--rc", "--rc-addr", &control.to_string()])
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", state.path())
            .env("RCLONE_S3_PROVIDER", "SeaweedFS")
            .env("RCLONE_S3_ENDPOINT", format!("http://{}", s3.proxy().address()))
            .envs([("RCLONE_S3_ACCESS_KEY_ID", id), ("RCLONE_S3_SECRET_ACCESS_KEY", secret)]);
        let server = Server::new("rclone", state.path().join("log"));
        let unmounted = dir.path().metadata()?.dev();
        server.start(&mut command)?;
        let rclone = Self { control, server, dir, _state: state };
        let is_mounted = async || {
            rclone.server.check()?;
            Ok(rclone.path().metadata()?.dev() != unmounted)
        };
        until("rclone to mount", is_mounted).await.with_context(|| rclone.server.log_tail())?;
        Ok(rclone)
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Returns once its cache has nothing left to upload. Its `fsync` does not wait for that.
    pub async fn sync(&self) -> Result<()> {
        let (client, url) = (reqwest::Client::new(), format!("http://{}/vfs/stats", self.control));
        loop {
            let stats: Value = client.post(&url).send().await?.error_for_status()?.json().await?;
            let count = |name| stats["diskCache"][name].as_u64().context("rclone has no cache");
            if count("uploadsQueued")? + count("uploadsInProgress")? == 0 {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Drop for Rclone {
    fn drop(&mut self) {
        _ = umount2(self.path(), MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
    }
}
