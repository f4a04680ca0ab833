//! How the rest of the worker reaches the task that owns a sandbox.

use std::sync::Arc;

use coppice_proto::{Call, Code, Epoch, cluster::Assignment};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Door;
use crate::vm::Folder;

/// Dropping it does nothing to the sandbox. Only [`Self::release`] ends one.
pub struct Handle {
    pub(super) orders: watch::Sender<Assignment>,
    pub(super) released: CancellationToken,
    pub(super) door: Arc<Door>,
    pub(super) folder: Folder,
}

impl Handle {
    pub fn epoch(&self) -> Epoch {
        Epoch(self.orders.borrow().epoch)
    }

    pub fn folder(&self) -> &str {
        self.folder.name()
    }

    pub fn update(&self, assignment: Assignment) {
        self.orders.send_replace(assignment);
    }

    /// Ends the placement, whatever it is doing, and leaves nothing of it.
    pub fn release(self) {
        self.released.cancel();
    }

    pub fn door(&self) -> Arc<Door> {
        self.door.clone()
    }

    /// Whether `call` is meant for this very placement.
    pub fn is_meant_by(&self, call: &Call) -> bool {
        let orders = self.orders.borrow();
        orders.epoch == call.epoch && orders.tenant == call.tenant
    }

    /// Ends the calls in flight, as the worker is stopping.
    pub fn turn_away(&self) {
        self.door.close(Code::StaleEpoch.because("the sandbox's worker is stopping"));
        self.door.evict(Code::WorkerUnreachable.because("the sandbox's worker stopped"));
    }
}
