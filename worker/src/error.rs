//! The codes that users see when an operation fails or a VM ends.

use coppice_proto::{
    Code, Error,
    cluster::{Reason, ReasonCode},
};

/// Why a VM ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitCause {
    OutOfMemory,
    PagerDied,
    GuestPanicked,
    GuestShutDown,
    VmmDied,
    /// The scheduler has a VM on record, but this process found none.
    VmLost,
    /// The fence killed it when the worker's lease ended.
    Fenced,
}

impl ExitCause {
    pub fn code(self) -> &'static str {
        match self {
            Self::OutOfMemory => "out_of_memory",
            Self::PagerDied => "pager_died",
            Self::GuestPanicked => "guest_panicked",
            Self::GuestShutDown => "guest_shut_down",
            Self::VmmDied => "vmm_died",
            Self::VmLost => "vm_lost",
            Self::Fenced => ReasonCode::Fenced.name(),
        }
    }

    pub fn because(self, message: impl Into<String>) -> Reason {
        Reason::new(self.code(), message)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("its host or its VMM's cgroup ran out of memory, and the kernel killed the VMM")]
pub struct OutOfMemory;

/// Converts a failure to an API error. It takes the code of the first cause that has one, or else
/// `code`.
pub fn explain(code: Code, doing: &str, error: &anyhow::Error) -> Error {
    let known = error.chain().find_map(|cause| {
        if let Some(error) = cause.downcast_ref::<coppice_storage::Error>() {
            return error.is_transient().then_some(Code::StoreUnavailable);
        }
        let of_an_image = cause.downcast_ref().map(coppice_image::Error::code);
        of_an_image.or(cause.downcast_ref::<Error>().map(|error| error.code))
    });
    known.unwrap_or(code).because(format!("{doing}: {error:#}"))
}
