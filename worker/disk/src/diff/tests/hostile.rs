//! Filesystems that are corrupt, or made to be costly.

use std::fs::File;

use coppice_proto::{Code, agent::DESCRIPTION_BYTES, disks::PatchRequest};
use prost::Message;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{DiffRequest, Disks, changed, disk_of, everything, filter, summary, write};
use crate::{ext4::Filesystem, files::Files, testing::TestDisk};

#[test]
fn a_loop_is_an_error_that_a_filter_avoids() {
    let disk = disk_of("", &["a/b/file", "other/file"]);
    let disks = Disks::edited(&disk, "ln /a /a/b/again\nrm /other/file");
    let error = disks.entries(&everything(), 0).unwrap_err();
    assert_eq!(error.code, Code::DiskUnreadable);
    assert!(error.message.contains("/a/b/again"), "{error}");
    assert_eq!(disks.summary(&filter("/", &["again"])), "-/other/file");
}

#[test]
fn a_huge_sparse_file_costs_only_its_data() {
    let disk = disk_of("", &["sparse"]);
    disk.debugfs("sif /sparse size 0x10000000000");
    let zeros = Disks::edited(&disk, "fallocate /sparse 200000000 200000003");
    assert_eq!(zeros.summary(&everything()), "");
    let written = Disks::edited(&disk, "zap_block -f /sparse -o 4000 -l 1 -p 1 0");
    assert_eq!(written.summary(&everything()), "~/sparse");

    let error = written.differ().patch(&PatchRequest::default()).unwrap_err();
    assert!(error.message.contains("/sparse") && error.message.contains("`exclude`"), "{error}");
}

#[test]
fn a_directory_of_a_million_entries_is_paged() {
    // Making them one by one would take minutes, so a file of entries is turned into a directory.
    let from = TestDisk::with_size(64, "-O ^metadata_csum", |root| write(root, "file", ""));
    let inode = from.files().resolve(b"/file", false).unwrap().inode.number;
    let mut entries = Vec::new();
    for index in 0..1 << 20 {
        // The inode, the lengths of the entry and of its name, its type, and the name.
        entries.extend_from_slice(&inode.to_le_bytes());
        entries.extend_from_slice(&[16, 0, 8, 1]);
        entries.extend_from_slice(format!("{index:08}").as_bytes());
    }
    write(from.tree(), "entries", entries);
    let source = from.tree().join("entries");
    let disks =
        Disks::edited(&from, &format!("write {} /big\nsif /big mode 040755", source.display()));

    let request = DiffRequest { after: "/big/00000007".into(), limit: 2, filter: None };
    let page = disks.differ().page(&request).unwrap();
    assert_eq!(page.next, "/big/00000009");
    assert_eq!(summary(page.entries), "+/big/00000008 +/big/00000009");
}

#[test]
fn long_paths_shorten_a_page_and_longer_ones_are_an_error() {
    let from = disk_of("", &[]);
    let descend = format!("mkdir {0}\ncd {0}\n", "d".repeat(250));
    let links = String::from_iter((0..90).map(|it| format!("symlink {it} target\n")));
    let deep = Disks::edited(&from, &(descend.repeat(16) + &links));
    let page = deep.differ().page(&DiffRequest::default()).unwrap();
    assert!(!page.next.is_empty() && page.encoded_len() <= DESCRIPTION_BYTES);
    assert_eq!(deep.entries(&everything(), 0).unwrap().len(), 16 + 90);

    let error = Disks::edited(&from, &descend.repeat(17)).entries(&everything(), 0).unwrap_err();
    assert!(error.message.contains("`path`"), "{error}");
}

#[test]
fn damage_to_the_later_disk_hides_no_change() {
    // With checksums, nearly all damage would be an error.
    let disk = TestDisk::with_size(8, "-O ^metadata_csum -N 64", |root| {
        for path in ["a/b/one", "a/two", "c/three"] {
            write(root, path, path);
        }
        File::create(root.join("c/empty")).unwrap();
        std::os::unix::fs::symlink("one", root.join("a/b/link")).unwrap();
    });
    let (sound, mut random) = (disk.bytes(), StdRng::seed_from_u64(1));
    let blocks = (0..).step_by(4096).zip(sound.chunks(4096)).filter(|(_, it)| *it != [0; 4096]);
    let used = blocks.flat_map(|(start, block)| (start..).zip(block).filter(|(_, it)| **it != 0));
    let used = Vec::from_iter(used.filter(|(_, it)| **it != 0xff).map(|(offset, _)| offset));
    let mut changes = 0;
    for round in 0..300 {
        let mut damaged = sound.clone();
        for _ in 0..3 {
            let offset: usize = *used.choose(&mut random).unwrap();
            damaged[offset] ^= 1 << random.random_range(0..8);
        }
        let changed = changed(&sound, &damaged);
        let Ok(to) = Filesystem::open(damaged) else { continue };
        let disks = Disks { from: disk.files(), to: Files::new(to), changed };
        if let (Ok(found), Ok(expected)) = (disks.entries(&everything(), 0), disks.expected()) {
            changes += found.len();
            assert_eq!(summary(found), expected, "round {round}");
        }
        // The other way round, any answer will do.
        let reversed = Disks { from: disks.to, to: disks.from, changed: disks.changed };
        _ = reversed.differ().patch(&PatchRequest::default());
    }
    assert!(changes > 20, "{changes}");
}
