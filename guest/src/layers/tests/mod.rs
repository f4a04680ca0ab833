//! These run as root, as the agent does.

mod copies;
mod layers;
mod mounts;
mod reference;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::{layer, root::Root};

/// `cap_dac_override` and `cap_fowner`, whose bits spell a newline.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// A root, deep inside a directory of the test's own, and a neighbour that it must never touch.
struct Fixture {
    _dir: TempDir,
    path: PathBuf,
    outside: PathBuf,
    root: Root,
}

impl Fixture {
    fn new() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "the tests of layers need root");
        let dir = tempfile::tempdir().unwrap();
        let above = dir.path().join("up/".repeat(24));
        let (path, outside) = (above.join("root"), above.join("outside"));
        fs::create_dir_all(&path).unwrap();
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("a"), "precious").unwrap();
        Self { root: Root::at(&path).unwrap(), _dir: dir, path, outside }
    }

    fn with(layers: &[&[&str]]) -> Self {
        let fixture = Self::new();
        layers.iter().for_each(|entries| fixture.apply(entries).unwrap());
        fixture
    }

    fn apply(&self, entries: &[&str]) -> std::io::Result<()> {
        layer::apply(&self.root, &tar(entries)[..])
    }

    /// In the notation of [`tar`].
    fn tree(&self) -> Vec<String> {
        describe(&self.path)
    }

    fn stat(&self, name: &str) -> fs::Metadata {
        fs::symlink_metadata(self.path.join(name)).unwrap()
    }

    fn owner_and_mode(&self, name: &str) -> (u32, u32, u32) {
        let metadata = self.stat(name);
        (metadata.uid(), metadata.gid(), metadata.mode() & 0o7777)
    }
}

fn describe(top: &Path) -> Vec<String> {
    let describe = |name: PathBuf| match (top.join(&name), name.display()) {
        (path, name) if path.is_symlink() => {
            format!("{name}->{}", fs::read_link(path).unwrap().display())
        }
        (path, name) if path.is_dir() => format!("{name}/"),
        (path, name) => format!("{name}={}", fs::read_to_string(path).unwrap()),
    };
    names(top).into_iter().map(describe).collect()
}

fn names(top: &Path) -> Vec<PathBuf> {
    let (mut names, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(top.join(&dir)).unwrap().map(Result::unwrap) {
            let name = dir.join(entry.file_name());
            pending.extend(entry.file_type().unwrap().is_dir().then(|| name.clone()));
            names.push(name);
        }
    }
    names.sort();
    names
}

/// Entries are `folder/`, `file=content`, `symlink->target` or `link=>target`.
fn tar(entries: &[&str]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    entries.iter().for_each(|entry| append(&mut tar, entry, &[], |_| ()));
    tar.into_inner().unwrap()
}

/// Names go into extended records, which take them as they are.
fn append(
    tar: &mut Builder<Vec<u8>>,
    entry: &str,
    records: &[(&str, &[u8])],
    adjust: impl Fn(&mut Header),
) {
    let (kind, name, link, content) = if let Some((name, target)) = entry.split_once("->") {
        (EntryType::Symlink, name, target, "")
    } else if let Some((name, target)) = entry.split_once("=>") {
        (EntryType::Link, name, target, "")
    } else if entry.ends_with('/') {
        (EntryType::Directory, entry, "", "")
    } else {
        let (name, content) = entry.split_once('=').unwrap_or((entry, ""));
        (EntryType::Regular, name, "", content)
    };
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_000_000);
    header.set_size(content.len() as u64);
    adjust(&mut header);
    header.set_cksum();
    let names = [("path", name.as_bytes()), ("linkpath", link.as_bytes())];
    let names = names.into_iter().filter(|(_, value)| !value.is_empty());
    tar.append_pax_extensions(records.iter().copied().chain(names)).unwrap();
    tar.append(&header, content.as_bytes()).unwrap();
}

/// A tar with one entry of each kind, with every attribute that a tar can carry.
fn tar_of_every_kind() -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    let owned = |mode| {
        move |header: &mut Header| {
            header.set_uid(1000);
            header.set_gid(50);
            header.set_mode(mode);
        }
    };
    let node = |kind, minor| {
        move |header: &mut Header| {
            header.set_entry_type(kind);
            header.set_device_major(if kind == EntryType::Fifo { 0 } else { 1 }).unwrap();
            header.set_device_minor(minor).unwrap();
        }
    };
    append(&mut tar, "odd/", &[("SCHILY.xattr.user.note", b"a\n\nb")], owned(0o3770));
    let records = [
        ("SCHILY.xattr.security.capability", CAPABILITY),
        ("mtime", b"1234.5"),
        ("uid", b"3000000"),
    ];
    append(&mut tar, "odd/tool=binary", &records, owned(0o4750));
    append(&mut tar, "odd/twin=>odd/tool", &records, owned(0o4750));
    append(&mut tar, "odd/link->./tool", &[], owned(0o777));
    append(&mut tar, "odd/null", &[], node(EntryType::Char, 3));
    append(&mut tar, "odd/pipe", &[], node(EntryType::Fifo, 0));
    append(&mut tar, &format!("odd/{}=long", "é\n".repeat(80)), &[], |_| ());
    tar.into_inner().unwrap()
}

fn xattr(path: &Path, name: &std::ffi::CStr) -> Option<Vec<u8>> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).unwrap();
    let mut value = [0u8; 256];
    // SAFETY: both strings end in NUL, and the buffer is as long as the call is told.
    let size = unsafe {
        libc::lgetxattr(path.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), value.len())
    };
    Some(value[..usize::try_from(size).ok()?].to_vec())
}

/// All that a program could tell of each file, but the fractions of its time.
fn inspect(top: &Path) -> Vec<String> {
    let inspect = |name: PathBuf| {
        let path = top.join(&name);
        let it = fs::symlink_metadata(&path).unwrap();
        let content = it.is_file().then(|| (it.nlink(), fs::read_to_string(&path).unwrap()));
        let xattrs = [c"user.note", c"security.capability"].map(|name| xattr(&path, name));
        let numbers = (it.uid(), it.gid(), it.rdev(), it.mtime());
        let link = fs::read_link(&path).ok();
        format!("{name:?} {:o} {numbers:?} {content:?} {link:?} {xattrs:?}", it.mode())
    };
    names(top).into_iter().map(inspect).collect()
}
