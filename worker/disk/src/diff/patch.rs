//! Writes changes as a patch that `git apply` takes.
//!
//! Git knows files, their execute bit and symlinks. It has no form for owners, other permissions,
//! directories or special files, so a change of only those is left out.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use flate2::{Compression, write::ZlibEncoder};
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::{
    limits::{PATCH_BYTES, PATCHED_FILE_BYTES},
    pair::DiskPair,
    walk::Change,
};
use crate::{
    Error, Result,
    ext4::{Filesystem, Inode, Kind},
};

/// Git refuses a patch that touches a repository's own directory, in any case of its letters.
pub const REFUSED_BY_GIT: &str = ".[gG][iI][tT]";

const CONTEXT_LINES: usize = 3;
/// A file with more lines is written as a binary one, which bounds the cost of matching lines.
const MAX_LINES: usize = 100_000;
/// Once a patch has taken this long, its hunks are still right but may be longer than they need be.
const MATCHING_TIME: Duration = Duration::from_secs(10);

const SYMLINK: u32 = 0o120_000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// How many bytes one line of a binary hunk encodes.
const BINARY_LINE_BYTES: usize = 52;

pub struct Patch<'a> {
    pair: &'a DiskPair<'a>,
    /// How many bytes to cut from the start of each path.
    prefix: usize,
    deadline: Instant,
    text: Vec<u8>,
}

/// A file or symlink as git sees it.
struct Blob {
    mode: u32,
    content: Vec<u8>,
}

impl<'a> Patch<'a> {
    pub fn new(pair: &'a DiskPair<'a>, prefix: usize) -> Self {
        Self { pair, prefix, deadline: Instant::now() + MATCHING_TIME, text: Vec::new() }
    }

    pub fn finish(self) -> Vec<u8> {
        self.text
    }

    pub fn add(&mut self, change: &Change) -> Result<()> {
        let [old, new] = change.inodes.each_ref().map(|inode| {
            let inode = inode.as_ref()?;
            Some((inode, git_mode(inode)?))
        });
        let path = change.path.get(self.prefix..).unwrap_or_default();
        match (old, new) {
            (None, None) => {}
            (Some((_, old)), Some((_, new))) if !change.content_changed => {
                if old != new {
                    self.write_header(path, Some(old), Some(new))?;
                }
            }
            _ => {
                let old = old.map(|it| self.read(&self.pair.from, it)).transpose()?;
                let new = new.map(|it| self.read(&self.pair.to, it)).transpose()?;
                match (&old, &new) {
                    (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
                        self.write_file(path, Some(old), None)?;
                        self.write_file(path, None, Some(new))?;
                    }
                    _ => self.write_file(path, old.as_ref(), new.as_ref())?,
                }
            }
        }
        if self.text.len() > PATCH_BYTES {
            return Err(Error::TooLarge(format!("a patch has at most {} MiB", PATCH_BYTES >> 20)));
        }
        Ok(())
    }

    fn read(&self, disk: &Filesystem, (inode, mode): (&Inode, u32)) -> Result<Blob> {
        if inode.size > PATCHED_FILE_BYTES {
            let mib = PATCHED_FILE_BYTES >> 20;
            return Err(Error::TooLarge(format!("a file in a patch has at most {mib} MiB")));
        }
        let content = match mode {
            SYMLINK => disk.read_link(inode)?,
            _ => self.pair.read(disk, inode, 0, inode.size)?,
        };
        Ok(Blob { mode, content })
    }

    fn write_header(&mut self, path: &[u8], old: Option<u32>, new: Option<u32>) -> Result<()> {
        writeln!(self.text, "diff --git {} {}", quoted("a/", path), quoted("b/", path))?;
        match (old, new) {
            (None, Some(new)) => writeln!(self.text, "new file mode {new:o}")?,
            (Some(old), None) => writeln!(self.text, "deleted file mode {old:o}")?,
            (Some(old), Some(new)) if old != new => {
                writeln!(self.text, "old mode {old:o}\nnew mode {new:o}")?;
            }
            _ => {}
        }
        Ok(())
    }

    fn write_file(&mut self, path: &[u8], old: Option<&Blob>, new: Option<&Blob>) -> Result<()> {
        let [old_mode, new_mode] = [old, new].map(|blob| blob.map(|it| it.mode));
        let [before, after] = [old, new].map(|blob| blob.map_or(&[][..], |it| &it.content));
        let is_binary =
            [before, after].iter().any(|it| it.contains(&0) || lines(it).nth(MAX_LINES).is_some());

        self.write_header(path, old_mode, new_mode)?;
        // Git applies a binary hunk only if it can check the file against a whole id.
        let digits = if is_binary { 40 } else { 7 };
        write!(self.text, "index {:.digits$}..{:.digits$}", object_id(old), object_id(new))?;
        match old_mode {
            Some(mode) if old_mode == new_mode => writeln!(self.text, " {mode:o}")?,
            _ => writeln!(self.text)?,
        }
        if is_binary {
            writeln!(self.text, "GIT binary patch")?;
            self.write_binary_hunk(after)?;
            // The second hunk is for `git apply --reverse`.
            self.write_binary_hunk(before)?;
        } else if before != after {
            for (mark, side, blob) in [("---", "a/", old), ("+++", "b/", new)] {
                let name = blob.map_or("/dev/null".into(), |_| quoted(side, path));
                writeln!(self.text, "{mark} {name}")?;
            }
            self.write_hunks(&Vec::from_iter(lines(before)), &Vec::from_iter(lines(after)))?;
        }
        Ok(())
    }

    fn write_hunks(&mut self, old: &[&[u8]], new: &[&[u8]]) -> Result<()> {
        let edits = capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(self.deadline));
        for hunk in group_diff_ops(edits, CONTEXT_LINES) {
            // Only a hunk at the start of the file has no context before it.
            let (old_start, new_start) = match hunk.first() {
                Some(&DiffOp::Equal { old_index, new_index, .. }) => (old_index, new_index),
                _ => (0, 0),
            };
            let old_span = span(old_start, hunk.iter().map(|it| it.old_range().len()).sum());
            let new_span = span(new_start, hunk.iter().map(|it| it.new_range().len()).sum());
            writeln!(self.text, "@@ -{old_span} +{new_span} @@")?;
            for (tag, old_lines, new_lines) in hunk.iter().map(DiffOp::as_tag_tuple) {
                if tag == DiffTag::Equal {
                    self.write_lines(b' ', &old[old_lines]);
                } else {
                    self.write_lines(b'-', old.get(old_lines).unwrap_or_default());
                    self.write_lines(b'+', new.get(new_lines).unwrap_or_default());
                }
            }
        }
        Ok(())
    }

    fn write_lines(&mut self, mark: u8, lines: &[&[u8]]) {
        for &line in lines {
            self.text.push(mark);
            self.text.extend(line);
            if !line.ends_with(b"\n") {
                self.text.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }

    /// Writes the whole content, compressed. Each line starts with a letter that gives its length.
    fn write_binary_hunk(&mut self, content: &[u8]) -> Result<()> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(content)?;
        writeln!(self.text, "literal {}", content.len())?;
        for line in encoder.finish()?.chunks(BINARY_LINE_BYTES) {
            // `A` to `Z` are 1 to 26, and `a` to `z` the rest, as they follow the digits here.
            self.text.push(BASE85[9 + line.len()]);
            for bytes in line.chunks(4) {
                let mut word = [0; 4];
                word[..bytes.len()].copy_from_slice(bytes);
                let word = u32::from_be_bytes(word);
                let digit = |place| BASE85[(word / 85u32.pow(place) % 85) as usize];
                self.text.extend([4, 3, 2, 1, 0].map(digit));
            }
            self.text.push(b'\n');
        }
        self.text.push(b'\n');
        Ok(())
    }
}

fn git_mode(inode: &Inode) -> Option<u32> {
    match inode.kind {
        Kind::File if inode.mode & 0o100 != 0 => Some(0o100_755),
        Kind::File => Some(0o100_644),
        Kind::Symlink => Some(SYMLINK),
        _ => None,
    }
}

fn object_id(blob: Option<&Blob>) -> String {
    let Some(Blob { content, .. }) = blob else { return "0".repeat(40) };
    let header = format!("blob {}\0", content.len());
    format!("{:x}", Sha1::new().chain_update(header).chain_update(content).finalize())
}

fn lines(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    content.split_inclusive(|&byte| byte == b'\n')
}

/// A hunk's lines on one side, from the index of the first. An empty span names the line before it.
fn span(start: usize, length: usize) -> String {
    match length {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{length}", start + 1),
    }
}

/// A path as git reads it in a header. One with any unusual byte is written as a C string, so that
/// no name can pass for a line of the patch.
fn quoted(side: &str, path: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escaped = path.iter().map(|&byte| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    let quote = if path.iter().all(is_plain) { "" } else { "\"" };
    format!("{quote}{side}{}{quote}", String::from_iter(escaped))
}
