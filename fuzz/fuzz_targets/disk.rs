//! A guest's ext4 and its journal: reads, lists, archives and diffs. It needs e2fsprogs.

#![no_main]

use std::sync::LazyLock;

use coppice_disk::{ext4, files, fuzzing::Subject};
use testing::{CHECKED_FORMAT, TestDisk, UNCHECKED_FORMATS};

// The disks are those of the crate's own tests.
#[allow(dead_code)]
#[path = "../../worker/disk/src/testing.rs"]
mod testing;

static SUBJECTS: LazyLock<Vec<Subject>> = LazyLock::new(|| {
    let formats = UNCHECKED_FORMATS.into_iter().chain([CHECKED_FORMAT]);
    formats.map(|options| Subject::new(TestDisk::for_fuzzing(options).bytes())).collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&choice, edits)) = bytes.split_first() {
        SUBJECTS[usize::from(choice) % SUBJECTS.len()].exercise(edits);
    }
});
