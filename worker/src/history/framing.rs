//! Decodes the events in the body of an agent's gRPC answer, however it is cut into frames.

use bytes::Bytes;
use coppice_proto::{agent::Event, limits::CHUNK_BYTES};
use prost::Message;

pub const MAX_EVENT_BYTES: usize = 2 * CHUNK_BYTES;
/// A gRPC message begins with a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;

#[derive(Default)]
pub struct EventDecoder {
    /// The start of a message whose rest has yet to come.
    partial: Vec<u8>,
}

/// A message is compressed, too long, or no event. Nothing after it can be read.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

impl EventDecoder {
    /// Takes bytes from `data` until it has an event. Returns `None` once it has taken them all.
    pub fn next(&mut self, data: &mut &[u8]) -> Option<Result<Event, Malformed>> {
        loop {
            let wanted = match self.partial.first_chunk::<PREFIX_BYTES>() {
                None => PREFIX_BYTES,
                Some(&[0, a, b, c, d]) => PREFIX_BYTES + u32::from_be_bytes([a, b, c, d]) as usize,
                Some(_) => usize::MAX,
            };
            if wanted > MAX_EVENT_BYTES {
                return Some(Err(Malformed));
            }
            if self.partial.len() == wanted {
                let message = Bytes::from(std::mem::take(&mut self.partial)).slice(PREFIX_BYTES..);
                return Some(Event::decode(message).map_err(|_| Malformed));
            }
            if data.is_empty() {
                return None;
            }
            let (part, rest) = data.split_at(data.len().min(wanted - self.partial.len()));
            self.partial.reserve_exact(wanted - self.partial.len());
            self.partial.extend_from_slice(part);
            *data = rest;
        }
    }
}
