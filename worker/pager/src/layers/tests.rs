use std::{collections::HashMap, os::unix::fs::FileExt};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use super::*;

const PAGES: usize = 150;

/// A disk, as the number of the write that each page comes from.
type Stamps = Vec<u32>;

fn page(stamp: u32) -> Vec<u8> {
    stamp.to_le_bytes().repeat(PAGE_LEN / 4)
}

fn stamp(bytes: &[u8]) -> u32 {
    let stamp = u32::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == page(stamp), "a page is a mix of writes");
    stamp
}

fn apply(changes: &[Change], base: &Stamps) -> Stamps {
    let (mut disk, mut bytes) = (base.clone(), [0; PAGE_LEN]);
    for change in changes {
        for offset in change.ranges.iter().flat_map(|range| range.clone().step_by(PAGE_LEN)) {
            change.file.read_exact_at(&mut bytes, offset).unwrap();
            disk[usize::try_from(offset / PAGE).unwrap()] = stamp(&bytes);
        }
    }
    disk
}

/// Real layers beside a model of what they must hold.
struct History {
    dir: TempDir,
    layers: Layers,
    base: Stamps,
    disk: Stamps,
    /// For each page, what a crash may leave: its last flushed write, or any later one.
    survivors: Vec<Vec<u32>>,
    /// The data files as of the last flush.
    synced: HashMap<PathBuf, Vec<u8>>,
    seals: Vec<(Sealed, Stamps)>,
}

impl History {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let layers = Layers::open_during(BootId(1), dir.path()).unwrap();
        // The base is not zeros, so a hole that is taken for data shows.
        let (base, survivors) = (vec![u32::MAX; PAGES], vec![vec![u32::MAX]; PAGES]);
        let (disk, synced, seals) = (base.clone(), HashMap::new(), Vec::new());
        Self { dir, layers, base, disk, survivors, synced, seals }
    }

    fn read(&self) -> Stamps {
        let mut bytes = vec![0; PAGES * PAGE_LEN];
        for gap in self.layers.read(0, &mut bytes).unwrap() {
            for at in gap.step_by(PAGE_LEN) {
                bytes[at..at + PAGE_LEN].copy_from_slice(&page(self.base[at / PAGE_LEN]));
            }
        }
        bytes.chunks(PAGE_LEN).map(stamp).collect()
    }

    fn write(&mut self, pages: Range<usize>, stamp: u32) {
        self.layers.write(pages.start as u64 * PAGE, &page(stamp).repeat(pages.len())).unwrap();
        for page in pages {
            self.disk[page] = stamp;
            self.survivors[page].push(stamp);
        }
    }

    fn data_files(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.dir.path()).unwrap().map(|entry| entry.unwrap().path());
        files.filter(|path| path.extension().is_some_and(|kind| kind == "data")).collect()
    }

    fn flush(&mut self) {
        self.layers.flush().unwrap();
        self.survivors = self.disk.iter().map(|stamp| vec![*stamp]).collect();
        let copies = self.data_files().into_iter().map(|path| (fs::read(&path).unwrap(), path));
        self.synced = copies.map(|(bytes, path)| (path, bytes)).collect();
    }

    fn uploaded(&self, through: Option<Sealed>) -> Stamps {
        apply(&changes_during(self.layers.boot, self.dir.path(), through).unwrap(), &self.base)
    }

    fn rebase(&mut self, seal: usize, discard: bool) {
        let (sealed, expected) = self.seals.drain(..=seal).next_back().unwrap();
        self.base = self.uploaded(Some(sealed));
        assert_eq!(self.base, expected, "a seal holds what was written before it, and no more");
        if discard {
            self.layers.discard(sealed).unwrap();
            let left = self.data_files();
            self.synced.retain(|path, _| left.contains(path));
        }
    }

    fn merge(&mut self) {
        let before = self.data_files();
        self.layers.merge().unwrap();
        self.seals.clear();
        let left = self.data_files();
        assert!(left.len() <= 2, "one sealed layer and the open one");
        self.synced.retain(|path, _| left.contains(path));
        if let Some(oldest) = left.iter().min().filter(|_| left.len() < before.len()) {
            self.synced.insert(oldest.clone(), fs::read(oldest).unwrap());
        }
    }

    /// The worst case: every record reached the disk, and no data that was not synced.
    fn cut_power(&mut self) {
        for path in self.data_files() {
            fs::write(&path, self.synced.get(&path).map_or(&[][..], Vec::as_slice)).unwrap();
        }
        self.layers.boot.0 += 1;
        self.restart();
    }

    /// Only the process dies, so every write and every seal stays as it is.
    fn kill_process(&mut self) {
        let open = self.layers.open_number();
        self.layers = Layers::resume_during(self.layers.boot, self.dir.path(), open).unwrap();
    }

    fn restart(&mut self) {
        let salvaged = self.uploaded(None);
        self.layers = Layers::open_during(self.layers.boot, self.dir.path()).unwrap();
        self.disk = self.read();
        self.seals.clear();
        assert_eq!(salvaged, self.disk);
        for (page, stamp) in self.disk.iter().enumerate() {
            assert!(self.survivors[page].contains(stamp), "page {page} went back to write {stamp}");
        }
    }
}

#[test]
fn random_histories_keep_what_was_flushed_and_seal_what_was_written() {
    for seed in 0..8 {
        println!("seed {seed}");
        let (mut random, mut history) = (StdRng::seed_from_u64(seed), History::new());
        for step in 1..=120 {
            match random.random_range(0..20) {
                0..=1 => history.flush(),
                2..=4 => history.seals.push((history.layers.seal().unwrap(), history.disk.clone())),
                5..=6 if !history.seals.is_empty() => {
                    let seal = random.random_range(0..history.seals.len());
                    history.rebase(seal, random.random_bool(0.7));
                }
                7 => history.restart(),
                8 => history.cut_power(),
                9 => history.merge(),
                10..=11 => history.kill_process(),
                _ => {
                    let first = random.random_range(0..PAGES);
                    let pages = first..PAGES.min(first + random.random_range(1..20));
                    // Zeros are data like any other.
                    history.write(pages, if step % 7 == 0 { 0 } else { step });
                }
            }
            assert_eq!(history.read(), history.disk, "step {step}");
        }
    }
}

#[test]
fn a_flush_after_a_restart_covers_what_was_only_sealed_before_it() {
    let mut history = History::new();
    history.write(3..9, 1);
    history.layers.seal().unwrap();
    history.restart();
    history.flush();
    history.cut_power();
    assert_eq!(history.disk[3..9], [1; 6]);
}

#[test]
fn a_torn_record_costs_only_its_own_pages() {
    let mut history = History::new();
    let log = history.dir.path().join("00000001.log");
    history.write(0..1, 1);
    history.flush();
    let (first, after_first) = (fs::read(&log).unwrap().len(), history.disk.clone());
    history.write(5..6, 2);
    history.flush();

    // In the next boot, only the records of the two flushes count.
    history.layers.boot.0 += 1;
    let whole = fs::read(&log).unwrap();
    for len in 0..whole.len() {
        fs::write(&log, &whole[..len]).unwrap();
        assert_eq!(&history.uploaded(None), if len < first { &history.base } else { &after_first });
    }
    for at in first..whole.len() {
        let mut altered = whole.clone();
        altered[at] ^= 0x10;
        fs::write(&log, altered).unwrap();
        assert_eq!(history.uploaded(None), after_first);
    }
}

#[test]
fn cost_follows_what_was_written_and_not_the_size_of_the_disk() {
    use std::os::unix::fs::MetadataExt;

    let dir = TempDir::new().unwrap();
    let layers = Layers::open(dir.path()).unwrap();
    layers.seal().unwrap();
    layers.flush().unwrap();
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);

    let last = (1 << 40) - PAGE..1 << 40;
    for stamp in 0..50 {
        layers.write(last.start, &page(stamp)).unwrap();
        layers.flush().unwrap();
    }
    let file = |name| fs::metadata(dir.path().join(name)).unwrap();
    assert!(file("00000002.data").blocks() * 512 < 64 << 10);
    assert!(file("00000002.log").len() <= 100);
    assert_eq!(changes(dir.path(), None).unwrap()[0].ranges, [last]);
}

/// Pages 1 and 2, as format 1 records them. Every later release must read this.
const FORMAT_1: &[u8] = b"coplayer\x01\0\0\0\
    \x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\
    \x2d\xd6\x53\x85\x2c\xa5\xb8\x53";

fn stored(log: &[u8], pages: usize) -> io::Result<Stamps> {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("00000007.log"), log).unwrap();
    fs::write(dir.path().join("00000007.data"), page(9).repeat(pages)).unwrap();
    Ok(apply(&changes(dir.path(), None)?, &vec![0; 4]))
}

#[test]
fn format_1_still_opens() {
    assert_eq!(stored(FORMAT_1, 4).unwrap(), [0, 9, 9, 0]);
}

#[test]
fn a_later_format_or_missing_data_is_an_error_and_not_an_empty_layer() {
    let later = stored(b"coplayer\x02\0\0\0", 4).unwrap_err().to_string();
    assert!(later.contains("layer 7") && later.contains("format 2"), "{later}");
    let short = stored(FORMAT_1, 2).unwrap_err().to_string();
    assert!(short.contains("shorter"), "{short}");
}
