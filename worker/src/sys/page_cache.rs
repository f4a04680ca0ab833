//! Asks the kernel which pages of a file it has cached.

use std::{ffi::c_void, fs::File, num::NonZero, ops::Range, ptr::NonNull};

use anyhow::Result;
use nix::{
    errno::Errno,
    sys::mman::{MapFlags, ProtFlags, mmap, munmap},
};

const PAGE: u64 = 4096;

/// The pages of `ranges` that are not in the page cache, in the same order. It reads none of them.
pub fn absent(file: &File, ranges: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
    let len = file.metadata()?.len();
    let Some(bytes) = NonZero::new(len.try_into()?) else { return Ok(Vec::new()) };
    // SAFETY: The kernel chooses the address, and the mapping allows no access.
    let mapping =
        unsafe { mmap(None, bytes, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE, file, 0) }?;
    let mut absent = Vec::new();
    let mut within_file = ranges.iter().map(|it| it.start / PAGE * PAGE..it.end.min(len));
    let outcome = within_file.try_for_each(|range| add_absent(mapping, range, &mut absent));
    // SAFETY: Nothing refers to the mapping any more.
    unsafe { munmap(mapping, bytes.get()) }?;
    outcome.map(|()| absent)
}

fn add_absent(
    mapping: NonNull<c_void>,
    range: Range<u64>,
    absent: &mut Vec<Range<u64>>,
) -> Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    let len = range.end - range.start;
    let mut cached = vec![0_u8; len.div_ceil(PAGE).try_into()?];
    let start = mapping.as_ptr().wrapping_byte_add(range.start.try_into()?);
    // SAFETY: The call writes one byte for each page of the range, and `cached` has as many.
    Errno::result(unsafe { libc::mincore(start, len.try_into()?, cached.as_mut_ptr()) })?;
    let offsets = (0..).map(|page| range.start + page * PAGE);
    for (_, offset) in cached.into_iter().zip(offsets).filter(|(flags, _)| flags & 1 == 0) {
        match absent.last_mut() {
            Some(last) if last.end == offset => last.end += PAGE,
            _ => absent.push(offset..offset + PAGE),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    #[test]
    fn only_uncached_pages_within_the_file_are_named() {
        let file = File::from(memfd_create("sparse", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(16 * PAGE).unwrap();
        file.write_all_at(b"cached", 2 * PAGE).unwrap();
        let bytes = |pages: Range<u64>| pages.start * PAGE..pages.end * PAGE;
        let found = absent(&file, &[14..99, 0..5, 50..60].map(bytes)).unwrap();
        assert_eq!(found, [14..16, 0..2, 3..5].map(bytes));
    }
}
