//! Fills freed memory with zeros just before a snapshot, if the kernel has not yet reported it.
//!
//! Nothing makes the kernel report sooner, and waiting for it takes seconds. But it hands out
//! unreported blocks before reported ones of their size, and zeroes every page that it gives to a
//! process. So the agent allocates as much as is unreported, and frees it again.

use std::{
    ffi::c_void,
    fs::File,
    io,
    num::NonZeroUsize,
    os::unix::fs::FileExt,
    path::Path,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Context;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::timeout};

use super::unreported::{self, NEGLIGIBLE_BYTES, PAGE_BYTES};
use crate::{
    commands::{COMMANDS_CGROUP, number_in},
    init::warn,
};

/// By then the kernel's own reports are under way.
const MAX_TIME: Duration = Duration::from_secs(4);
/// The estimate is renewed after each step, in case a report has come between.
const STEP_BYTES: usize = 32 << 20;

/// The kernel's count of all the pages that it has ever freed, at the last clearing.
static FREED_PAGES: AtomicUsize = AtomicUsize::new(0);
/// The commands' `memory.peak`. A write restarts the peak, but only for reads of the same open file.
static PEAK: Mutex<Option<File>> = Mutex::new(None);

/// Returns within `limit`. A guest that has freed little since the last time only reads a counter.
pub async fn clear_freed(limit: Duration) {
    let Ok(pages) = freed_pages() else { return };
    let freed = pages.saturating_sub(FREED_PAGES.load(Relaxed)).saturating_mul(PAGE_BYTES);
    if freed < NEGLIGIBLE_BYTES {
        return;
    }
    let limit = limit.min(MAX_TIME);
    let deadline = Instant::now() + limit;
    let clearing = spawn_blocking(move || {
        if let Err(error) = clear(freed, deadline).context("cannot clear freed memory") {
            warn(&error);
        }
    });
    _ = timeout(limit, clearing).await;
}

fn freed_pages() -> io::Result<usize> {
    number_in("/proc/vmstat", "pgfree ")
}

fn clear(freed: usize, deadline: Instant) -> io::Result<()> {
    let Some(mut peak) = PEAK.try_lock() else { return Ok(()) };
    let mut left = unreported::bytes()?;
    // The host must not be made to back memory that the guest has never used.
    let fall = fall_from_peak(&mut peak)?;
    let mut budget = if unreported::has_caught_up() { freed } else { freed.min(fall) };
    // Staying well above the kernel's watermarks keeps this from evicting the page cache.
    let margin = (number_in("/proc/meminfo", "MemTotal:")? << 10) / 16;

    let mut held = Vec::new();
    let mut is_worthwhile = left.min(budget) >= NEGLIGIBLE_BYTES;
    while is_worthwhile && Instant::now() < deadline {
        let room = (number_in("/proc/meminfo", "MemFree:")? << 10).saturating_sub(margin);
        let step = left.min(budget).min(room).min(STEP_BYTES);
        let Some(len) = NonZeroUsize::new(step) else { break };
        held.push(Zeros::allocate(len)?);
        if step < STEP_BYTES {
            break;
        }
        // The kernel keeps some free blocks for its own use, and those are out of reach.
        let before = std::mem::replace(&mut left, unreported::bytes()?);
        (is_worthwhile, budget) = (left + step / 4 <= before, budget - step);
    }
    drop(held);
    FREED_PAGES.store(freed_pages()?, Relaxed);
    Ok(())
}

/// How far the commands' memory is below its peak since the last call.
fn fall_from_peak(peak: &mut Option<File>) -> io::Result<usize> {
    let cgroup = Path::new(COMMANDS_CGROUP);
    let peak = match peak {
        Some(file) => file,
        None => {
            peak.insert(File::options().read(true).write(true).open(cgroup.join("memory.peak"))?)
        }
    };
    let mut text = [0; 32];
    let len = peak.read_at(&mut text, 0)?;
    let highest: usize =
        String::from_utf8_lossy(&text[..len]).trim().parse().map_err(io::Error::other)?;
    peak.write_all_at(b"reset", 0)?;
    Ok(highest.saturating_sub(number_in(cgroup.join("memory.current"), "")?))
}

/// Zeroed pages that the kernel may take back at any time, so holding them causes no OOM kill.
struct Zeros {
    address: NonNull<c_void>,
    len: usize,
}

impl Zeros {
    fn allocate(len: NonZeroUsize) -> nix::Result<Self> {
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        let address = unsafe { mmap_anonymous(None, len, protection, MapFlags::MAP_PRIVATE) }?;
        let zeros = Self { address, len: len.get() };
        // Huge pages would pass over the smaller free blocks.
        for advice in
            [MmapAdvise::MADV_NOHUGEPAGE, MmapAdvise::MADV_POPULATE_WRITE, MmapAdvise::MADV_FREE]
        {
            // SAFETY: the range is this mapping, which nothing reads or writes.
            unsafe { madvise(address, zeros.len, advice) }?;
        }
        Ok(zeros)
    }
}

impl Drop for Zeros {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, to which nothing else refers.
        _ = unsafe { munmap(self.address, self.len) };
    }
}
