//! The target and hosts of a guest's HTTP request.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_egress::fuzzing::request(bytes);
});
