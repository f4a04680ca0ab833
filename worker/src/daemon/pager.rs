//! The pager, as a daemon that the worker keeps.

use std::path::Path;

use anyhow::Result;
use coppice_pager::Pager;

use super::supervisor::{Daemon, Keeper, Running};

pub type PagerKeeper = Keeper<Pager>;
pub type RunningPager = Running<Pager>;

impl Daemon for Pager {
    const NAME: &str = "pager";
    /// The bucket's credentials are there.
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

impl PagerKeeper {
    pub async fn detach(&self, name: &str) -> Result<()> {
        match self.get().await?.client.detach(name).await {
            // Its attachments went with it.
            Err(error) if error.is_gone() => Ok(()),
            result => Ok(result?),
        }
    }
}
