//! An agent's answer to `Run`, which the worker reads for the sandbox's history.

#![no_main]

#[path = "../../worker/src/history/framing.rs"]
mod framing;

use coppice_proto::agent::Event;
use framing::EventDecoder;

/// The events up to the first that is malformed, and whether there was one.
fn decode(body: &[u8], frame_len: usize) -> (Vec<Event>, bool) {
    let (mut decoder, mut events) = (EventDecoder::default(), Vec::new());
    for mut frame in body.chunks(frame_len) {
        while let Some(event) = decoder.next(&mut frame) {
            let Ok(event) = event else { return (events, true) };
            events.push(event);
        }
    }
    (events, false)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&frame_len, body)) = bytes.split_first() else { return };
    assert_eq!(decode(body, usize::from(frame_len) + 1), decode(body, usize::MAX));
});
