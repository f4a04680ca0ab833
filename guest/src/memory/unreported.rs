//! Estimates how much free memory the kernel has yet to report, from a sample of its pages' flags.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use nix::sys::sysinfo::sysinfo;

pub const PAGE_BYTES: usize = 4096;
/// An allocation that splits a reported block makes all the rest of it count as unreported.
pub const NEGLIGIBLE_BYTES: usize = (MAX_BLOCK_PAGES + 256) * PAGE_BYTES;

/// A template is not kept waiting for the last of its commands' memory to be reported.
pub const CAUGHT_UP_BYTES: usize = 16 << 20;

const MAX_BLOCK_PAGES: usize = 1024;
const SAMPLES: usize = 1024;

/// `KPF_BUDDY`, which every page of a free block has.
const FREE: u64 = 1 << 10;
/// `KPF_UPTODATE`. On the first page of a free block, the kernel uses that bit to mark a report.
const REPORTED: u64 = 1 << 3;

static HAS_CAUGHT_UP: AtomicBool = AtomicBool::new(false);

/// Whether the VMM takes reports. Coppice gives a guest no balloon that lacks them.
pub fn has_balloon() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let entries = fs::read_dir("/sys/bus/virtio/drivers/virtio_balloon").into_iter().flatten();
        entries.flatten().any(|it| it.file_name().as_encoded_bytes().starts_with(b"virtio"))
    });
    *FOUND
}

/// Whether nearly all free memory was once seen to be reported. Until then, [`bytes`] also counts memory
/// that the guest has never used.
pub fn has_caught_up() -> bool {
    HAS_CAUGHT_UP.load(Relaxed)
}

pub fn bytes() -> io::Result<usize> {
    let pages = usize::try_from(sysinfo()?.ram_total()).map_err(io::Error::other)? / PAGE_BYTES;
    let stride = (pages / SAMPLES).next_power_of_two().min(MAX_BLOCK_PAGES);
    let (file, mut samples) = (File::open("/proc/kpageflags")?, Vec::new());
    let mut flags = [0; size_of::<u64>()];
    while file.read_at(&mut flags, (samples.len() * stride * size_of::<u64>()) as u64)? > 0 {
        samples.push(u64::from_ne_bytes(flags));
    }
    let bytes = unreported_pages(&samples, stride) * PAGE_BYTES;
    if bytes < CAUGHT_UP_BYTES && has_balloon() {
        HAS_CAUGHT_UP.store(true, Relaxed);
    }
    Ok(bytes)
}

/// The flags do not give a block's length. A block is aligned to its length, and free neighbours
/// merge, so it is taken to be as long as its alignment and the next page in use allow.
fn unreported_pages(samples: &[u64], stride: usize) -> usize {
    let (mut unreported, mut reported_until) = (0, 0);
    for (page, flags) in (0_usize..).step_by(stride).zip(samples) {
        if flags & FREE == 0 {
            reported_until = 0;
        } else if flags & REPORTED != 0 {
            reported_until = page + (1 << (page | MAX_BLOCK_PAGES).trailing_zeros());
        } else if page >= reported_until {
            unreported += stride;
        }
    }
    unreported
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_covers_its_block_and_no_more() {
        // Each letter is 256 pages: in use, free, or the start of a reported block.
        let count = |pages: &str| {
            let flags = |letter| match letter {
                'u' => REPORTED,
                'f' => FREE,
                _ => FREE | REPORTED,
            };
            unreported_pages(&Vec::from_iter(pages.chars().map(flags)), 256) / 256
        };
        assert_eq!(count("RfffRfff"), 0);
        assert_eq!(count("Rfffffff"), 4);
        assert_eq!(count("uRffuuRf"), 2);
        assert_eq!(count("Rfufuuuu"), 1);
    }
}
