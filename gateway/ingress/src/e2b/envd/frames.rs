//! The frames of a Connect stream: a byte of flags, a 32-bit length, and that many bytes of JSON.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use coppice_proto::{Code, Result};
use serde_json::Value;

use crate::{limits::CONNECT_MESSAGE_BYTES, service::invalid};

const HEAD_BYTES: usize = 5;
const MESSAGE: u8 = 0;
const COMPRESSED: u8 = 1;
const END: u8 = 2;

/// Splits a request's bytes into messages as they arrive.
#[derive(Default)]
pub struct Decoder(BytesMut);

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Returns `None` until a message is complete. A bad frame is refused from its header, before
    /// its body is buffered.
    pub fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(&[flags, ref length @ ..]) = self.0.first_chunk::<HEAD_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        match flags {
            MESSAGE => {}
            COMPRESSED => return Err(invalid("a frame is compressed, which is not served")),
            _ => return Err(invalid(format!("a request's frame has the flags {flags:#04x}"))),
        }
        if length > CONNECT_MESSAGE_BYTES {
            return Err(Code::TooLarge.because(format!(
                "a message has {length} bytes, and the limit is {CONNECT_MESSAGE_BYTES}"
            )));
        }
        if self.0.len() < HEAD_BYTES + length {
            return Ok(None);
        }
        self.0.advance(HEAD_BYTES);
        Ok(Some(self.0.split_to(length).freeze()))
    }

    /// Call this at the end of the request.
    pub fn finish(&self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(invalid("the request ends inside a frame")) }
    }
}

pub fn message(message: &Value) -> Bytes {
    frame(MESSAGE, message.to_string().as_bytes())
}

pub fn end(trailer: &Value) -> Bytes {
    frame(END, trailer.to_string().as_bytes())
}

pub fn frame(flags: u8, body: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(HEAD_BYTES + body.len());
    frame.put_u8(flags);
    frame.put_u32(body.len().try_into().expect("what a guest can say is bounded"));
    frame.put_slice(body);
    frame.freeze()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::{super::fuzzing, *};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_decode_alike_however_they_are_cut_and_whatever_follows(
            step in any::<u8>(),
            bodies in vec(vec(any::<u8>(), 0..20), 0..4),
            rest in vec(0..3_u8, 0..8),
        ) {
            let mut bytes = vec![step];
            bytes.extend(bodies.iter().flat_map(|body| frame(MESSAGE, body)));
            prop_assert_eq!(fuzzing::frames(&bytes), bodies.len());
            bytes.extend(rest);
            prop_assert!(fuzzing::frames(&bytes) >= bodies.len());
        }
    }
}
