//! A directory's content, a page at a time and in bounded memory, however much it holds.

use std::{
    collections::BinaryHeap,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use coppice_proto::{
    Result,
    agent::{DESCRIPTION_BYTES, LIST_DEPTH, ListRequest, Listing, entry::Kind},
};
use prost::Message;

use super::{at_path, describe};
use crate::user::AccountNames;

const PAGE_ENTRIES: u32 = 1000;

pub async fn list(
    ListRequest { folder: dir, depth, after, limit }: ListRequest,
) -> Result<Listing> {
    at_path(dir.unwrap_or_default(), "list", move |root, _| {
        let mut page = Page {
            root,
            names: AccountNames::read(),
            listing: Listing::default(),
            room: limit.clamp(1, PAGE_ENTRIES) as usize,
            bytes: 0,
            last: PathBuf::new(),
        };
        let after: Vec<_> = Path::new(OsStr::from_bytes(&after)).iter().collect();
        page.fill(Path::new(""), &after, depth.clamp(1, LIST_DEPTH))?;
        Ok(page.listing)
    })
    .await
}

struct Page<'a> {
    root: &'a Path,
    names: AccountNames,
    listing: Listing,
    room: usize,
    bytes: usize,
    /// Relative to the root.
    last: PathBuf,
}

impl Page<'_> {
    /// Adds what `dir` holds past the path `after`, which is relative to it.
    fn fill(&mut self, dir: &Path, after: &[&OsStr], depth: u32) -> io::Result<()> {
        let mut passed = after.first().map(|&name| name.to_owned()).unwrap_or_default();
        let resumed = dir.join(&passed);
        if !after.is_empty()
            && self.root.join(&resumed).symlink_metadata().is_ok_and(|it| it.is_dir())
        {
            self.descend(&resumed, &after[1..], depth);
        }
        // This loops more than once only if entries vanish before they are described.
        while self.listing.next.is_empty() {
            let wanted = self.room + 1;
            let names = first_names(&self.root.join(dir), &passed, wanted)?;
            for name in &names {
                self.add(dir.join(name), depth);
            }
            let Some(last) = names.into_iter().nth(wanted - 1) else { break };
            passed = last;
        }
        Ok(())
    }

    fn add(&mut self, path: PathBuf, depth: u32) {
        if self.room == 0 || self.bytes > DESCRIPTION_BYTES / 2 {
            self.listing.next = self.last.as_os_str().as_bytes().to_vec().into();
        } else if let Ok(entry) = describe(&self.root.join(&path), &self.names) {
            let is_dir = entry.kind() == Kind::Folder;
            self.room -= 1;
            self.bytes += entry.encoded_len();
            self.listing.entries.push(entry);
            self.last.clone_from(&path);
            if is_dir {
                self.descend(&path, &[], depth);
            }
        }
    }

    fn descend(&mut self, dir: &Path, after: &[&OsStr], depth: u32) {
        if depth > 1 {
            // It may have been removed meanwhile, or be one in /proc that even root cannot read.
            let _ = self.fill(dir, after, depth - 1);
        }
    }
}

/// The first `count` names past `after`, in order.
fn first_names(dir: &Path, after: &OsStr, count: usize) -> io::Result<Vec<OsString>> {
    let mut first = BinaryHeap::new();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        if *name > *after {
            first.push(name);
        }
        if first.len() > count {
            first.pop();
        }
    }
    Ok(first.into_sorted_vec())
}
