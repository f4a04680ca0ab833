//! Reads a tar's entries. The tar library decodes each header, but its own reader splits extended
//! records at every newline, and so loses binary attributes such as a file's capabilities.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    io::{self, Read, Take},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Component, Path, PathBuf},
};

use nix::sys::{
    stat::{SFlag, makedev},
    time::TimeSpec,
};
use tar::{EntryType, Header};

use super::{
    entry::{Entry, Kind},
    invalid_input,
};

const BLOCK: u64 = 512;
/// The extended headers of one entry, which are held in memory whole.
const HEADER_BYTES: u64 = 1 << 20;
pub const XATTR: &str = "SCHILY.xattr.";

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Reading from it yields the content of the entry that `next` last returned.
pub struct Reader<R> {
    content: Take<R>,
    padding: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { content: source.take(0), padding: 0 }
    }

    /// Returns `None` only once the source has ended without error, since its digest is checked at
    /// its end.
    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let (mut records, mut remaining) = (Records::new(), HEADER_BYTES);
        while let Some(header) = self.header()? {
            let kind = header.entry_type();
            if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K') {
                let entry = decode(&header, &records)?;
                let size = number(&records, "size", || header.entry_size())?;
                self.expect(if matches!(entry.kind, Kind::File) { size } else { 0 });
                return Ok(Some(entry));
            }
            let size = header.entry_size()?;
            let left = remaining.checked_sub(size.saturating_add(BLOCK));
            remaining = left.ok_or_else(|| invalid_input("an entry's headers exceed 1 MiB"))?;
            self.expect(size);
            let mut bytes = Vec::new();
            self.read_to_end(&mut bytes)?;
            match kind {
                EntryType::XHeader => parse_records(&bytes, &mut records)
                    .ok_or_else(|| invalid_input("an extended header is malformed"))?,
                EntryType::XGlobalHeader => {}
                _ => {
                    let key = if kind.is_gnu_longname() { "path" } else { "linkpath" };
                    bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
                    records.insert(key.into(), bytes);
                }
            }
        }
        io::copy(self.content.get_mut(), &mut io::sink())?;
        if records.is_empty() { Ok(None) } else { Err(cut_short()) }
    }

    fn expect(&mut self, size: u64) {
        self.content.set_limit(size);
        self.padding = size.wrapping_neg() % BLOCK;
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        // Some image builders end a layer right after its last file's content.
        let source = self.content.get_mut();
        io::copy(&mut source.take(std::mem::take(&mut self.padding)), &mut io::sink())?;
        let mut block = Vec::with_capacity(512);
        source.take(BLOCK).read_to_end(&mut block)?;
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        } else if block.len() as u64 != BLOCK {
            return Err(cut_short());
        }
        let header = Header::from_byte_slice(&block).clone();
        let mut summed = header.clone();
        summed.set_cksum();
        if header.cksum().ok() != summed.cksum().ok() {
            return Err(invalid_input("not a tar: a header's checksum is wrong"));
        }
        Ok(Some(header))
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.content.read(buffer)? {
            0 if self.content.limit() > 0 && !buffer.is_empty() => Err(cut_short()),
            count => Ok(count),
        }
    }
}

fn cut_short() -> io::Error {
    invalid_input("the tar ends in the middle of an entry")
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of that.
fn parse_records(mut bytes: &[u8], records: &mut Records) -> Option<()> {
    while !bytes.is_empty() {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = bytes.split_at_checked(parse(&bytes[..space])?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.insert(pair[..equals].into(), pair[equals + 1..].into());
        bytes = rest;
    }
    Some(())
}

fn parse<T: std::str::FromStr>(bytes: &[u8]) -> Option<T> {
    str::from_utf8(bytes).ok()?.parse().ok()
}

fn number(records: &Records, key: &str, plain: impl Fn() -> io::Result<u64>) -> io::Result<u64> {
    match records.get(key.as_bytes()) {
        Some(text) => parse(text).ok_or_else(|| invalid_input(format!("a {key} is not a number"))),
        None => plain(),
    }
}

fn decode(header: &Header, records: &Records) -> io::Result<Entry> {
    let record = |key: &str| records.get(key.as_bytes()).cloned();
    let name = record("path").unwrap_or_else(|| header.path_bytes().into());
    let link = record("linkpath").or_else(|| header.link_name_bytes().map(Vec::from));
    let link = PathBuf::from(OsString::from_vec(link.unwrap_or_default()));
    let device = |kind| {
        let (major, minor) = (header.device_major()?, header.device_minor()?);
        io::Result::Ok(Kind::Node(
            kind,
            makedev(major.unwrap_or(0).into(), minor.unwrap_or(0).into()),
        ))
    };
    let path = normalize(OsStr::from_bytes(&name).as_ref());
    let unsupported = |why: &str| Err(super::at(&path, &invalid_input(why)));
    let kind = match header.entry_type() {
        kind if kind.is_gnu_sparse()
            || records.keys().any(|key| key.starts_with(b"GNU.sparse")) =>
        {
            return unsupported("sparse files are not supported; make the tar without --sparse");
        }
        EntryType::Directory => Kind::Dir,
        EntryType::Regular if name.ends_with(b"/") => Kind::Dir,
        EntryType::Regular | EntryType::Continuous => Kind::File,
        EntryType::Symlink => Kind::Symlink(link),
        EntryType::Link => Kind::HardLink(normalize(&link)),
        EntryType::Char => device(SFlag::S_IFCHR)?,
        EntryType::Block => device(SFlag::S_IFBLK)?,
        EntryType::Fifo => Kind::Node(SFlag::S_IFIFO, 0),
        _ => return unsupported("its type is unknown"),
    };
    // Some writers leave a field blank for zero.
    let id = |key, field: &[u8], plain: fn(&Header) -> io::Result<u64>| {
        let is_blank = field.iter().all(|byte| b"\0 ".contains(byte));
        let id = number(records, key, || if is_blank { Ok(0) } else { plain(header) })?;
        let id = u32::try_from(id).ok().filter(|&id| id != u32::MAX);
        id.ok_or_else(|| super::at(&path, &invalid_input(format!("its {key} is too large"))))
    };
    let fields = header.as_old();
    let owner = (id("uid", &fields.uid, Header::uid)?, id("gid", &fields.gid, Header::gid)?);
    let modified = match record("mtime") {
        Some(text) => parse_time(&text).ok_or_else(|| invalid_input("an mtime is not a number"))?,
        None => TimeSpec::new(header.mtime().unwrap_or(0).cast_signed(), 0),
    };
    let xattrs = records.iter().filter_map(|(key, value)| {
        Some((key.strip_prefix(XATTR.as_bytes())?.to_vec(), value.clone()))
    });
    let (mode, xattrs) = (header.mode()? & 0o7777, xattrs.collect());
    Ok(Entry { path, kind, mode, owner, modified, xattrs })
}

fn parse_time(text: &[u8]) -> Option<TimeSpec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(TimeSpec::new(seconds.parse().ok()?, nanos.into()))
}

/// A relative path with no `.` or `..` in it. Empty is the top.
fn normalize(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => normalized.push(part),
            Component::ParentDir => _ = normalized.pop(),
            _ => {}
        }
    }
    normalized
}
