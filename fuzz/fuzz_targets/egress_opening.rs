//! The first bytes of a guest's connection: a TLS hello, HTTP or neither.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_egress::fuzzing::opening(bytes);
});
