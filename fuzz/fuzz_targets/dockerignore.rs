//! The patterns of a `.dockerignore`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_image::fuzzing::dockerignore(bytes);
});
