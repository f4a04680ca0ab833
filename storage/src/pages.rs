//! The pages that go into an upload: finding them in files, and packing them into frames.

use std::num::NonZero;
use std::sync::{Arc, LazyLock, OnceLock};
use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use crate::chunk::{Compressor, Content, MAX_FRAME_PAGES, Packed};
use crate::extent::{Pages, Run, overlay, union};
use crate::{Error, PAGE_LEN, PAGE_SIZE, Result, to_usize};

/// How many pages one thread reads and compresses at a time.
pub(crate) const BATCH_PAGES: u64 = 256;

/// How many batches of pages one write works on at once: enough to keep the cores busy.
pub(crate) static BATCHES_AT_ONCE: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(32) + 1);

/// Pages that differ from a parent image. Each is at the same offset in the file as in the image,
/// and must not change while it is uploaded.
#[derive(Clone, Debug)]
pub struct Change {
    pub file: Arc<File>,
    /// In bytes, in any order. Each starts on a page boundary, and ends on one or with the image.
    pub ranges: Vec<Range<u64>>,
}

/// The file of every [`Change::zeros`]. It is recognised by its address, and never read.
static ZERO_DEVICE: OnceLock<Arc<File>> = OnceLock::new();

impl Change {
    /// Sets these byte ranges to zeros. The cost follows the data that the parent has there, and
    /// not the ranges' length.
    pub fn zeros(ranges: Vec<Range<u64>>) -> Self {
        let open = || Arc::new(File::open("/dev/zero").expect("every Linux host has /dev/zero"));
        Self { file: ZERO_DEVICE.get_or_init(open).clone(), ranges }
    }
}

/// The byte ranges of a sparse file that are not holes, in whole pages but for the file's last.
///
/// A page that was written with zeros is among them. This moves the file's cursor.
pub fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let len = file.metadata()?.len();
    let mut ranges = Vec::new();
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(union(ranges)),
            start => start?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        let (start, end) = (start.cast_unsigned(), end.cast_unsigned());
        ranges.push(start - start % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE).min(len));
    }
}

/// Changed pages, and the file that holds their newest content.
#[derive(Clone)]
pub(crate) struct FileRun {
    pages: Pages,
    file: Arc<File>,
}

impl FileRun {
    pub fn is_zeros(&self) -> bool {
        ZERO_DEVICE.get().is_some_and(|zeros| Arc::ptr_eq(zeros, &self.file))
    }
}

impl Run for FileRun {
    fn pages(&self) -> Pages {
        self.pages.clone()
    }

    fn slice(&self, pages: Pages) -> Self {
        Self { pages, file: self.file.clone() }
    }
}

/// Flattens `changes` for an image of `len` bytes. Later changes override earlier ones.
pub(crate) fn resolve(changes: Vec<Change>, len: u64) -> Result<Vec<FileRun>> {
    let pages_of = |bytes: &Range<u64>| {
        let aligned = |offset: u64| offset.is_multiple_of(PAGE_SIZE);
        let problem = if bytes.start > bytes.end || bytes.end > len {
            format!("are not within the image's {len}")
        } else if !aligned(bytes.start) || !(aligned(bytes.end) || bytes.end == len) {
            format!("are not whole pages of {PAGE_SIZE}")
        } else {
            return Ok(bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE));
        };
        Err(Error::invalid("change", format!("bytes {bytes:?} {problem}")))
    };
    changes.into_iter().try_fold(Vec::new(), |earlier, Change { file, ranges }| {
        let pages = union(ranges.iter().map(pages_of).collect::<Result<Vec<_>>>()?);
        let runs = pages.into_iter().map(|pages| FileRun { pages, file: file.clone() });
        Ok(overlay(&earlier, runs.collect()))
    })
}

/// Cuts `runs` into batches of [`BATCH_PAGES`] pages, the last of them shorter.
pub(crate) fn batches<R: Run>(runs: Vec<R>) -> Vec<Vec<R>> {
    let mut batches: Vec<Vec<R>> = Vec::new();
    let mut room = 0;
    for run in runs {
        let Range { mut start, end } = run.pages();
        while start < end {
            if room == 0 {
                batches.push(Vec::new());
                room = BATCH_PAGES;
            }
            let count = room.min(end - start);
            batches.last_mut().expect("one was pushed").push(run.slice(start..start + count));
            start += count;
            room -= count;
        }
    }
    batches
}

/// Reads the pages of `runs` one after another. What lies past the image's `len` is zeros.
pub(crate) fn read(runs: &[FileRun], len: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; to_usize(runs.iter().map(Run::page_count).sum()) * PAGE_LEN];
    let mut at = 0;
    for FileRun { pages, file } in runs {
        let offset = pages.start * PAGE_SIZE;
        let run_len = to_usize((pages.end * PAGE_SIZE).min(len) - offset);
        let read = file.read_exact_at(&mut bytes[at..][..run_len], offset);
        read.map_err(|cause| Error::ReadChange { offset, cause: cause.into() })?;
        at += run_len;
    }
    Ok(bytes)
}

/// A batch of pages, compressed.
pub(crate) struct PackedPages {
    /// Each page's number, and whether it is in the frames. The others are zeros.
    pub pages: Vec<(u64, bool)>,
    /// All are full but the last.
    pub frames: Vec<Packed>,
}

/// Packs the pages of `runs`, which lie one after another in `bytes`. It blocks.
pub(crate) fn pack(runs: &[impl Run], mut bytes: Vec<u8>) -> PackedPages {
    let mut pages = Vec::new();
    let mut kept = 0;
    for (page, at) in runs.iter().flat_map(Run::pages).zip((0..).step_by(PAGE_LEN)) {
        let has_data = bytes[at..][..PAGE_LEN] != [0; PAGE_LEN];
        if has_data {
            if at != kept {
                bytes.copy_within(at..at + PAGE_LEN, kept);
            }
            kept += PAGE_LEN;
        }
        pages.push((page, has_data));
    }
    let mut compressor = Compressor::new();
    let frames = bytes[..kept].chunks(usize::from(MAX_FRAME_PAGES) * PAGE_LEN).map(|frame| {
        let pages = u8::try_from(frame.len() / PAGE_LEN).expect("a frame has few pages");
        compressor.pack(Content::Pages(pages), frame)
    });
    PackedPages { pages, frames: frames.collect() }
}
