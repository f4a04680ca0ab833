//! The frame decoder as its fuzz target calls it.

use bytes::Bytes;
use coppice_proto::Result;

use super::frames::{Decoder, frame};

/// Takes the size of the chunks in which a request arrives, and then the request. Panics if that
/// size makes a difference, or if the messages are not what was sent. Returns how many there are.
pub fn frames(input: &[u8]) -> usize {
    let Some((&step, bytes)) = input.split_first() else { return 0 };
    let (messages, outcome) = decode(bytes, usize::MAX);
    assert_eq!(decode(bytes, usize::from(step) + 1), (messages.clone(), outcome.clone()));
    let again: Vec<u8> = messages.iter().flat_map(|message| frame(0, message)).collect();
    assert!(bytes.starts_with(&again));
    assert_eq!(outcome.is_ok(), again.len() == bytes.len());
    messages.len()
}

fn decode(bytes: &[u8], step: usize) -> (Vec<Bytes>, Result<()>) {
    let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
    let outcome = bytes.chunks(step).try_for_each(|chunk| {
        decoder.push(chunk);
        while let Some(message) = decoder.next()? {
            messages.push(message);
        }
        Ok(())
    });
    (messages, outcome.and_then(|()| decoder.finish()))
}
