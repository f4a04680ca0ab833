//! The extended attributes that belong to users. Symlinks are not followed.

use std::{collections::BTreeMap, ffi::CString, io, os::unix::ffi::OsStrExt, path::Path};

use bytes::Bytes;
use nix::errno::Errno;

const PREFIX: &str = "user.";
/// The limit for one file's attribute names, and again for their values. ext4 keeps no more than
/// this of both together.
const MAX_BYTES: usize = 4096;

/// Returns the attributes that can be read and that fit the limit.
pub fn read(path: &Path) -> BTreeMap<String, Bytes> {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return BTreeMap::new() };
    let (mut names, mut values) = ([0_u8; MAX_BYTES], [0_u8; MAX_BYTES]);
    // SAFETY: the path ends in NUL, and the buffer is as long as it is said to be.
    let listed = unsafe { libc::llistxattr(path.as_ptr(), names.as_mut_ptr().cast(), MAX_BYTES) };
    let names = names[..listed.try_into().unwrap_or(0)].split(|&byte| byte == 0);
    let mut room = MAX_BYTES;
    let found = names.filter_map(|name| {
        let key = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?;
        let (name, buffer) = (CString::new(name).ok()?, values.as_mut_ptr().cast());
        // SAFETY: both strings end in NUL, and the buffer has at least `room` bytes.
        let size = unsafe { libc::lgetxattr(path.as_ptr(), name.as_ptr(), buffer, room) };
        let size = usize::try_from(size).ok()?;
        room = room.checked_sub(size)?;
        Some((key.to_owned(), Bytes::copy_from_slice(&values[..size])))
    });
    found.collect()
}

pub fn write(path: &Path, attributes: &BTreeMap<String, Bytes>) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    for (key, value) in attributes {
        let (name, bytes) = (CString::new(format!("{PREFIX}{key}"))?, value.as_ptr().cast());
        // SAFETY: both strings end in NUL, and the value is as long as it is said to be.
        Errno::result(unsafe {
            libc::lsetxattr(path.as_ptr(), name.as_ptr(), bytes, value.len(), 0)
        })?;
    }
    Ok(())
}
