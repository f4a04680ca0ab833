//! Patches, as real git applies them.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::Path,
    process::Command,
};

use coppice_proto::disks::PatchRequest;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{Disks, disk_of, filter, write};
use crate::testing::TestDisk;

fn patch(disks: &Disks, path: &str) -> Vec<u8> {
    disks.differ().patch(&PatchRequest { filter: Some(filter(path, &[])) }).unwrap()
}

#[track_caller]
fn git(directory: &Path, arguments: &[&str]) {
    let mut git = Command::new("git");
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    let output = git.current_dir(directory).args(arguments).output().unwrap();
    assert!(output.status.success(), "git {arguments:?}: {output:?}");
}

/// Checks that the patch turns the one tree into the other, and back.
fn check(old: impl Fn(&Path), new: impl Fn(&Path)) {
    let from = TestDisk::with_size(32, "", |root| old(&root.join("repo")));
    let to = TestDisk::with_size(32, "", |root| new(&root.join("repo")));
    let scratch = tempfile::tempdir().unwrap();
    let checkout = scratch.path().join("checkout");
    old(&checkout);
    write(scratch.path(), "patch", patch(&Disks::new(&from, &to), "/repo"));
    for (flags, goal) in [(&[][..], &to), (&["--reverse"], &from)] {
        git(&checkout, &[&["apply", "../patch"], flags].concat());
        let goal = goal.tree().join("repo");
        git(&checkout, &["diff", "--no-index", "--exit-code", ".", goal.to_str().unwrap()]);
    }
}

const ODD_NAMES: [&[u8]; 5] =
    [b"two words ", b"\"quote\\", b"line\n+++ b/x", b"\x1b[31m\t", b"\xff\xc3\xa9"];

fn make_executable(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn git_applies_every_kind_of_change() {
    let noise = |seed, length| {
        let mut random = StdRng::seed_from_u64(seed);
        Vec::from_iter((0..length).map(|_| random.random::<u8>()).chain([0]))
    };
    let old = |root: &Path| {
        for name in ["same", "gone/file", "emptied", "chmod", "chmod and edit", "to binary"] {
            write(root, name, "text\n");
        }
        write(root, "gone empty", "");
        write(root, "filled", "");
        write(root, "newline added", "one\ntwo");
        write(root, "newline removed", "one\ntwo\n");
        write(root, "crlf", "one\r\ntwo\r\n");
        write(root, "latin1", b"caf\xe9\n");
        write(root, "binary", noise(1, 5000));
        write(root, "gone binary", noise(2, 70));
        write(root, "many lines", "\n".repeat(150_000));
        write(root, "to directory", "file\n");
        write(root, "to file/inside", "file\n");
        symlink("same", root.join("link")).unwrap();
        for name in ODD_NAMES {
            write(&root.join("edited"), OsStr::from_bytes(name), "old\n");
        }
    };
    let new = |root: &Path| {
        for name in ["same", "new/file", "filled", "chmod", "new script"] {
            write(root, name, "text\n");
        }
        write(root, "chmod and edit", "other\n");
        for name in ["chmod", "chmod and edit", "new script"] {
            make_executable(&root.join(name));
        }
        write(root, "emptied", "");
        write(root, "newline added", "one\ntwo\n");
        write(root, "newline removed", "one\ntwo");
        write(root, "crlf", "one\r\nthree\r\n");
        write(root, "latin1", b"th\xe9\n");
        write(root, "binary", noise(3, 4000));
        write(root, "to binary", "\0");
        (0..60).for_each(|length| write(root, format!("new binary {length}"), noise(4, length)));
        write(root, "many lines", "\n".repeat(150_001));
        write(root, "to directory/inside", "file\n");
        write(root, "to file", "file\n");
        symlink("chmod", root.join("link")).unwrap();
        symlink("new\nline", root.join("new link")).unwrap();
        for name in ODD_NAMES {
            write(&root.join("edited"), OsStr::from_bytes(name), "new\n");
            write(&root.join("empty"), OsStr::from_bytes(name), "");
        }
    };
    check(old, new);
}

/// Git cannot reverse the removal of a symlink, even in a patch of its own.
#[test]
fn git_applies_a_change_between_a_file_and_a_symlink() {
    let fill = |root: &Path, file: &str, link: &str| {
        write(root, file, "text\n");
        symlink("target", root.join(link)).unwrap();
    };
    let from = TestDisk::with_size(16, "", |root| fill(root, "one", "two"));
    let to = TestDisk::with_size(16, "", |root| fill(root, "two", "one"));
    let scratch = tempfile::NamedTempFile::new().unwrap();
    fs::write(&scratch, patch(&Disks::new(&from, &to), "/")).unwrap();
    git(from.tree(), &["apply", scratch.path().to_str().unwrap()]);
    git(from.tree(), &["diff", "--no-index", "--exit-code", ".", to.tree().to_str().unwrap()]);
}

#[test]
fn git_applies_random_edits_of_lines() {
    let fill = |root: &Path, is_edited: bool| {
        let mut random = StdRng::seed_from_u64(5);
        for file in 0..150 {
            let mut text = String::new();
            for _ in 0..random.random_range(0..60) {
                let line = *["a\n", "b\n", "c\n", "\n", "-- d\n", "e"].choose(&mut random).unwrap();
                // Of twelve lines, one is only in the old file and one only in the new.
                if random.random_range(0..12) != u8::from(is_edited) {
                    text.push_str(line);
                }
            }
            write(root, file.to_string(), text);
        }
    };
    check(|root| fill(root, false), |root| fill(root, true));
}

#[test]
fn a_patch_reads_as_gits_own_and_leaves_out_what_git_refuses() {
    let from = disk_of("", &["repo/file", "repo/owned"]);
    let to = TestDisk::with_size(16, "", |root| {
        write(root, "repo/file", "new\n");
        write(root, "repo/owned", "repo/owned");
        write(root, "repo/.git/HEAD", "ref");
    });
    to.debugfs("sif /repo/owned uid 77\nmkdir /repo/empty");
    let disks = Disks::new(&from, &to);
    let expected = "diff --git a/file b/file\nindex ca85c43..3e75765 100644\n\
        --- a/file\n+++ b/file\n\
        @@ -1 +1 @@\n-repo/file\n\\ No newline at end of file\n+new\n";
    for path in ["/repo", "/repo/file"] {
        assert_eq!(String::from_utf8(patch(&disks, path)).unwrap(), expected);
    }
}
