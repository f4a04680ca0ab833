//! A guest's DNS query.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_egress::fuzzing::dns(bytes);
});
