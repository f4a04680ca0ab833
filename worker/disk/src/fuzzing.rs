//! What the fuzzer runs, and the tests with seeded input.
//!
//! Random bytes are never a filesystem, so the input is a list of edits to a valid one.

use std::{io, sync::Arc};

use coppice_proto::{
    agent::{ListRequest, Listing, PathRequest, RangeRequest},
    disks::{DiffRequest, PatchRequest},
};

use crate::{
    Image,
    diff::Differ,
    ext4::{Filesystem, to_usize},
    files::Files,
};

/// Edits go to the pieces of this size that are not all zeros.
const PIECE_BYTES: usize = 64;
/// An edit is a piece's index in two bytes, an offset in it, and the byte to put there.
pub const EDIT_BYTES: usize = 4;
/// A download is broken off after this many messages.
const MESSAGES: usize = 16;

pub struct Subject {
    image: Arc<Vec<u8>>,
    files: Files,
    pieces: Vec<usize>,
}

/// What a disk answers, where it answers at all.
#[derive(Debug, Default, PartialEq)]
pub struct Answers {
    pub listing: Option<Listing>,
    pub is_archived: bool,
    pub may_be_behind: bool,
}

struct Edited {
    image: Arc<Vec<u8>>,
    edits: Vec<(u64, u8)>,
}

impl Subject {
    pub fn new(image: Vec<u8>) -> Self {
        let pieces = image.chunks(PIECE_BYTES).enumerate();
        let used = pieces.filter(|(_, piece)| **piece != [0; PIECE_BYTES]);
        // A file's repeated content would draw most of the edits.
        let varied = used.filter(|(_, piece)| piece[1..] != piece[..piece.len() - 1]);
        let pieces = varied.map(|(index, _)| index * PIECE_BYTES).collect();
        let image = Arc::new(image);
        let files = Files::new(Filesystem::open(image.clone()).expect("the disk is valid"));
        Self { image, files, pieces }
    }

    /// Makes every kind of request of the edited disk.
    pub fn exercise(&self, input: &[u8]) -> Answers {
        let edit = |&[low, high, offset, byte]: &[u8; EDIT_BYTES]| {
            let piece = usize::from(u16::from_le_bytes([low, high])) % self.pieces.len();
            ((self.pieces[piece] + usize::from(offset) % PIECE_BYTES) as u64, byte)
        };
        let edits: Vec<_> = input.as_chunks().0.iter().map(edit).collect();
        let pages = edits.iter().map(|&(at, _)| at & !0xFFF..(at | 0xFFF) + 1).collect::<Vec<_>>();
        let Ok(filesystem) = Filesystem::open(Edited { image: self.image.clone(), edits }) else {
            return Answers::default();
        };
        let files = Files::new(filesystem);
        let at = |path: &str| PathRequest { path: path.into(), ..PathRequest::default() };

        let list = |limit, after: &[u8]| {
            let (folder, after) = (Some(at("/")), after.to_vec().into());
            files.list(&ListRequest { folder, depth: 8, after, limit }).ok()
        };
        let listing = list(100, b"");
        list(2, b"home/ada/empty");
        for entry in listing.iter().flat_map(|listing| &listing.entries) {
            let request =
                RangeRequest { file: Some(at(&entry.path)), offset: None, length: Some(9) };
            _ = files.read_range(&request, |_| Ok(()));
        }
        _ = files.stat(&PathRequest { user: "ada".into(), ..at("~/notes") });

        let mut messages = 0;
        let packed = files.read_archive(&at("/"), |_| {
            messages += 1;
            if messages < MESSAGES { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        });
        for (from, to) in [(&self.files, &files), (&files, &self.files)] {
            let differ = Differ::new(from, to, pages.clone());
            _ = differ.page(&DiffRequest::default());
            _ = differ.patch(&PatchRequest::default());
        }
        let may_be_behind = files.filesystem().may_be_behind().is_some();
        Answers { listing, is_archived: packed.is_ok(), may_be_behind }
    }
}

impl Image for Edited {
    fn size(&self) -> u64 {
        self.image.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.image.read_exact_at(buffer, offset).expect("no read goes past the disk's end");
        for &(at, byte) in &self.edits {
            if let Some(old) = at.checked_sub(offset).and_then(|at| buffer.get_mut(to_usize(at))) {
                *old = byte;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::testing::{CHECKED_FORMAT, TestDisk, UNCHECKED_FORMATS};

    /// The pristine disk's answers, and then those after each of some seeded edits.
    fn answers(options: &str) -> (Answers, Vec<Answers>) {
        let subject = Subject::new(TestDisk::for_fuzzing(options).bytes());
        let pristine = subject.exercise(&[]);
        assert!(pristine.listing.is_some() && pristine.is_archived);
        let seeds = std::env::var("COPPICE_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
        let edited = (0..seeds).map(|seed| {
            let mut rng = SmallRng::seed_from_u64(seed);
            let length = rng.random_range(1..8) * EDIT_BYTES;
            subject.exercise(&(0..length).map(|_| rng.random()).collect::<Vec<_>>())
        });
        (pristine, edited.collect())
    }

    #[test]
    fn corruption_without_checksums_gives_answers_or_errors() {
        for options in UNCHECKED_FORMATS {
            let (_, edited) = answers(options);
            assert!(edited.iter().any(|it| it.listing.is_some()), "{options}");
            assert!(edited.iter().any(|it| it.listing.is_none()), "{options}");
        }
    }

    #[test]
    fn corruption_with_checksums_never_gives_a_wrong_listing() {
        // Owners' names and symlinks' targets may come from data blocks, which have no checksum.
        let metadata = |listing: &Listing| -> Vec<_> {
            let entries = listing.entries.iter().cloned();
            entries.map(|it| (it.path, it.kind, it.size, it.mode, it.uid, it.attributes)).collect()
        };
        let (pristine, edited) = answers(CHECKED_FORMAT);
        let expected = metadata(&pristine.listing.unwrap());
        for (seed, answers) in edited.iter().enumerate().filter(|(_, it)| !it.may_be_behind) {
            assert!(answers.listing.as_ref().is_none_or(|it| metadata(it) == expected), "{seed}");
        }
        assert!(edited.iter().any(|it| it.listing.is_some()));
        assert!(edited.iter().any(|it| it.listing.is_none()));
    }
}
