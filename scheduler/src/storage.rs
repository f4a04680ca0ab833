//! Conversions from the ledger's images and errors to the object store's, and back.

use std::collections::HashMap;

use coppice_proto::{Code, Error, Result, cluster::Images};
use coppice_storage::{ImageRef, KeyId, Keyring, ObjectName, Store};

pub fn references(images: &Images) -> Result<Vec<ImageRef>> {
    let machine = images
        .machine
        .iter()
        .flat_map(|it| [&it.memory, &it.devices, &it.working_set, &it.lookups]);
    let mounts = images.saved_mounts().iter();
    let mounts = mounts.flat_map(|it| it.root.iter().map(|root| &root.tree).chain([&it.handles]));
    let parts = machine.chain([&images.disk]).chain(mounts).filter(|part| !part.is_empty());
    parts.map(|part| ImageRef::from_bytes(part).map_err(store_error)).collect()
}

/// As [`Store::reachable_by_key`], but it finds the images that cannot be read, and leaves out those
/// whose error `is_skipped`. An outage is never skipped.
pub async fn reachable_skipping(
    store: &Store,
    images: &[ImageRef],
    keyring: &Keyring,
    is_skipped: impl Fn(&coppice_storage::Error) -> bool,
) -> Result<HashMap<ObjectName, KeyId>> {
    let (mut unwalked, mut reached) = (vec![images], HashMap::new());
    while let Some(images) = unwalked.pop() {
        match store.reachable_by_key(images, keyring).await {
            Ok(chunks) => reached.extend(chunks),
            Err(error) if error.is_transient() => return Err(store_error(error)),
            Err(_) if images.len() > 1 => unwalked.extend(images.chunks(images.len().div_ceil(2))),
            Err(error) if is_skipped(&error) => {}
            Err(error) => return Err(store_error(error)),
        }
    }
    Ok(reached)
}

pub fn store_error(error: coppice_storage::Error) -> Error {
    let code = if error.is_transient() { Code::StoreUnavailable } else { Code::Internal };
    code.because(error.to_string())
}
