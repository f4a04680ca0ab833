//! A policy's rules and credentials, and what is matched against them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_egress::fuzzing::policy(bytes);
});
