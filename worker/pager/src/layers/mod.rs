//! What a guest has written to its disk, as a stack of layers in one directory.
//!
//! ```text
//! write ─► open layer ── seal ─► sealed layer ── upload, rebase ─► deleted
//! ```
//!
//! Everything here blocks on the host's disk, and nothing here knows of the base image.

mod layer;
mod log;
mod pages;
mod sync;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use coppice_storage::Change;
use parking_lot::{Mutex, RwLock};

use self::{layer::Layer, log::BootId};

/// The unit of change, in bytes.
pub const PAGE: u64 = PAGE_LEN as u64;
const PAGE_LEN: usize = 4096;
const MERGE_PAGES: usize = 64;

/// The point in a disk's history at which it was sealed. It is valid until the disk is detached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sealed(pub(crate) u64);

impl Sealed {
    /// It rises with each seal of a disk.
    pub fn number(self) -> u64 {
        self.0
    }

    pub fn from_number(number: u64) -> Self {
        Self(number)
    }
}

/// What the layers in a directory hold, oldest first, up to the seal `through`.
///
/// With `None` it is all that they hold, which for a disk that is no longer attached includes
/// everything the guest flushed, even if the host died.
pub fn changes(layers: &Path, through: Option<Sealed>) -> io::Result<Vec<Change>> {
    changes_during(BootId::current()?, layers, through)
}

/// As [`changes`], without the layers up to the seal `since`.
pub fn changes_between(
    layers: &Path,
    since: Option<Sealed>,
    through: Option<Sealed>,
) -> io::Result<Vec<Change>> {
    read_changes(BootId::current()?, layers, since, through)
}

fn changes_during(boot: BootId, dir: &Path, through: Option<Sealed>) -> io::Result<Vec<Change>> {
    read_changes(boot, dir, None, through)
}

fn read_changes(
    boot: BootId,
    dir: &Path,
    since: Option<Sealed>,
    through: Option<Sealed>,
) -> io::Result<Vec<Change>> {
    let numbers = match Layer::numbers(dir) {
        // A power cut takes the directory too, if the guest never flushed.
        Err(error) if error.kind() == io::ErrorKind::NotFound && through.is_none() => Vec::new(),
        numbers => numbers?,
    };
    let mut changes = Vec::new();
    let is_wanted = |&number: &u64| {
        since.is_none_or(|sealed| number > sealed.0)
            && through.is_none_or(|sealed| number <= sealed.0)
    };
    for number in numbers.into_iter().filter(is_wanted) {
        let Some(layer) = Layer::open(dir, number, boot, File::options().read(true))? else {
            continue;
        };
        if through.is_some() {
            layer.check_intact()?;
        }
        changes.push(layer.into_change());
    }
    Ok(changes)
}

pub struct Layers {
    dir: PathBuf,
    boot: BootId,
    /// Oldest first.
    stack: RwLock<Vec<Arc<Layer>>>,
    /// The number of the open layer, or `None` once closed. Held during each write, so that a seal
    /// falls between two. The layer's files are made by its first write.
    open: Mutex<Option<u64>>,
    flushing: Mutex<()>,
}

impl Layers {
    /// Opens a directory, making it if need be. Layers found there are sealed.
    pub fn open(dir: &Path) -> io::Result<Self> {
        Self::open_during(BootId::current()?, dir)
    }

    fn open_during(boot: BootId, dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        Self::load(boot, dir, |last| last + 1)
    }

    /// Takes over from a process that has died, after the last seal that it reported had opened
    /// the layer `open`. Every write that it finished is there.
    pub fn resume(dir: &Path, open: u64) -> io::Result<Self> {
        Self::resume_during(BootId::current()?, dir, open)
    }

    fn resume_during(boot: BootId, dir: &Path, open: u64) -> io::Result<Self> {
        Self::load(boot, dir, |last| last.max(open))
    }

    /// `open` chooses the open layer, given the number of the last one in the directory.
    fn load(boot: BootId, dir: &Path, open: impl FnOnce(u64) -> u64) -> io::Result<Self> {
        let numbers = Layer::numbers(dir)?;
        let mut stack = Vec::new();
        for &number in &numbers {
            match Layer::open(dir, number, boot, File::options().read(true).write(true))? {
                Some(layer) => stack.push(Arc::new(layer)),
                None => Layer::delete(dir, number)?,
            }
        }
        Ok(Self {
            dir: dir.to_owned(),
            boot,
            stack: RwLock::new(stack),
            open: Mutex::new(Some(open(numbers.last().copied().unwrap_or(0)))),
            flushing: Mutex::new(()),
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The number of the layer that takes writes. It is 0 once the layers are closed.
    pub fn open_number(&self) -> u64 {
        self.open.lock().unwrap_or(0)
    }

    /// Fills `buffer` where a layer holds the page, and returns the parts of it that none does.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<Vec<Range<usize>>> {
        let stack = self.stack.read().clone();
        let mut spans: Vec<(Option<usize>, Range<usize>)> = Vec::new();
        let mut start = 0;
        while start < buffer.len() {
            let at = offset + start as u64;
            let end = buffer.len().min(start + PAGE_LEN - (at % PAGE) as usize);
            let holder = stack.iter().rposition(|layer| layer.holds(at / PAGE));
            match spans.last_mut() {
                Some((last, span)) if *last == holder => span.end = end,
                _ => spans.push((holder, start..end)),
            }
            start = end;
        }

        let mut gaps = Vec::new();
        for (holder, span) in spans {
            match holder {
                Some(index) => stack[index].read(offset + span.start as u64, &mut buffer[span])?,
                None => gaps.push(span),
            }
        }
        Ok(gaps)
    }

    /// Writes whole pages.
    pub fn write(&self, offset: u64, pages: &[u8]) -> io::Result<()> {
        debug_assert!(offset.is_multiple_of(PAGE) && (pages.len() as u64).is_multiple_of(PAGE));
        let open = self.open.lock();
        let number = open.ok_or_else(closed)?;
        let top = self.stack.read().last().filter(|top| top.number == number).cloned();
        let layer = match top {
            Some(layer) => layer,
            None => {
                let layer = Arc::new(Layer::create(&self.dir, number, self.boot)?);
                self.stack.write().push(layer.clone());
                layer
            }
        };
        layer.write(offset, pages)
    }

    /// Makes every finished write durable, those in sealed layers too.
    pub fn flush(&self) -> io::Result<()> {
        let _exclusive = self.flushing.lock();
        let stack = self.stack.read().clone();
        stack.iter().try_for_each(|layer| layer.flush())
    }

    /// Freezes what has been written, for [`changes`] to read. It waits for no sync.
    pub fn seal(&self) -> io::Result<Sealed> {
        let mut open = self.open.lock();
        let number = open.ok_or_else(closed)?;
        self.stack.read().iter().try_for_each(|layer| layer.check_intact())?;
        *open = Some(number + 1);
        Ok(Sealed(number))
    }

    pub fn has_sealed(&self, sealed: Sealed) -> bool {
        self.open.lock().is_some_and(|open| sealed.0 < open)
    }

    /// Deletes the layers up to a seal, once the base holds them.
    ///
    /// An old layer left without the newer ones would hide the base's newer pages. So they go
    /// oldest first, and each takes part in flushes until it is sure not to come back.
    pub fn discard(&self, through: Sealed) -> io::Result<()> {
        let stack = self.stack.read().clone();
        for layer in stack.iter().take_while(|layer| layer.number <= through.0) {
            Layer::delete(&self.dir, layer.number)?;
            self.stack.write().retain(|kept| kept.number != layer.number);
        }
        Ok(())
    }

    /// Merges all sealed layers into one, so that failed snapshots do not pile them up. Earlier
    /// seals are invalid afterwards.
    ///
    /// Each layer is copied into the oldest, and hides the copied pages there until it is deleted.
    pub fn merge(&self) -> io::Result<()> {
        let open = self.open.lock().ok_or_else(closed)?;
        let stack = self.stack.read().clone();
        let mut sealed = stack.iter().take_while(|layer| layer.number < open);
        let Some(oldest) = sealed.next() else { return Ok(()) };
        let mut buffer = vec![0; MERGE_PAGES * PAGE_LEN];
        for layer in sealed {
            for run in layer.runs() {
                for first in run.clone().step_by(MERGE_PAGES) {
                    let pages =
                        &mut buffer[..(first..run.end).take(MERGE_PAGES).count() * PAGE_LEN];
                    layer.read(first * PAGE, pages)?;
                    oldest.write(first * PAGE, pages)?;
                }
            }
            let _exclusive = self.flushing.lock();
            oldest.flush()?;
            Layer::delete(&self.dir, layer.number)?;
            self.stack.write().retain(|kept| kept.number != layer.number);
        }
        Ok(())
    }

    /// Refuses further writes, and makes the earlier ones durable.
    pub fn close(&self) -> io::Result<()> {
        *self.open.lock() = None;
        self.flush()
    }
}

fn closed() -> io::Error {
    io::Error::other("the disk is detached")
}
