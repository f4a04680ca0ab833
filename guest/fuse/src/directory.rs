//! A directory that is being listed.
//!
//! The kernel continues a listing from an offset, and the host from a name. An entry's offset is its
//! position in this listing, so changes elsewhere in the directory neither hide nor repeat it.

use bytes::Bytes;
use coppice_proto::volumes::{DirectoryEntry, Listing, ReadDirectory, request::Operation};

use crate::{Result, kernel::put_directory_entry, link::Link};

pub struct OpenDirectory {
    inode: u64,
    parent: u64,
    /// The page that was fetched last, and the offset of its first entry.
    page: Listing,
    start: u64,
}

impl OpenDirectory {
    pub fn new(inode: u64, parent: u64) -> Self {
        Self { inode, parent, page: Listing::default(), start: 0 }
    }

    /// Returns entries from `offset` on, in the kernel's format. It returns none only at the end.
    pub async fn read(&mut self, link: &Link, offset: u64, limit: usize) -> Result<Bytes> {
        if offset == 0 || offset < self.start || self.end() == 0 {
            self.rewind(link).await?;
        }
        while offset >= self.end() && !self.page.is_last {
            let Some(last) = self.page.entries.last() else { break };
            let page = self.fetch(link, last.name.clone()).await?;
            (self.start, self.page) = (self.end(), page);
        }
        let mut out = Vec::new();
        for (at, entry) in (self.start..).zip(&self.page.entries) {
            if at >= offset && !put_directory_entry(&mut out, limit, entry, at + 1) {
                break;
            }
        }
        Ok(out.into())
    }

    fn end(&self) -> u64 {
        self.start + self.page.entries.len() as u64
    }

    async fn rewind(&mut self, link: &Link) -> Result<()> {
        (self.start, self.page) = (0, self.fetch(link, Bytes::new()).await?);
        let dots = [(".", self.inode), ("..", self.parent)];
        let entry = |(name, inode): (&'static str, _)| DirectoryEntry {
            name: name.into(),
            inode,
            mode: libc::S_IFDIR,
        };
        self.page.entries.splice(..0, dots.map(entry));
        Ok(())
    }

    async fn fetch(&self, link: &Link, after: Bytes) -> Result<Listing> {
        link.call(Operation::ReadDirectory(ReadDirectory { inode: self.inode, after })).await
    }
}
