//! Diffs of images that e2fsprogs made and edited, checked against full listings.

mod edits;
mod hostile;
mod patches;

use std::{collections::BTreeMap, fs, ops::Range, path::Path};

use coppice_proto::disks::diff_entry::Change::{self, Added, Modified, Removed};

use super::{DiffEntry, DiffFilter, DiffRequest, Differ, Files, Filesystem, Kind};
use crate::{Result, ext4::ROOT, testing::TestDisk};

/// Two disks, and exactly the blocks in which they differ.
struct Disks {
    from: Files,
    to: Files,
    changed: Vec<Range<u64>>,
}

impl Disks {
    fn new(from: &TestDisk, to: &TestDisk) -> Self {
        Self { from: from.files(), to: to.files(), changed: changed(&from.bytes(), &to.bytes()) }
    }

    /// A disk, and a copy of it after some commands of debugfs.
    fn edited(disk: &TestDisk, commands: &str) -> Self {
        let copy = disk.copy();
        copy.debugfs(commands);
        Self::new(disk, &copy)
    }

    fn differ(&self) -> Differ<'_> {
        Differ::new(&self.from, &self.to, self.changed.iter().cloned())
    }

    /// Whether the walk may skip subtrees.
    fn is_pruned(&self) -> bool {
        let differ = self.differ();
        differ.affected(&differ.scope(&everything(), None).unwrap()).unwrap().is_some()
    }

    fn entries(&self, filter: &DiffFilter, limit: u32) -> coppice_proto::Result<Vec<DiffEntry>> {
        let mut request = DiffRequest { filter: Some(filter.clone()), limit, ..Default::default() };
        let (differ, mut entries) = (self.differ(), Vec::new());
        loop {
            let page = differ.page(&request)?;
            assert!(limit == 0 || page.entries.len() <= limit as usize);
            entries.extend(page.entries);
            if page.next.is_empty() {
                return Ok(entries);
            }
            request.after = page.next;
        }
    }

    /// The diff in short, such as `+/new ~/edited -/gone`.
    #[track_caller]
    fn summary(&self, filter: &DiffFilter) -> String {
        summary(self.entries(filter, 0).unwrap())
    }

    /// What comparing a full listing of each disk gives.
    fn expected(&self) -> Result<String> {
        let (old, new) = (listing(self.from.filesystem())?, listing(self.to.filesystem())?);
        let mut changes = BTreeMap::from_iter(new.keys().map(|path| (path, Added)));
        for (path, before) in &old {
            match new.get(path) {
                Some(after) if after == before => changes.remove(path),
                Some(_) => changes.insert(path, Modified),
                None => changes.insert(path, Removed),
            };
        }
        Ok(Vec::from_iter(changes.into_iter().map(|(path, change)| line(change, path))).join(" "))
    }
}

fn changed(from: &[u8], to: &[u8]) -> Vec<Range<u64>> {
    let blocks = (0..).zip(from.chunks(4096).zip(to.chunks(4096)));
    let differing = blocks.filter(|(_, (from, to))| from != to);
    let tail = from.len().min(to.len()) as u64..from.len().max(to.len()) as u64;
    differing.map(|(block, _)| block * 4096..(block + 1) * 4096).chain([tail]).collect()
}

fn summary(entries: Vec<DiffEntry>) -> String {
    let lines = entries.iter().map(|entry| {
        let path = if entry.raw_path.is_empty() { entry.path.as_bytes() } else { &entry.raw_path };
        line(entry.change(), path)
    });
    Vec::from_iter(lines).join(" ")
}

fn line(change: Change, path: &[u8]) -> String {
    let mark = match change {
        Added => '+',
        Modified => '~',
        Removed => '-',
    };
    format!("{mark}{}", path.escape_ascii())
}

#[derive(PartialEq)]
struct Listed {
    kind: Kind,
    mode_and_owner: [u32; 3],
    content: Vec<u8>,
}

/// Every path of a disk, with all its content. It fails on a tree that no test means to make.
fn listing(disk: &Filesystem) -> Result<BTreeMap<Vec<u8>, Listed>> {
    let (mut listing, mut unread) = (BTreeMap::new(), vec![(Vec::new(), ROOT)]);
    while let Some((path, number)) = unread.pop() {
        let inode = disk.inode(number)?;
        if listing.len() > 20_000 || inode.size > 16 << 20 {
            return Err(crate::Error::TooLarge("the listing".into()));
        }
        let mut content = Vec::new();
        match inode.kind {
            Kind::Directory => {
                for entry in disk.entries(&inode)? {
                    let entry = entry?;
                    unread.push(([&path[..], b"/", &entry.name].concat(), entry.inode));
                }
            }
            Kind::File => {
                content.resize(inode.size.try_into().unwrap(), 0);
                disk.read_at(&inode, 0, &mut content)?;
            }
            Kind::Symlink => content = disk.read_link(&inode)?,
            Kind::CharDevice | Kind::BlockDevice => content = format!("{:?}", inode.device).into(),
            Kind::Fifo | Kind::Socket => {}
        }
        let path = if path.is_empty() { b"/".to_vec() } else { path };
        let mode_and_owner = [inode.mode, inode.uid, inode.gid];
        listing.insert(path, Listed { kind: inode.kind, mode_and_owner, content });
    }
    Ok(listing)
}

fn everything() -> DiffFilter {
    DiffFilter::default()
}

fn filter(path: &str, exclude: &[&str]) -> DiffFilter {
    DiffFilter { path: path.into(), exclude: exclude.iter().map(|&it| it.into()).collect() }
}

/// Writes a file, and makes the directories above it.
fn write(root: &Path, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// A disk with files that hold their own paths.
fn disk_of(options: &str, paths: &[&str]) -> TestDisk {
    TestDisk::with_size(16, options, |root| paths.iter().for_each(|it| write(root, it, it)))
}
