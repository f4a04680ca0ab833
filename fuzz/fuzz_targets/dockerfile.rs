//! A Dockerfile, read and planned.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_image::fuzzing::dockerfile(bytes);
});
