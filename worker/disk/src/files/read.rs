//! Sends a regular file, or a range of it, as the agent's messages.

use std::{io, ops::Range};

use coppice_proto::{
    agent::{Data, Extent},
    limits::CHUNK_BYTES,
};

use super::Files;
use crate::{
    Error, Result,
    ext4::{Filesystem, Inode, Kind, to_usize},
};

/// How much of a file is read at a time.
const PIECE_BYTES: u64 = 1 << 20;
/// One answer's files may be this many times as large as their disk. Only holes and hard links make
/// them larger than it at all, and a file of 16 TiB takes a guest no time to make.
const MAX_EXPANSION: u64 = 4;

/// Gathers an answer into messages.
pub struct Outgoing<'a> {
    send: &'a mut dyn FnMut(Data) -> io::Result<()>,
    buffer: Vec<u8>,
    /// These two go out with the first message.
    mode: Option<u32>,
    extent: Option<Extent>,
    /// How many more bytes of files the answer may hold.
    room: u64,
}

impl<'a> Outgoing<'a> {
    pub fn new(
        filesystem: &Filesystem,
        mode: u32,
        send: &'a mut dyn FnMut(Data) -> io::Result<()>,
    ) -> Self {
        let disk_bytes = filesystem.superblock().block_count * filesystem.superblock().block_size;
        let room = disk_bytes * MAX_EXPANSION;
        Self { send, buffer: Vec::new(), mode: Some(mode), extent: None, room }
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - self.buffer.len()));
            self.buffer.extend_from_slice(part);
            if self.buffer.len() == CHUNK_BYTES {
                self.flush()?;
            }
            bytes = rest;
        }
        Ok(())
    }

    /// Writes a range that lies within the file.
    pub fn copy(&mut self, files: &Files, file: &Inode, range: Range<u64>) -> Result<()> {
        let length = range.end - range.start;
        self.room = self.room.checked_sub(length).ok_or_else(|| {
            let why = "with holes and hard links written out, it is over";
            Error::TooLarge(format!(
                "{why} {MAX_EXPANSION} times its disk's size; read it in parts"
            ))
        })?;
        let mut piece = vec![0; to_usize(length.min(PIECE_BYTES))];
        for offset in range.clone().step_by(to_usize(PIECE_BYTES)) {
            piece.truncate(to_usize(range.end - offset));
            files.budgeted().read_at(file, offset, &mut piece)?;
            self.write(&piece)?;
        }
        Ok(())
    }

    /// Sends the rest. An empty file has a mode too, so there is always a message.
    pub fn finish(mut self) -> Result<()> {
        if self.buffer.is_empty() && self.mode.is_none() { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let bytes = std::mem::take(&mut self.buffer).into();
        let data = Data { bytes, mode: self.mode.take(), extent: self.extent.take() };
        (self.send)(data).map_err(|_| Error::Cancelled)
    }
}

pub fn whole(files: &Files, file: &Inode, outgoing: &mut Outgoing) -> Result<()> {
    require_regular(file)?;
    outgoing.copy(files, file, 0..file.size)
}

/// At most `length` bytes from `offset`, or without one from the end.
pub fn range(
    files: &Files,
    file: &Inode,
    offset: Option<u64>,
    length: Option<u64>,
    outgoing: &mut Outgoing,
) -> Result<()> {
    require_regular(file)?;
    // The agent gives an empty file no extent, since it cannot tell it from one in `/proc`.
    let file_size @ 1.. = file.size else { return Ok(()) };
    let length = length.unwrap_or(file_size);
    let offset = offset.unwrap_or(file_size.saturating_sub(length)).min(file_size);
    let length = length.min(file_size - offset);
    outgoing.extent = Some(Extent { offset, length, file_size });
    outgoing.copy(files, file, offset..offset + length)
}

fn require_regular(inode: &Inode) -> Result<()> {
    let kind = match inode.kind {
        Kind::File => return Ok(()),
        Kind::Directory => {
            return Err(Error::Invalid("it is a folder; transfer it as an archive".into()));
        }
        Kind::Fifo => "FIFO",
        Kind::Socket => "socket",
        _ => "device",
    };
    Err(Error::Invalid(format!("it is a {kind}, not a regular file; use a command")))
}
