//! Keeps a timeline's uncommitted steps on the machine, so that the worker's next process reports
//! them as unsaved. Without that, an undo would count past a command that has run, and the new
//! process could reuse a number that a late report still commits.

use std::sync::Arc;

use coppice_proto::cluster::Step;
use tokio::sync::Mutex;

use crate::reconciler::backend::VmSlot;

/// Its failures are only logged, since commands and commits must go on even with a full disk.
pub struct Journal {
    slot: Arc<dyn VmSlot>,
    /// What the machine has, if known. It is locked during a rewrite.
    stored: Mutex<Option<Vec<Step>>>,
}

impl Journal {
    pub fn new(slot: Arc<dyn VmSlot>) -> Self {
        Self { slot, stored: Mutex::default() }
    }

    /// Adds a step whose command is about to be sent.
    pub async fn append(&self, step: Step) {
        let mut stored = self.stored.lock().await;
        *stored = None;
        self.append_at_once(step);
    }

    /// A rewrite that is under way may lose this, until the next one.
    pub fn append_at_once(&self, step: Step) {
        if let Err(error) = self.slot.append_step(step) {
            tracing::warn!("storing an uncommitted step: {error:#}");
        }
    }

    /// Replaces all that is stored.
    pub async fn rewrite(&self, steps: impl FnOnce() -> Vec<Step>) {
        let mut stored = self.stored.lock().await;
        let steps = steps();
        if stored.as_ref() != Some(&steps) {
            match self.slot.store_steps(steps.clone()).await {
                Ok(()) => *stored = Some(steps),
                Err(error) => tracing::warn!("storing its uncommitted steps: {error:#}"),
            }
        }
    }
}
