//! A history's copy on this worker's disk. All of it blocks, except [`download`].
//!
//! The file only grows, so each image of it is an earlier image plus new pages, and an upload can
//! read it while it is written. To shrink, it is replaced by a new file, which is stored whole. It
//! is never synced: if the host crashes, the stored image makes up for what the file has lost.

use std::{
    fs::{self, File},
    io::{self, BufWriter, ErrorKind, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use coppice_storage::{Change, Image, ImageDiff, ImageRef, PAGE_SIZE};

use super::log::{HEADER, Log};

/// Each time that the file has grown by this much, it is replaced if that would halve it.
const CHECK_EVERY_BYTES: u64 = 2 << 20;
/// A segment of the file is stored again in one piece once it is full. Otherwise each of its pages
/// could be in another chunk, and take a request of its own to fetch.
const SEGMENT_BYTES: u64 = 128 << 10;
/// The log's limits and the rule above keep a file well under this.
pub const MAX_BYTES: u64 = 32 << 20;

pub struct LogFile {
    path: PathBuf,
    /// The bytes past this are left from a write that failed.
    len: u64,
    checked_len: u64,
    /// Counts the times that the file was replaced.
    version: u64,
    /// The latest image that the file begins with.
    stored: Option<ImageRef>,
}

/// What to upload so that the store holds a file as it is now.
pub struct Staged {
    /// `None` if the committed image lacks nothing.
    pub diff: Option<ImageDiff>,
    pub version: u64,
}

/// A stored history, and its bytes.
pub type StoredLog = (ImageRef, Bytes);

pub async fn download(image: &Image) -> Result<Bytes> {
    ensure!(image.len() <= MAX_BYTES, "the stored history has {} bytes", image.len());
    Ok(image.read_all().await?)
}

impl LogFile {
    /// Opens the file that is at `path`, or replaces it if `stored` is newer.
    pub fn open(path: PathBuf, stored: Option<StoredLog>) -> Result<(Self, Log)> {
        let local = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Bytes::new(),
            local => local?.into(),
        };
        let (mut log, len) = Log::decode(&local).unwrap_or_default();
        let local = local.slice(..len);
        let mut file = Self { path, len: len as u64, checked_len: 0, version: 0, stored: None };
        match stored {
            Some((image, bytes)) if local.starts_with(&bytes) => file.stored = Some(image),
            Some((image, bytes)) => {
                // The placement that wrote the file began from whatever earlier ones had stored.
                let (stored_log, _) = Log::decode(&bytes)?;
                let epoch = |log: &Log| log.placed().map(|placed| placed.epoch);
                if epoch(&stored_log) > epoch(&log) || bytes.starts_with(&local) {
                    file.replace(&bytes, &Log::default())?;
                    (file.stored, log) = (Some(image), stored_log);
                }
            }
            None if local.is_empty() => file.replace(HEADER, &Log::default())?,
            None => {}
        }
        File::options().write(true).open(&file.path)?.set_len(file.len)?;
        file.checked_len = file.len - file.len % CHECK_EVERY_BYTES;
        log.trim();
        Ok((file, log))
    }

    pub fn stored(&self) -> Option<&ImageRef> {
        self.stored.as_ref()
    }

    pub fn read(&self) -> Result<Log> {
        let mut bytes = vec![0; self.len.try_into()?];
        File::open(&self.path)?.read_exact_at(&mut bytes, 0)?;
        Log::read(&bytes.into())
    }

    /// Returns how many bytes it wrote.
    pub fn append(&mut self, records: &Log) -> Result<u64> {
        if self.len - self.checked_len >= CHECK_EVERY_BYTES {
            self.compact()?;
        }
        let mut file = File::options().write(true).open(&self.path)?;
        file.seek(SeekFrom::Start(self.len))?;
        let added = write_records(&mut file, records)? - self.len;
        self.len += added;
        Ok(added)
    }

    fn compact(&mut self) -> Result<()> {
        let kept = self.read()?;
        if kept.stored_len() <= self.len / 2 {
            self.replace(HEADER, &kept)?;
        }
        self.checked_len = self.len;
        Ok(())
    }

    /// Replaces the file with one that holds `start` and then `records`.
    fn replace(&mut self, start: &[u8], records: &Log) -> Result<()> {
        let new = self.path.with_extension("new");
        let replace = || {
            let mut file = File::create(&new)?;
            file.write_all(start)?;
            let len = write_records(&mut file, records)?;
            fs::rename(&new, &self.path).map(|()| len)
        };
        let len = replace().inspect_err(|_| _ = fs::remove_file(&new))?;
        (self.len, self.version, self.stored) = (len, self.version + 1, None);
        Ok(())
    }

    /// Builds on the `committed` image only if no later one was stored. The scheduler might hold
    /// that later one by now, and nothing would then keep this one's chunks from collection.
    pub fn stage(&self, committed: Option<&ImageRef>) -> Result<Staged> {
        let parent = self.stored.clone().filter(|stored| Some(stored) == committed);
        let parent = parent.unwrap_or(ImageRef::zeros(0));
        let fills_segment = parent.len() / SEGMENT_BYTES < self.len / SEGMENT_BYTES;
        let unit = if fills_segment { SEGMENT_BYTES } else { PAGE_SIZE };
        let new_pages = parent.len() - parent.len() % unit..self.len;
        let change =
            Change { file: Some(Arc::new(File::open(&self.path)?)), ranges: vec![new_pages] };
        let diff = ImageDiff { parent: parent.grown(self.len), changes: vec![change] };
        Ok(Staged { diff: (parent.len() < self.len).then_some(diff), version: self.version })
    }

    /// Notes the image that was made of a [`Staged`] with this version.
    pub fn note_stored(&mut self, image: ImageRef, version: u64) {
        self.stored = (version == self.version).then_some(image);
    }
}

/// Returns the position after the records.
fn write_records(file: &mut File, records: &Log) -> io::Result<u64> {
    let mut out = BufWriter::new(file);
    records.write_to(&mut out)?;
    out.into_inner()?.stream_position()
}
