//! A directory as a tar, with modes, times and symlinks. Sockets, FIFOs and devices are left out.
//!
//! The `tar` crate encodes the headers. Its builder is not used, because it tidies link targets,
//! refuses some long names that are not UTF-8, and ends an archive as if whole after an error.

use tar::{EntryType, Header};

use super::{
    Files, Resolved,
    read::Outgoing,
    resolve::PATH_BYTES,
    walk::{MAX_BATCH, Walk},
};
use crate::{
    Error, Result,
    ext4::{Inode, Kind, to_usize},
};

const BLOCK: [u8; 512] = [0; 512];

pub fn pack(files: &Files, dir: Resolved, outgoing: &mut Outgoing) -> Result<()> {
    if dir.inode.kind != Kind::Directory {
        return Err(Error::Invalid("it is not a folder; transfer it as a file".into()));
    }
    let mut walk = Walk::new(files, dir, usize::MAX, MAX_BATCH)?;
    while let Some(found) = walk.next(&files.budgeted())? {
        let name = walk.relative(&found.path);
        pack_entry(files, name, &found.inode, outgoing).map_err(|error| error.at(name))?;
    }
    outgoing.write(&BLOCK)?;
    outgoing.write(&BLOCK)
}

fn pack_entry(files: &Files, name: &[u8], inode: &Inode, outgoing: &mut Outgoing) -> Result<()> {
    if name.len() > PATH_BYTES {
        return Err(Error::TooLarge(format!("a path is longer than {PATH_BYTES} bytes")));
    }
    let (kind, size, target) = match inode.kind {
        Kind::File => (EntryType::Regular, inode.size, Vec::new()),
        Kind::Directory => (EntryType::Directory, 0, Vec::new()),
        Kind::Symlink => (EntryType::Symlink, 0, files.budgeted().read_link(inode)?),
        _ => return Ok(()),
    };
    let mut header = new_header(kind, size);
    header.set_mode(inode.mode);
    header.set_uid(inode.uid.into());
    header.set_gid(inode.gid.into());
    header.set_mtime(inode.modified.seconds.try_into().unwrap_or(0));
    let fields = header.as_old_mut();
    set_text(&mut fields.name, name, EntryType::GNULongName, outgoing)?;
    set_text(&mut fields.linkname, &target, EntryType::GNULongLink, outgoing)?;
    write_header(header, outgoing)?;
    outgoing.copy(files, inode, 0..size)?;
    pad(size, outgoing)
}

/// Fills a header's field. Text that does not fit goes ahead of the header, as an entry of `kind`.
fn set_text(field: &mut [u8], text: &[u8], kind: EntryType, outgoing: &mut Outgoing) -> Result<()> {
    let fitting = text.len().min(field.len());
    field[..fitting].copy_from_slice(&text[..fitting]);
    if fitting == text.len() {
        return Ok(());
    }
    let size = text.len() as u64 + 1;
    let mut header = new_header(kind, size);
    set_text(&mut header.as_old_mut().name, b"././@LongLink", kind, outgoing)?;
    write_header(header, outgoing)?;
    outgoing.write(text)?;
    outgoing.write(&[0])?;
    pad(size, outgoing)
}

fn new_header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn write_header(mut header: Header, outgoing: &mut Outgoing) -> Result<()> {
    header.set_cksum();
    outgoing.write(header.as_bytes())
}

/// Fills the last block of an entry whose content has this size.
fn pad(size: u64, outgoing: &mut Outgoing) -> Result<()> {
    outgoing.write(&BLOCK[..to_usize(size.next_multiple_of(BLOCK.len() as u64) - size)])
}
