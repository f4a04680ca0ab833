//! One layer: a sparse file of pages at their offsets in the disk, and the log that claims them.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read},
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    slice,
    sync::Arc,
};

use coppice_storage::Change;
use parking_lot::Mutex;

use super::{
    PAGE,
    log::{self, BootId, Claim},
    pages::PageSet,
    sync::{self, SyncStatus},
};

pub struct Layer {
    pub number: u64,
    dir: PathBuf,
    boot: BootId,
    data: Arc<File>,
    log: File,
    log_end: Mutex<u64>,
    state: Mutex<State>,
    syncs: SyncStatus,
}

#[derive(Default)]
struct State {
    present: PageSet,
    /// The pages that are present but have no durable record yet.
    unclaimed: PageSet,
    dirty: bool,
    /// Whether the names of the files are durable.
    linked: bool,
}

impl Layer {
    /// The numbers of the layers in `folder`, oldest first, those half made or half deleted too.
    pub fn numbers(dir: &Path) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(dir)? {
            let name = entry?.file_name();
            if let Some((number, "data" | "log" | sync::UNFINISHED | sync::FAILED)) =
                name.to_str().and_then(|name| name.split_once('.'))
            {
                numbers.extend(number.parse::<u64>());
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    pub fn create(dir: &Path, number: u64, boot: BootId) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        let data = options.open(path(dir, number, "data"))?;
        let log = options.open(path(dir, number, "log"))?;
        Ok(Self {
            number,
            dir: dir.to_owned(),
            boot,
            data: Arc::new(data),
            log,
            log_end: Mutex::new(0),
            state: Mutex::default(),
            syncs: SyncStatus::open(path(dir, number, sync::UNFINISHED))?,
        })
    }

    /// Opens a layer, unless it holds no page.
    pub fn open(
        dir: &Path,
        number: u64,
        boot: BootId,
        options: &OpenOptions,
    ) -> io::Result<Option<Self>> {
        let open = || {
            let mut log = match options.open(path(dir, number, "log")) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                log => log?,
            };
            let mut bytes = Vec::new();
            log.read_to_end(&mut bytes)?;
            let log::Contents { mut runs, end } = log::decode(&bytes)?;
            runs.retain(|(claim, _)| [Claim::Durable, Claim::During(boot)].contains(claim));
            let Some(pages) = runs.iter().map(|(_, run)| run.end).max() else { return Ok(None) };

            let data = options.open(path(dir, number, "data"))?;
            if data.metadata()?.len() / PAGE < pages {
                let why = "its data file is shorter than its log says";
                return Err(io::Error::new(io::ErrorKind::InvalidData, why));
            }
            Ok(Some(Self {
                number,
                dir: dir.to_owned(),
                boot,
                data: Arc::new(data),
                log,
                log_end: Mutex::new(end),
                state: Mutex::new(State::replay(runs)),
                syncs: SyncStatus::open(path(dir, number, sync::UNFINISHED))?,
            }))
        };
        open().map_err(|error: io::Error| {
            let what = format!("cannot open layer {number} in {}: {error}", dir.display());
            io::Error::new(error.kind(), what)
        })
    }

    /// Deletes a layer for good. Without its log it is no layer, so that goes first.
    pub fn delete(dir: &Path, number: u64) -> io::Result<()> {
        let remove = |kind| match fs::remove_file(path(dir, number, kind)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
        remove("log")?;
        File::open(dir)?.sync_all()?;
        ["data", sync::UNFINISHED, sync::FAILED].into_iter().try_for_each(remove)
    }

    pub fn holds(&self, page: u64) -> bool {
        self.state.lock().present.contains(page)
    }

    pub fn runs(&self) -> Vec<Range<u64>> {
        self.state.lock().present.runs()
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.data.read_exact_at(buffer, offset)
    }

    /// Writes the data, and then claims the pages that are new to the layer. Both are in the host's
    /// page cache before this returns, so they outlive the process. Only one write may run at a
    /// time.
    pub fn write(&self, offset: u64, pages: &[u8]) -> io::Result<()> {
        self.data.write_all_at(pages, offset)?;
        let run = offset / PAGE..(offset + pages.len() as u64) / PAGE;
        if !run.clone().all(|page| self.holds(page)) {
            self.append(Claim::During(self.boot), slice::from_ref(&run))?;
        }
        let mut state = self.state.lock();
        state.dirty = true;
        for page in run {
            if state.present.insert(page) {
                state.unclaimed.insert(page);
            }
        }
        Ok(())
    }

    /// Makes every finished write durable. Only one flush may run at a time.
    pub fn flush(&self) -> io::Result<()> {
        self.check_intact()?;
        let (unclaimed, linked) = {
            let mut state = self.state.lock();
            if !std::mem::take(&mut state.dirty) {
                return Ok(());
            }
            (state.unclaimed.clone(), state.linked)
        };
        let flushed = self.syncs.track(&self.data, || self.make_durable(&unclaimed, linked));
        let mut state = self.state.lock();
        if flushed.is_ok() {
            state.unclaimed.subtract(&unclaimed);
            state.linked = true;
        } else {
            state.dirty = true;
        }
        flushed
    }

    /// Syncs the data, then the directory entries, then the log record. After a power cut, no
    /// record then claims data that was lost.
    fn make_durable(&self, unclaimed: &PageSet, linked: bool) -> io::Result<()> {
        self.syncs.sync(&self.data)?;
        if !linked {
            // The VM's directory, which holds this one, is new too and also needs a sync.
            for dir in self.dir.ancestors().take(3) {
                File::open(dir)?.sync_all()?;
            }
        }
        if !linked || !unclaimed.is_empty() {
            self.append(Claim::Durable, &unclaimed.runs())?;
            self.syncs.sync(&self.log)?;
        }
        Ok(())
    }

    /// A record that fails halfway is overwritten by the next.
    fn append(&self, claim: Claim, runs: &[Range<u64>]) -> io::Result<()> {
        let mut end = self.log_end.lock();
        let bytes = log::encode(*end, claim, runs);
        self.log.write_all_at(&bytes, *end)?;
        *end += bytes.len() as u64;
        Ok(())
    }

    pub fn check_intact(&self) -> io::Result<()> {
        self.syncs.check()
    }

    /// After a failed sync, this leaves out the pages that no earlier sync made durable.
    pub fn into_change(self) -> Change {
        let State { mut present, unclaimed, .. } = self.state.into_inner();
        if self.syncs.check().is_err() {
            present.subtract(&unclaimed);
        }
        let ranges = present.runs().into_iter().map(|run| run.start * PAGE..run.end * PAGE);
        Change { file: self.data, ranges: ranges.collect() }
    }
}

impl State {
    fn replay(runs: Vec<(Claim, Range<u64>)>) -> Self {
        // The last pager may have died between a write and its sync, so the layer starts dirty.
        let mut state = Self { dirty: true, ..Self::default() };
        let mut durable = PageSet::default();
        for (claim, run) in runs {
            state.present.extend(run.clone());
            match claim {
                Claim::Durable => durable.extend(run),
                Claim::During(_) => state.unclaimed.extend(run),
            }
        }
        state.unclaimed.subtract(&durable);
        state
    }
}

fn path(dir: &Path, number: u64, kind: &str) -> PathBuf {
    dir.join(format!("{number:08}.{kind}"))
}
