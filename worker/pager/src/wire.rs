//! The control protocol's messages, and their translation.

use std::{ffi::OsString, fmt, os::unix::ffi::OsStringExt, path::PathBuf};

use coppice_storage::{DataKey, ImageRef, KeyId};

use crate::{Attach, Error, Result};

tonic::include_proto!("coppice.pager.v1");

/// The largest request, which fits a prefetch list of about a million ranges.
pub const MAX_REQUEST: usize = 16 << 20;

impl From<Attach> for AttachRequest {
    fn from(attach: Attach) -> Self {
        Self {
            name: attach.name,
            memory: attach.memory.map(|image| image.to_bytes()),
            disk: attach.disk.to_bytes(),
            layers: bytes(attach.layers),
            keys: attach.keys.iter().map(Key::from).collect(),
            prefetch: encode_ranges(&attach.prefetch),
        }
    }
}

impl TryFrom<AttachRequest> for Attach {
    type Error = Error;

    fn try_from(request: AttachRequest) -> Result<Self> {
        Ok(Self {
            name: request.name,
            memory: request.memory.as_deref().map(image).transpose()?,
            disk: image(&request.disk)?,
            layers: path(request.layers),
            keys: request.keys.into_iter().map(DataKey::try_from).collect::<Result<_>>()?,
            prefetch: decode_ranges(&request.prefetch),
        })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("id", &self.id).finish_non_exhaustive()
    }
}

impl From<&DataKey> for Key {
    fn from(key: &DataKey) -> Self {
        Self { id: key.id().as_bytes().into(), secret: key.secret().into() }
    }
}

impl TryFrom<Key> for DataKey {
    type Error = Error;

    fn try_from(key: Key) -> Result<Self> {
        match (key.id.try_into(), key.secret.try_into()) {
            (Ok(id), Ok(secret)) => Ok(Self::from_parts(KeyId::from_bytes(id), secret)),
            _ => Err(Error::Invalid("a key has an id of 16 bytes and a secret of 32".into())),
        }
    }
}

impl From<crate::Attached> for Attached {
    fn from(attached: crate::Attached) -> Self {
        Self { memory: attached.memory.map(bytes), disk: bytes(attached.disk) }
    }
}

impl From<Attached> for crate::Attached {
    fn from(attached: Attached) -> Self {
        Self { memory: attached.memory.map(path), disk: path(attached.disk) }
    }
}

pub fn image(bytes: &[u8]) -> Result<ImageRef> {
    ImageRef::from_bytes(bytes)
        .map_err(|error| Error::Invalid(format!("the pager cannot use this image: {error}")))
}

pub fn encode_ranges(ranges: &[std::ops::Range<u64>]) -> Vec<Range> {
    ranges.iter().map(|range| Range { start: range.start, end: range.end }).collect()
}

pub fn decode_ranges(ranges: &[Range]) -> Vec<std::ops::Range<u64>> {
    ranges.iter().map(|range| range.start..range.end).collect()
}

pub fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}

pub fn path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}
