//! A `coppice pager` with an empty cache, and no worker.

use anyhow::{Context, Result};
use coppice_pager::{Attach, Attached, Pager};
use coppice_storage::{DataKey, ImageRef};
use coppice_tests::{S3Server, Server, coppice, eventually, host::Process};
use nix::mount::{MntFlags, umount2};
use tempfile::TempDir;

use super::PREFIX;

pub struct Daemon {
    client: Pager,
    holder: Server,
    dir: TempDir,
}

impl Daemon {
    pub async fn start(s3: &S3Server) -> Result<Self> {
        let dir = TempDir::with_prefix("coppice-")?;
        let holder = Server::new("coppice pager", dir.path().join("log"));
        let mut command = coppice();
        command.args(["pager", "--store", &format!("s3://{}/{PREFIX}", s3.bucket())]);
        command.args(["--chunk-cache-mib", "4096", "--chunk-cache"]).arg(dir.path().join("cache"));
        command.arg("--runtime-dir").arg(dir.path()).envs(s3.variables(s3.address()));
        holder.start(&mut command)?;
        let socket = dir.path().join("pager.sock");
        let connect = async || {
            holder.check()?;
            Ok(Pager::connect(&socket).await.ok())
        };
        let client = eventually("the pager", connect).await.with_context(|| holder.log_tail())?;
        Ok(Self { client, holder, dir })
    }

    pub async fn attach(
        &self,
        name: &str,
        memory: Option<ImageRef>,
        disk: ImageRef,
        key: &DataKey,
    ) -> Result<Attached> {
        let (layers, keys) = (self.dir.path().join("vms").join(name), vec![key.clone()]);
        let attach = Attach { name: name.into(), memory, disk, layers, keys, prefetch: Vec::new() };
        Ok(self.client.attach(attach).await?)
    }

    pub fn holder(&self) -> Result<Process> {
        self.holder.process()
    }

    pub fn server(&self) -> Result<Process> {
        let holder = self.holder()?;
        let dir = holder.argument("--runtime-dir");
        let is_server = |it: &Process| *it != holder && it.argument("--runtime-dir") == dir;
        Process::all().into_iter().find(is_server).context("the pager has no server")
    }

    pub async fn stop(self) -> Result<()> {
        for name in self.client.attachments().await? {
            self.client.detach(&name).await?;
        }
        self.client.retire().await?;
        self.holder.ended().await.map(drop)
    }
}

impl Drop for Daemon {
    /// This ends both of its processes, where a kill would end only one.
    fn drop(&mut self) {
        _ = umount2(&self.dir.path().join("images"), MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
    }
}
