//! A resolver's reply, on its way to a guest.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_egress::fuzzing::dns_answer(bytes);
});
