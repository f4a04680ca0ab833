//! Manifest nodes and image references.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_storage::fuzzing::manifest(bytes);
});
