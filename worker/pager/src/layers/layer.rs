//! One layer: a sparse file of pages at their offsets in the disk, and the log that claims them.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read},
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use coppice_storage::Change;
use parking_lot::Mutex;

use super::{
    PAGE,
    log::{self, BootId, Claim},
    pages::PageSet,
};

pub struct Layer {
    pub number: u64,
    dir: PathBuf,
    data: Arc<File>,
    log: File,
    log_end: Mutex<u64>,
    state: Mutex<State>,
    /// Why a sync failed. The kernel drops what it could not write and reports that only once, so
    /// a second try would succeed and claim pages that are gone.
    lost: OnceLock<String>,
}

#[derive(Default)]
struct State {
    present: PageSet,
    /// The pages that are present but have no durable record yet.
    unclaimed: PageSet,
    /// Whether a reader of the log would miss some of `unclaimed`.
    unpublished: bool,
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
            if let Some((number, "data" | "log")) = name.to_str().and_then(|n| n.split_once('.')) {
                numbers.extend(number.parse::<u64>());
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    pub fn create(dir: &Path, number: u64) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        let data = options.open(path(dir, number, "data"))?;
        let log = options.open(path(dir, number, "log"))?;
        Ok(Self::new(dir, number, data, log, 0, State::default()))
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
            Ok(Some(Self::new(dir, number, data, log, end, State::replay(runs))))
        };
        open().map_err(|error: io::Error| {
            let what = format!("cannot open layer {number} in {}: {error}", dir.display());
            io::Error::new(error.kind(), what)
        })
    }

    fn new(dir: &Path, number: u64, data: File, log: File, log_end: u64, state: State) -> Self {
        Self {
            number,
            dir: dir.to_owned(),
            data: Arc::new(data),
            log,
            log_end: Mutex::new(log_end),
            state: Mutex::new(state),
            lost: OnceLock::new(),
        }
    }

    /// Deletes a layer for good. Without its log it is no layer, so that goes first.
    pub fn delete(dir: &Path, number: u64) -> io::Result<()> {
        let remove = |kind| match fs::remove_file(path(dir, number, kind)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
        remove("log")?;
        File::open(dir)?.sync_all()?;
        remove("data")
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

    pub fn write(&self, offset: u64, pages: &[u8]) -> io::Result<()> {
        self.data.write_all_at(pages, offset)?;
        let mut state = self.state.lock();
        state.dirty = true;
        for page in offset / PAGE..(offset + pages.len() as u64) / PAGE {
            if state.present.insert(page) {
                state.unclaimed.insert(page);
                state.unpublished = true;
            }
        }
        Ok(())
    }

    /// Lets other processes see every page, without a sync. No write may run meanwhile.
    pub fn publish(&self, boot: BootId) -> io::Result<()> {
        self.check_intact()?;
        let state = self.state.lock();
        if state.unpublished {
            let unclaimed = state.unclaimed.clone();
            drop(state);
            self.append(Claim::During(boot), &unclaimed)?;
            self.state.lock().unpublished = false;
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
        let flushed = self.make_durable(&unclaimed, linked);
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
        self.sync(&self.data)?;
        if !linked {
            // The VM's directory, which holds this one, is new too and also needs a sync.
            for dir in self.dir.ancestors().take(3) {
                File::open(dir)?.sync_all()?;
            }
        }
        if !linked || !unclaimed.is_empty() {
            self.append(Claim::Durable, unclaimed)?;
            self.sync(&self.log)?;
        }
        Ok(())
    }

    /// A record that fails halfway is overwritten by the next.
    fn append(&self, claim: Claim, pages: &PageSet) -> io::Result<()> {
        let mut end = self.log_end.lock();
        let bytes = log::encode(*end, claim, &pages.runs());
        self.log.write_all_at(&bytes, *end)?;
        *end += bytes.len() as u64;
        Ok(())
    }

    fn sync(&self, file: &File) -> io::Result<()> {
        if let Err(error) = file.sync_data() {
            self.lost.get_or_init(|| error.to_string());
        }
        self.check_intact()
    }

    fn check_intact(&self) -> io::Result<()> {
        let Some(cause) = self.lost.get() else { return Ok(()) };
        Err(io::Error::other(format!("unflushed writes were lost, so check the device: {cause}")))
    }

    pub fn into_change(self) -> Change {
        let runs = self.state.into_inner().present.runs().into_iter();
        Change {
            file: self.data,
            ranges: runs.map(|run| run.start * PAGE..run.end * PAGE).collect(),
        }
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
