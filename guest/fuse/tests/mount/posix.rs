//! What one guest can expect of any filesystem.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::{
        fs::{FileExt, MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use coppice_proto::{agent::VolumeMount, volumes::LISTING_ENTRIES};
use nix::errno::Errno;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::harness::{Host, errno, uncached};

#[test]
fn random_writes_truncations_and_reopenings_match_a_plain_buffer() {
    let host = Host::new();
    let (guest, mut random) = (host.guest(), SmallRng::seed_from_u64(1));
    let (mut file, mut model) = (guest.open("file"), Vec::new());
    for step in 0..400_u32 {
        let (offset, len) = (random.random_range(0..600_000), random.random_range(1..300_000));
        match random.random_range(0..10) {
            0 => {
                file.set_len(offset as u64).unwrap();
                model.resize(offset, 0);
            }
            1 => {
                drop(file);
                file = guest.open("file");
            }
            2 => assert!(uncached(&file).unwrap().as_bytes() == model, "step {step}"),
            3 => assert!(guest.read("file").as_bytes() == model, "step {step}"),
            4 if step.is_multiple_of(4) => file.sync_all().unwrap(),
            _ => {
                let data = vec![random.random_range(b'a'..=b'z'); len];
                file.write_all_at(&data, offset as u64).unwrap();
                model.resize(model.len().max(offset + len), 0);
                model[offset..offset + len].copy_from_slice(&data);
            }
        }
    }
    file.sync_all().unwrap();
    assert!(host.guest().read("file").as_bytes() == model);
}

#[test]
fn a_file_with_no_name_left_works_until_it_is_closed() {
    let host = Host::new();
    let guest = host.guest();
    let file = guest.open("file");
    fs::remove_file(guest.path("file")).unwrap();
    file.write_all_at(b"content", 0).unwrap();
    file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
    file.sync_all().unwrap();
    let found = file.metadata().unwrap();
    assert_eq!((found.nlink(), found.mode()), (0, 0o100_600));
    assert_eq!(uncached(&file).unwrap(), "content");
    assert_eq!(guest.run("exec 3> f; echo text >&3; rm f; cat /proc/self/fd/3; ls"), "text\n");
}

#[test]
fn a_listing_of_several_pages_shows_each_entry_once_while_entries_are_removed() {
    let host = Host::new();
    let guest = host.guest();
    let count = 2 * LISTING_ENTRIES + 10;
    guest.run(&format!("mkdir dir && cd dir && seq {count} | xargs touch"));
    let mut seen = BTreeSet::new();
    for entry in fs::read_dir(guest.path("dir")).unwrap().map(Result::unwrap) {
        assert!(entry.file_type().unwrap().is_file() && seen.insert(entry.file_name()));
        fs::remove_file(entry.path()).unwrap();
    }
    assert_eq!((seen.len(), guest.run("ls -a dir").as_str()), (count, ".\n..\n"));
}

#[test]
fn a_file_that_is_replaced_all_the_time_can_always_be_read_whole() {
    let host = Host::new();
    let (guest, is_done) = (host.guest(), AtomicBool::new(false));
    let (path, root) = (guest.path("file"), guest.path(""));
    fs::write(&path, "whole").unwrap();
    thread::scope(|scope| {
        for temp in ["a", "b", "c"].map(|name| root.join(name)) {
            let (path, is_done) = (&path, &is_done);
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    fs::write(&temp, "whole").and_then(|()| fs::rename(&temp, path)).unwrap();
                }
            });
        }
        let reads: Vec<_> = (0..300).map(|_| fs::read_to_string(&path)).collect();
        is_done.store(true, Relaxed);
        reads.into_iter().for_each(|read| assert_eq!(read.unwrap(), "whole"));
    });
}

#[test]
fn concurrent_appends_and_locked_updates_in_one_guest_lose_nothing() {
    let host = Host::new();
    let script = "echo 0 > count
        for writer in 1 2 3 4; do
            for n in $(seq 25); do
                echo $writer.$n >> log
                { flock 3; read -r old < count; echo $((old + 1)) > count; } 3< count
            done &
        done
        wait; sort -u log | wc -l; cat count";
    assert_eq!(host.guest().run(script), "100\n100\n");
}

#[test]
fn modes_and_owners_are_enforced_and_inherited() {
    let host = Host::new();
    let guest = host.guest();
    guest.run("echo secret > private; chmod 600 private; mkdir -m 2777 team; chgrp 50 team");
    let script = "umask 027; mkdir team/dir; : > own; stat -c '%a %u:%g' team/dir own; cat private";
    let output = guest.command(script).uid(1000).gid(1000).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "2750 1000:50\n640 1000:1000\n");
    assert!(String::from_utf8(output.stderr).unwrap().contains("Permission denied"));
}

#[test]
fn bad_requests_get_the_usual_errors() {
    let host = Host::new();
    let guest = host.guest();
    guest.run("mkdir -p full/inner empty");
    assert_eq!(errno(fs::remove_dir(guest.path("full"))), Errno::ENOTEMPTY);
    assert_eq!(errno(fs::rename(guest.path("empty"), guest.path("full"))), Errno::ENOTEMPTY);
    assert_eq!(errno(File::create(guest.path(&"n".repeat(256)))), Errno::ENAMETOOLONG);
    assert_eq!(errno(guest.open("file").write_at(b"far", 1 << 62)), Errno::EFBIG);
}

#[test]
fn setting_the_mounts_keeps_what_is_unchanged_and_ends_the_rest() {
    let host = Host::new();
    let guest = host.guest();
    let file = guest.open("file");
    guest.mounts.set(&[guest.spec()]).unwrap();
    file.write_all_at(b"content", 0).unwrap();
    file.sync_all().unwrap();

    guest.mounts.set(&[VolumeMount { read_only: true, ..guest.spec() }]).unwrap();
    assert_eq!(errno(file.write_at(b"late", 0)), Errno::ENOTCONN);
    assert_eq!(errno(fs::write(guest.path("file"), "")), Errno::EROFS);
    assert_eq!(guest.read("file"), "content");

    guest.mounts.set(&[]).unwrap();
    assert!(guest.mounts.is_empty() && !guest.path("file").exists());
    fs::write(guest.path("plain"), "").unwrap();
    let path = guest.path("plain/below").display().to_string();
    let error = guest.mounts.set(&[VolumeMount { path: path.clone(), read_only: false }]);
    assert!(error.unwrap_err().to_string().contains(&path));
}
