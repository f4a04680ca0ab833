//! Gives a failure on the worker the code that a user sees.

use coppice_proto::{Code, Error};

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
