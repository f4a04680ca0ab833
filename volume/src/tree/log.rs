//! The changes that a mount has not yet committed, and its view with them.

use std::sync::Arc;

use coppice_storage::{Link, Tables};

use super::change::Change;
use super::error::{Error, Result};
use super::view::{Aliases, View};
use crate::memory::{Charge, OVERHEAD_BYTES};
use crate::{Head, MemoryAccount};

/// With more aliases than this, all are forgotten. The guest then looks those directories up again.
const MAX_ALIASES: usize = 4096;

/// The view is always the commit `revision` with every change applied in order.
pub(super) struct Log {
    pub revision: u64,
    pub view: View,
    changes: Vec<LoggedChange>,
}

struct LoggedChange {
    change: Change,
    now: i64,
    /// Whether it cannot be applied to the view's commit. It may still apply to a later one.
    is_dropped: bool,
    _charge: Charge,
}

impl Log {
    pub fn new(tables: Tables, head: &Head, aliases: Aliases) -> coppice_storage::Result<Self> {
        let view = View::new(tables, &head.root, Arc::new(aliases))?;
        Ok(Self { revision: head.revision, view, changes: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.changes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// How many changes a commit of the view would lose.
    pub fn losses(&self) -> u64 {
        let is_loss =
            |logged: &&LoggedChange| logged.is_dropped && logged.change.is_loss_if_dropped();
        self.changes.iter().filter(is_loss).count() as u64
    }

    /// What the view, and any replay of the changes, needs of the store.
    pub fn links(&self) -> impl Iterator<Item = Link> {
        let contents = self.changes.iter().filter_map(|logged| match &logged.change {
            Change::SetContent(new) => new.content.link(),
            _ => None,
        });
        contents.chain(self.view.table.clone())
    }

    /// Applies a change as [`View::apply`] does, and logs it if that succeeds.
    pub async fn append(
        &mut self,
        change: Change,
        now: i64,
        memory: &Arc<MemoryAccount>,
    ) -> Result<Option<u64>> {
        let deleted = self.view.apply(&change, now).await?;
        let _charge = memory.charge(OVERHEAD_BYTES);
        self.changes.push(LoggedChange { change, now, is_dropped: false, _charge });
        Ok(deleted)
    }

    /// Moves the view to `head`, which already has the first `committed` changes. If it fails or is
    /// cancelled, nothing has changed.
    pub async fn rebase(&mut self, tables: &Tables, head: &Head, committed: usize) -> Result<()> {
        let mut view = View::new(tables.clone(), &head.root, self.view.aliases.clone())?;
        let mut dropped = Vec::new();
        for logged in &self.changes[committed..] {
            dropped.push(match view.apply(&logged.change, logged.now).await {
                Ok(_) => false,
                Err(Error::Refused(_)) => true,
                Err(error) => return Err(error),
            });
            tokio::task::coop::consume_budget().await;
        }
        self.changes = self.changes.split_off(committed);
        for (logged, is_dropped) in self.changes.iter_mut().zip(dropped) {
            logged.is_dropped = is_dropped;
        }
        if self.changes.is_empty() && view.aliases.iter().len() > MAX_ALIASES {
            view.aliases = Arc::default();
        }
        (self.revision, self.view) = (head.revision, view);
        Ok(())
    }
}
