//! Supervises the pager.

use std::path::Path;

use anyhow::Result;
use coppice_pager::Pager;

use super::supervisor::{Daemon, RunningDaemon, Supervisor};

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
