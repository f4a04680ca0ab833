//! The ledger in a plain file. Raft calls this a snapshot, but Coppice keeps that word for
//! sandboxes.
//!
//! ```text
//! file    = "COPPRAFT" frame(format, DumpMeta) count section* blake3(all before)
//! section = count frame(row)*
//! frame   = count bytes              a count is a big-endian u32
//! ```

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
};

use openraft::type_config::alias::SnapshotMetaOf;
use parking_lot::Mutex;

use super::{
    Types,
    codec::{decode_versioned, encode_versioned},
    flush::sync_path,
};
use crate::{ledger::Sections, stored::DumpMeta};

pub type Meta = SnapshotMetaOf<Types>;

const MAGIC: &[u8; 8] = b"COPPRAFT";
const BUFFER: usize = 256 << 10;
/// A sync of the log may have to wait for other dirty pages, so a dump syncs as it goes.
const SYNC_EVERY: usize = 4 << 20;

/// Where the latest dump is kept.
pub struct DumpFile {
    dir: PathBuf,
    writing: Mutex<()>,
}

impl DumpFile {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), writing: Mutex::new(()) }
    }

    pub fn open(&self) -> io::Result<Option<(Meta, File)>> {
        let mut file = match File::open(self.dir.join("ledger")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let meta = read_meta(&mut file)?;
        file.rewind()?;
        Ok(Some((meta, file)))
    }

    /// Creates an unnamed temporary file for a dump that is arriving from the leader.
    pub fn spool(&self) -> io::Result<IncrementalSync> {
        tempfile::tempfile_in(&self.dir).map(IncrementalSync::new)
    }

    /// Replaces the dump, unless one from the leader has overtaken this one.
    pub fn write(&self, meta: &Meta, sections: &Sections) -> io::Result<()> {
        let _writing = self.writing.lock();
        if self.open()?.is_some_and(|(current, _)| current.last_log_id > meta.last_log_id) {
            return Ok(());
        }
        write_file(&self.dir, "ledger", meta, sections)
    }
}

/// Writes a dump atomically and durably.
pub fn write_file(dir: &Path, name: &str, meta: &Meta, sections: &Sections) -> io::Result<()> {
    let temporary = dir.join(format!("{name}.new"));
    let written = write(IncrementalSync::new(File::create(&temporary)?), meta, sections);
    // Remove a failed temporary file, which may have filled the disk.
    written.and_then(|it| it.file.sync_all()).inspect_err(|_| _ = fs::remove_file(&temporary))?;
    fs::rename(temporary, dir.join(name))?;
    sync_path(dir)
}

pub fn write<W: Write>(out: W, meta: &Meta, sections: &Sections) -> io::Result<W> {
    let mut out = Hashed::new(BufWriter::with_capacity(BUFFER, out));
    out.write_all(MAGIC)?;
    write_frame(&mut out, &[&encode_versioned(&DumpMeta::from(meta))])?;
    write_count(&mut out, sections.len())?;
    for rows in sections {
        write_count(&mut out, rows.len())?;
        rows.iter().try_for_each(|row| write_frame(&mut out, &row.parts()))?;
    }
    out.inner.write_all(out.hasher.finalize().as_bytes())?;
    Ok(out.inner.into_inner()?)
}

pub fn read(input: impl Read) -> io::Result<Sections> {
    let mut input = Hashed::new(BufReader::with_capacity(BUFFER, input));
    read_meta(&mut input)?;
    let mut read_rest = || {
        let sections = (0..read_count(&mut input)?)
            .map(|_| {
                (0..read_count(&mut input)?).map(|_| Ok(read_frame(&mut input)?.into())).collect()
            })
            .collect::<io::Result<Sections>>()?;
        let mut sum = [0; blake3::OUT_LEN];
        input.inner.read_exact(&mut sum)?;
        Ok::<_, io::Error>((input.hasher.finalize() == sum).then_some(sections))
    };
    match read_rest() {
        Ok(Some(sections)) => Ok(sections),
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Err(damaged()),
    }
}

/// Checks a whole dump without keeping its rows.
pub fn verify(file: &mut File) -> io::Result<Meta> {
    let body = file.metadata()?.len().checked_sub(blake3::OUT_LEN as u64).ok_or_else(damaged)?;
    file.rewind()?;
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader((&*file).take(body))?;
    let mut sum = [0; blake3::OUT_LEN];
    file.read_exact(&mut sum)?;
    if hasher.finalize() != sum {
        return Err(damaged());
    }
    file.rewind()?;
    let meta = read_meta(file)?;
    file.rewind().map(|()| meta)
}

fn read_meta(input: &mut impl Read) -> io::Result<Meta> {
    let mut magic = [0; MAGIC.len()];
    input.read_exact(&mut magic)?;
    if magic != *MAGIC {
        return Err(damaged());
    }
    decode_versioned::<DumpMeta>(&read_frame(input)?)?.try_into()
}

fn damaged() -> io::Error {
    io::Error::other(
        "the file `ledger` is damaged; empty the data directory, and replace this scheduler",
    )
}

fn write_count(out: &mut impl Write, count: usize) -> io::Result<()> {
    out.write_all(&u32::try_from(count).map_err(io::Error::other)?.to_be_bytes())
}

fn write_frame(out: &mut impl Write, parts: &[&[u8]]) -> io::Result<()> {
    write_count(out, parts.iter().map(|part| part.len()).sum())?;
    parts.iter().try_for_each(|part| out.write_all(part))
}

fn read_count(input: &mut impl Read) -> io::Result<u32> {
    let mut count = [0; 4];
    input.read_exact(&mut count)?;
    Ok(u32::from_be_bytes(count))
}

/// Allocates as it reads, since a damaged count could be anything.
fn read_frame(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let len = read_count(input)?;
    let mut frame = Vec::new();
    input.take(len.into()).read_to_end(&mut frame)?;
    Ok(frame)
}

/// A file that is synced as it grows.
pub struct IncrementalSync {
    pub file: File,
    dirty: usize,
}

impl IncrementalSync {
    fn new(file: File) -> Self {
        Self { file, dirty: 0 }
    }
}

impl Write for IncrementalSync {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        if self.dirty >= SYNC_EVERY {
            self.file.sync_data()?;
            self.dirty = 0;
        }
        self.file.write(buf).inspect(|len| self.dirty += len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Hashes all that passes through.
struct Hashed<T> {
    inner: T,
    hasher: blake3::Hasher,
}

impl<T> Hashed<T> {
    fn new(inner: T) -> Self {
        Self { inner, hasher: blake3::Hasher::new() }
    }
}

impl<T: Read> Read for Hashed<T> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(buf)?;
        self.hasher.update(&buf[..len]);
        Ok(len)
    }
}

impl<T: Write> Write for Hashed<T> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        let len = self.inner.write(buf)?;
        self.hasher.update(&buf[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
