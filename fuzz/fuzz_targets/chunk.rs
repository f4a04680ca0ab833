//! The frames of a chunk, as they are once decrypted.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_storage::fuzzing::chunk(bytes);
});
