//! Gives a failure on the worker the code that a user sees.

use coppice_proto::{Code, Error};

/// The code of the `Reason` for a VM that the kernel's OOM killer ended.
pub const OUT_OF_MEMORY: &str = "out_of_memory";

#[derive(Debug, thiserror::Error)]
#[error("its host or its VMM's cgroup ran out of memory, and the kernel killed the VMM")]
pub struct OutOfMemory;

/// Keeps the code of a cause that has one, and otherwise uses `code`.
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
