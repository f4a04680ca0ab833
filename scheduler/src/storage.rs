//! Conversions from the ledger's images and errors to the object store's, and back.

use coppice_proto::{Code, Error, Result, cluster::Images};
use coppice_storage::ImageRef;

pub fn references(images: &Images) -> Result<Vec<ImageRef>> {
    let machine = images
        .machine
        .iter()
        .flat_map(|it| [&it.memory, &it.devices, &it.working_set, &it.lookups]);
    let parts = machine.chain([&images.disk]).filter(|part| !part.is_empty());
    parts.map(|part| ImageRef::from_bytes(part).map_err(store_error)).collect()
}

pub fn store_error(error: coppice_storage::Error) -> Error {
    let code = if error.is_transient() { Code::StoreUnavailable } else { Code::Internal };
    code.because(error.to_string())
}
