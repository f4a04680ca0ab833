//! The protocol between a guest's filesystem and the host that serves its volume.
//! `protos/volumes.proto` describes it. Snapshots hold these limits, so none can be lowered.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use prost::Message;

pub use crate::generated::volumes::v1::*;

/// The inode of a volume's root directory.
pub const ROOT_INODE: u64 = 1;
/// The most data in one read or write.
pub const DATA_BYTES: usize = 1 << 20;
/// The longest message.
pub const MESSAGE_BYTES: usize = DATA_BYTES + 4096;
/// The longest name in a directory.
pub const NAME_BYTES: usize = 255;
/// The most entries in a [`Listing`].
pub const LISTING_ENTRIES: usize = 512;
/// The most requests that a mount has in flight. The host reads no more until it has answered one.
pub const REQUESTS_IN_FLIGHT: usize = 32;

const LENGTH_BYTES: usize = size_of::<u32>();

/// What the id of every upload of a volume starts with. Collection knows their chunks by it.
pub const UPLOAD_PREFIX: &str = "volume-";

impl request::Operation {
    /// Whether it must take effect exactly once. Every other operation can be repeated.
    pub fn is_change(&self) -> bool {
        match self {
            Self::Lookup(_)
            | Self::GetAttributes(_)
            | Self::ReadLink(_)
            | Self::ReadDirectory(_)
            | Self::GetUsage(_)
            | Self::Open(_)
            | Self::Read(_)
            | Self::Close(_)
            | Self::Sync(_) => false,
            Self::Create(_)
            | Self::Link(_)
            | Self::Remove(_)
            | Self::Rename(_)
            | Self::SetAttributes(_)
            | Self::Write(_)
            | Self::Truncate(_)
            | Self::Publish(_) => true,
        }
    }
}

/// Appends a message to `buffer`, after its length.
pub fn put_frame(buffer: &mut BytesMut, message: &impl Message) {
    let len = message.encoded_len();
    buffer.reserve(LENGTH_BYTES + len);
    buffer.put_u32(u32::try_from(len).expect("a message is shorter than 4 GiB"));
    message.encode(buffer).expect("the buffer grows");
}

/// Takes the first message from `buffer`. If that is incomplete, it makes room for more of it and
/// returns `None`. The message's `bytes` fields share the buffer's memory, so copy what you keep.
pub fn take_frame<M: Message + Default>(buffer: &mut BytesMut) -> io::Result<Option<M>> {
    let len = buffer.first_chunk().map_or(0, |len| u32::from_be_bytes(*len) as usize);
    if len > MESSAGE_BYTES {
        let cause = format!("a message of {len} bytes is over the limit of {MESSAGE_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    if buffer.len() < LENGTH_BYTES + len {
        // With this much room, a short message arrives in one read together with its length.
        buffer.reserve((LENGTH_BYTES + len - buffer.len()).max(4096));
        return Ok(None);
    }
    buffer.advance(LENGTH_BYTES);
    Ok(Some(M::decode(buffer.split_to(len).freeze())?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_taken_whole_however_their_bytes_arrive() {
        let sent =
            [Hello::default(), Hello { path: "/data".into(), origin: 1, publishes_slowly: true }];
        let (mut wire, mut buffer, mut taken) = (BytesMut::new(), BytesMut::new(), Vec::new());
        sent.iter().for_each(|hello| put_frame(&mut wire, hello));
        for byte in wire {
            buffer.put_u8(byte);
            taken.extend(take_frame::<Hello>(&mut buffer).unwrap());
        }
        assert_eq!(taken, sent);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_message_arrives() {
        let mut buffer = BytesMut::from(&u32::MAX.to_be_bytes()[..]);
        assert!(take_frame::<Request>(&mut buffer).is_err());
    }
}
