//! Counts the host's cached pages of guests' memory files.

use std::{
    collections::HashMap,
    fs::{self, File},
    num::NonZero,
    os::unix::fs::MetadataExt,
};

use anyhow::{Result, ensure};
use coppice_storage::PAGE_SIZE;
use coppice_tests::host::{self, Process};
use nix::{
    errno::Errno,
    libc,
    sys::mman::{MapFlags, ProtFlags, mmap, munmap},
};

/// The cached bytes of the pager's files that these VMMs map, counting each file once.
pub fn of_memory_files(vmms: &[Process]) -> Result<u64> {
    let mut files = HashMap::new();
    for vmm in vmms {
        let pager = fs::metadata(vmm.path("root/memory"))?.dev();
        for path in host::entries(&vmm.path("map_files")) {
            // A mapping may go while this runs.
            if let Some(file) = fs::metadata(&path).ok().filter(|it| it.dev() == pager) {
                files.insert(file.ino(), path);
            }
        }
    }
    ensure!(!files.is_empty(), "the VMMs map no file of the pager's");
    files.values().map(|path| cached_bytes(&File::open(path)?)).sum()
}

fn cached_bytes(file: &File) -> Result<u64> {
    let size = file.metadata()?.len();
    let len = NonZero::try_from(usize::try_from(size)?)?;
    let mut pages = vec![0; size.div_ceil(PAGE_SIZE).try_into()?];
    // SAFETY: The kernel chooses the address, nothing reads through the mapping, and `pages` has a
    // byte for each of its pages.
    unsafe {
        let start = mmap(None, len, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0)?;
        let asked = Errno::result(libc::mincore(start.as_ptr(), len.get(), pages.as_mut_ptr()));
        munmap(start, len.get())?;
        asked?;
    }
    Ok(pages.iter().map(|page| u64::from(page & 1) * PAGE_SIZE).sum())
}
