//! Supervises the pager.

use std::path::Path;

use anyhow::Result;
use coppice_pager::Pager;

use super::supervisor::{Daemon, DaemonCommand, RunningDaemon, Supervisor};

pub type PagerSupervisor = Supervisor<Pager>;
pub type RunningPager = RunningDaemon<Pager>;

impl Daemon for Pager {
    const NAME: &str = "pager";
    /// The pager gets the whole environment, which holds the bucket's credentials or says where to
    /// get them. It renews temporary ones by itself, since it must outlive the worker.
    const ENVIRONMENT: Option<&[&str]> = None;
    const REPLACEABLE: bool = false;

    async fn connect(socket: &Path) -> Result<Self> {
        Ok(Self::connect(socket).await?)
    }

    async fn retire_if_unused(&self) -> Result<bool> {
        let unused = self.attachments().await?.is_empty();
        if unused {
            self.retire().await?;
        }
        Ok(unused)
    }

    /// This happens at every start, so the pager always has the worker's release, settings and
    /// environment. Guests only wait while the new server starts.
    async fn upgrade(&self, command: &DaemonCommand) {
        if !self.is_held() {
            tracing::warn!(
                "the pager is from an older release, and its guests die with it; to replace it, \
                 drain this worker and restart it"
            );
        } else if let Err(error) =
            Self::upgrade(self, &command.program, &command.arguments, &Self::environment()).await
        {
            tracing::error!("the pager keeps its program and settings: {error}");
        }
    }

    fn replaces_its_process(&self) -> bool {
        self.is_held()
    }
}

impl RunningPager {
    /// Returns once the pager has lost all of its processes, and so its mount.
    pub async fn ended(&self) {
        self.process.exited().await;
        self.client.released().await;
    }
}

impl PagerSupervisor {
    pub async fn detach(&self, name: &str) -> Result<()> {
        match self.get().await?.client.detach(name).await {
            // A dead pager has no attachments.
            Err(error) if error.is_gone() => Ok(()),
            result => Ok(result?),
        }
    }
}
