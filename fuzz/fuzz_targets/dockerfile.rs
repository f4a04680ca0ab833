//! A Dockerfile, or one argument in a Dockerfile, read and planned.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_image::fuzzing::dockerfile(bytes);
    coppice_image::fuzzing::dockerfile_argument(bytes);
});
