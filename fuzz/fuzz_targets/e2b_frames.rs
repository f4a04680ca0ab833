//! The frames of a request in E2B's in-sandbox protocol.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_ingress::fuzzing::frames(bytes);
});
