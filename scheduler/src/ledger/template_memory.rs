//! The memory file that a resumed VM may share with its template's other sandboxes.
//!
//! The worker maps the template's image, and writes the sandbox's own pages over it. It finds those
//! by comparing the two images, so naming an unrelated one costs only the saving. The VM reads the
//! image for as long as it lives, so the placement holds it even if the template is deleted.

use bytes::Bytes;
use coppice_proto::cluster::Images;

use super::{Ledger, query::class};
use crate::stored::{Flavor, Placement, Sandbox, start::Cause};

impl Ledger {
    pub(super) fn template_memory(
        &self,
        sandbox: &Sandbox,
        worker: &str,
        cause: Cause,
    ) -> Option<Bytes> {
        // Any other start is from a snapshot whose own file may be shared.
        if !matches!(cause, Cause::Resume | Cause::Restore) || !self.has_format_4() {
            return None;
        }
        let flavor = Flavor {
            template: sandbox.template.clone(),
            class: class(&sandbox.head)?.clone(),
            guest_version: self.hosts.get(worker)?.worker.info.guest_version.clone(),
            size: sandbox.size,
        };
        Some(self.warm.get(&flavor.key())?.images.machine?.memory)
    }
}

impl Placement {
    /// The template's memory image as a root. The collector treats all images alike, so a lone one
    /// takes the place of a disk.
    pub(super) fn template_root(&self) -> Option<Images> {
        Some(Images { disk: self.template_memory.clone()?, machine: None })
    }
}
