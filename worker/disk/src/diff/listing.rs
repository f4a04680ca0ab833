//! The entries of a directory on both disks, matched by name and sorted.

use super::limits::LISTING_BYTES;
use crate::{Error, Result};

/// The inode numbers that a name has on the earlier and the later disk. It is 0 where the name is
/// absent.
pub type Numbers = [u32; 2];

/// All names share one allocation, since a directory may have a million.
pub struct Listing {
    names: Vec<u8>,
    entries: Vec<Entry>,
    /// The memory that it may take.
    room: usize,
}

struct Entry {
    start: u32,
    end: u32,
    numbers: Numbers,
}

impl Entry {
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.start as usize..self.end as usize]
    }
}

impl Listing {
    pub fn new(room: usize) -> Self {
        Self { names: Vec::new(), entries: Vec::new(), room }
    }

    /// The memory that is left for the listings of its subdirectories.
    pub fn room_left(&self) -> usize {
        self.room.saturating_sub(self.names.len() + self.entries.len() * size_of::<Entry>())
    }

    pub fn push(&mut self, name: &[u8], numbers: Numbers) -> Result<()> {
        if self.room_left() < name.len() + size_of::<Entry>() {
            let mib = LISTING_BYTES >> 20;
            return Err(Error::TooLarge(format!("a diff holds at most {mib} MiB of names")));
        }
        let end = |names: &[u8]| u32::try_from(names.len()).expect("the room is under 4 GiB");
        let start = end(&self.names);
        self.names.extend(name);
        self.entries.push(Entry { start, end: end(&self.names), numbers });
        Ok(())
    }

    /// Joins the two entries of each name that both disks have, and keeps those that are wanted.
    pub fn sort(&mut self, is_wanted: impl Fn(Numbers) -> bool) -> Result<()> {
        let (names, mut has_duplicate) = (&self.names, false);
        self.entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.name(names)));
        self.entries.dedup_by(|next, kept| {
            let is_same = next.name(names) == kept.name(names);
            if is_same {
                for (kept, next) in kept.numbers.iter_mut().zip(next.numbers) {
                    has_duplicate |= *kept != 0 && next != 0;
                    *kept |= next;
                }
            }
            is_same
        });
        if has_duplicate {
            return Err(Error::Corrupt("a directory has two entries with one name".into()));
        }
        self.entries.retain(|entry| is_wanted(entry.numbers));
        self.entries.shrink_to_fit();
        Ok(())
    }

    /// The first name that is left, once the listing is sorted.
    pub fn peek(&self) -> Option<&[u8]> {
        self.entries.last().map(|entry| entry.name(&self.names))
    }

    pub fn pop(&mut self) -> Option<(&[u8], Numbers)> {
        self.entries.pop().map(|entry| (entry.name(&self.names), entry.numbers))
    }
}
