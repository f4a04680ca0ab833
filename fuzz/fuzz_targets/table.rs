//! The nodes of tables, of which volumes are made.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_storage::fuzzing::table(bytes);
});
