//! Tracks the layers of a VM's disk that captures have sealed, and no committed snapshot holds.

use std::{io, path::PathBuf};

use anyhow::Result;
use coppice_pager::Sealed;
use coppice_storage::{Change, ImageRef};

use super::{Agent, Liveness, free_blocks::FreeBlocks};

#[derive(Default)]
pub struct DiskChanges {
    /// The last layer of the latest capture, until a committed snapshot holds it.
    sealed: Option<Sealed>,
    /// The latest listing, until the layers that it refers to are merged or may be dropped.
    free_blocks: Option<FreeBlocks>,
}

/// When to have the guest list its free blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListFree {
    Never,
    /// If it has freed blocks since they were last listed.
    IfFreed,
    Always,
}

/// A disk as it was at one moment, in layers over its last committed snapshot.
#[derive(Clone)]
pub struct DiskDiff {
    pub layers: PathBuf,
    /// The last layer to take. A dead VM's are all taken.
    pub sealed: Option<Sealed>,
    free_blocks: Option<FreeBlocks>,
}

impl DiskChanges {
    pub fn last_seal(&self) -> Option<Sealed> {
        self.sealed
    }

    /// Each listing adds a layer, so pauses that no snapshot follows make only one.
    pub fn listing_for_pause(&self) -> ListFree {
        if self.free_blocks.is_none() { ListFree::IfFreed } else { ListFree::Never }
    }

    /// Merges the layers that failed snapshots have left, and says what the next one must list. That
    /// snapshot works even if the merge fails.
    pub async fn merge(&mut self, vm: &Liveness) -> ListFree {
        if self.sealed.is_none() {
            return ListFree::IfFreed;
        }
        let lost_listing = self.free_blocks.take().is_some();
        match vm.pager.client.merge(&vm.name).await {
            Ok(()) if lost_listing => ListFree::Always,
            Ok(()) => ListFree::IfFreed,
            Err(error) => {
                tracing::warn!("{error}");
                // The merge may yet run, and move later writes below a listing's seal.
                ListFree::Never
            }
        }
    }

    pub async fn list_free_blocks(&mut self, vm: &Liveness, agent: &Agent, disk_bytes: u64) {
        self.free_blocks = FreeBlocks::list(vm, agent, disk_bytes).await;
    }

    pub async fn seal(&mut self, vm: &Liveness, layers: PathBuf) -> Result<DiskDiff> {
        self.sealed = Some(vm.pager.client.seal(&vm.name).await?);
        Ok(DiskDiff { layers, sealed: self.sealed, free_blocks: self.free_blocks.clone() })
    }

    /// Keeps the listing out of later diffs. It would zero blocks that are in use again, once the
    /// layers that rewrote them were dropped.
    pub fn forget_listing(&mut self) {
        self.free_blocks = None;
    }

    /// Drops the sealed layers, now that the snapshot with this disk holds them.
    pub async fn commit(&mut self, vm: &Liveness, disk: &ImageRef) -> Result<()> {
        self.forget_listing();
        Ok(vm.pager.client.rebase(&vm.name, disk.clone(), self.sealed.take()).await?)
    }
}

impl DiskDiff {
    /// All that a dead VM left.
    pub fn of_dead_vm(layers: PathBuf) -> Self {
        Self { layers, sealed: None, free_blocks: None }
    }

    /// What changed after the seal `since`, or else all that the layers hold. It blocks.
    pub fn changes(self, since: Option<Sealed>) -> io::Result<Vec<Change>> {
        match self.free_blocks {
            Some(free_blocks) => free_blocks.among_changes(&self.layers, since, self.sealed),
            None => coppice_pager::changes_between(&self.layers, since, self.sealed),
        }
    }
}
