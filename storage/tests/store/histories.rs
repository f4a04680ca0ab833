//! Random histories, compared with a plain model. A failure names its seed.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bytes::Bytes;
use coppice_storage::{
    Change, DataKey, Image, ImageDiff, ImageRef, Keyring, PAGE_SIZE, PageHints, Store, Upload,
    Verified,
};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::fixture::{Fixture, PAGE, abandon_after, change, pages, random_bytes};

/// Image sizes in pages: one leaf, and trees of two to five levels.
const SIZES: [u64; 6] = [90, 1024, 1500, 17_000, 270_000, 4_200_000];
/// Changes crowd around the edges of nodes, so that they meet each other there.
const HOT_SPOTS: [u64; 6] = [0, 1024, 2048, 16_384, 262_144, 4_194_304];
const STEPS: usize = 40;

on_each_backend!(every_image_of_a_random_history_reads_as_its_model);

async fn every_image_of_a_random_history_reads_as_its_model(fixture: Fixture) {
    // Each kind of store gets histories of its own, and the quicker kind gets more.
    let (first, seeds) =
        if fixture.config.url.starts_with("s3:") { (1_000_000, 1) } else { (0, 6) };
    let seeds = std::env::var("COPPICE_TEST_SEEDS").map_or(seeds, |count| count.parse().unwrap());
    for seed in first..first + seeds {
        println!("seed {seed}");
        History::new(&fixture, seed).run().await;
    }
}

/// An image, and the pages that are not zeros.
#[derive(Clone)]
struct Model {
    image: ImageRef,
    pages: BTreeMap<u64, Bytes>,
}

/// A VM's disk and its memory.
type Machine = [Model; 2];

impl Model {
    fn size(&self) -> u64 {
        self.image.len() / PAGE_SIZE
    }

    fn write(&mut self, written: Vec<(u64, Bytes)>) -> Change {
        for (page, bytes) in &written {
            if bytes[..] == [0; PAGE] {
                self.pages.remove(page);
            } else {
                self.pages.insert(*page, bytes.clone());
            }
        }
        change(written.into_iter().map(|(page, bytes)| (page, bytes.into())))
    }

    fn read(&self, offset: u64, len: u64) -> Vec<u8> {
        let index = |n: u64| usize::try_from(n).unwrap();
        let end = (offset + len).min(self.image.len());
        let mut bytes = Vec::new();
        for page in offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE) {
            bytes.extend_from_slice(self.pages.get(&page).map_or(&[0; PAGE][..], |page| page));
        }
        bytes[index(offset % PAGE_SIZE)..][..index(end - offset)].to_vec()
    }
}

struct History<'a> {
    fixture: &'a Fixture,
    store: Store,
    rng: SmallRng,
    keys: [DataKey; 2],
    /// All the machines share these, so most are stale for any one of them.
    hints: PageHints,
    live: Vec<Machine>,
}

impl<'a> History<'a> {
    fn new(fixture: &'a Fixture, seed: u64) -> Self {
        let keys = [fixture.key.clone(), DataKey::generate()];
        let hints = PageHints::beside(&fixture.path(&format!("layers-{seed}")));
        hints.create().unwrap();
        Self {
            fixture,
            store: fixture.open(),
            rng: SmallRng::seed_from_u64(seed),
            keys,
            hints,
            live: Vec::new(),
        }
    }

    async fn run(mut self) {
        for _ in 0..STEPS {
            if self.live.is_empty() {
                let sizes = [(); 2].map(|()| *SIZES.choose(&mut self.rng).unwrap());
                let images = sizes.map(|size| ImageRef::zeros(size * PAGE_SIZE));
                self.live.push(images.map(|image| Model { image, pages: BTreeMap::new() }));
            }
            let chosen = self.rng.random_range(0..self.live.len());
            match self.rng.random_range(0..22) {
                0..9 => self.live[chosen] = self.snapshot(chosen).await,
                9..12 => {
                    let branch = self.snapshot(chosen).await;
                    self.live.push(branch);
                }
                12 => drop(self.live.swap_remove(chosen)),
                13 => {
                    let len = SIZES.choose(&mut self.rng).unwrap() * PAGE_SIZE;
                    let model = &mut self.live[chosen][self.rng.random_range(0..2)];
                    model.image = model.image.grown(len);
                }
                14..16 => self.compact(chosen).await,
                16 => self.collect().await,
                17..19 => self.abandon(chosen).await,
                _ => {
                    for model in self.live[chosen].clone() {
                        self.check(model).await;
                    }
                }
            }
        }
        self.collect().await;
        for model in std::mem::take(&mut self.live).into_iter().flatten() {
            self.check(model).await;
        }
        self.collect().await;
        assert_eq!(self.fixture.chunks().await, []);
    }

    fn keyring(&self) -> Keyring {
        self.keys.iter().cloned().collect()
    }

    fn upload(&mut self) -> Upload {
        let key = self.keys[usize::from(self.rng.random_ratio(1, 5))].clone();
        self.store.upload(&format!("up-{}", self.rng.random_range(0..4)), key, self.keyring())
    }

    fn image(&self, model: &Model) -> Image {
        self.store.image(model.image.clone(), self.keyring())
    }

    async fn snapshot(&mut self, parent: usize) -> Machine {
        let (mut machine, [disk, memory]) = self.run_guest(parent).await;
        let upload = self.upload();
        let images: [_; 2] = if self.rng.random_ratio(1, 6) {
            // Only the disk is saved, so the hints learn nothing of it.
            machine[1] = self.live[parent][1].clone();
            [upload.write(&disk.parent, disk.changes).await.unwrap(), memory.parent]
        } else {
            upload.write_machine(disk, memory, &self.hints).await.unwrap().into()
        };
        upload.finish().await.unwrap();
        for ((model, image), old) in machine.iter_mut().zip(images).zip(&self.live[parent]) {
            model.image = ImageRef::from_bytes(&image.to_bytes()).unwrap();
            self.check_difference(model, old).await;
        }
        machine
    }

    /// Gives up on a snapshot at some step, or stores it and never commits it.
    async fn abandon(&mut self, parent: usize) {
        let (_, [disk, memory]) = self.run_guest(parent).await;
        let (upload, polls) = (self.upload(), self.rng.random_range(1..16));
        let write = upload.write_machine(disk, memory, &self.hints);
        if let Some(written) = abandon_after(polls, write).await {
            written.unwrap();
            upload.finish().await.unwrap();
        }
    }

    /// A machine after some work, and its changes.
    async fn run_guest(&mut self, parent: usize) -> (Machine, [ImageDiff; 2]) {
        let [mut disk, mut memory] = self.live[parent].clone();
        let (mut to_disk, mut to_memory) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.random_range(1..6) {
            match self.rng.random_range(0..12) {
                0..5 => to_disk.push(self.change(&mut disk)),
                5..8 => to_memory.push(self.change(&mut memory)),
                8..11 => to_memory.push(self.fill_page_cache(&disk, &mut memory).await),
                _ => to_memory.push(self.touch(&mut memory).await),
            }
        }
        let diffs = [(&disk, to_disk), (&memory, to_memory)]
            .map(|(model, changes)| ImageDiff { parent: model.image.clone(), changes });
        ([disk, memory], diffs)
    }

    /// Copies disk pages to memory. Some copies then change, and their hints lie about it.
    async fn fill_page_cache(&mut self, disk: &Model, memory: &mut Model) -> Change {
        let (from, count) =
            (self.rng.random_range(0..=disk.pages.len()), self.rng.random_range(1..200));
        let blocks = disk.pages.iter().cycle().skip(from).take(count.min(disk.pages.len()));
        let (start, step) = (self.rng.random_range(0..memory.size()), self.rng.random_range(1..3));
        let (is_cached, mut written) = (self.rng.random_bool(0.5), Vec::new());
        for ((block, bytes), page) in blocks.zip((start..memory.size()).step_by(step)) {
            if is_cached {
                self.image(disk).read(block * PAGE_SIZE, 1).await.unwrap();
            }
            let mut bytes = bytes.to_vec();
            if self.rng.random_ratio(1, 8) {
                bytes[self.rng.random_range(0..PAGE)] ^= 1;
            }
            self.hints.record(block * PAGE_SIZE, &bytes);
            written.push((page, bytes.into()));
        }
        memory.write(written)
    }

    /// Dirties enough memory to be compared with the parent's, and changes little of it.
    async fn touch(&mut self, memory: &mut Model) -> Change {
        self.image(memory).read(0, 1100 * PAGE_SIZE).await.unwrap();
        let content = |page| {
            let kept = memory.pages.get(&page).filter(|_| self.rng.random_ratio(19, 20)).cloned();
            (page, kept.unwrap_or_else(|| random_bytes(self.rng.random(), 16).repeat(256).into()))
        };
        let written = (0..memory.size().min(1100)).map(content).collect();
        memory.write(written)
    }

    async fn check_difference(&self, new: &Model, old: &Model) {
        let (image, parent) = (self.image(new), self.image(old));
        let ranges = image.difference(&parent, u64::MAX).await.unwrap().unwrap();
        for page in new.pages.keys().chain(old.pages.keys()) {
            let is_listed = || ranges.iter().any(|range| range.contains(&(page * PAGE_SIZE)));
            assert!(new.pages.get(page) == old.pages.get(page) || is_listed(), "page {page}");
        }
        assert_eq!(parent.difference(&image, u64::MAX).await.unwrap(), Some(ranges));
    }

    fn change(&mut self, model: &mut Model) -> Change {
        let (rng, size) = (&mut self.rng, model.size());
        let hot_spot = (*HOT_SPOTS.choose(rng).unwrap()).min(size);
        let near = hot_spot.saturating_sub(120)..(hot_spot + 120).min(size);
        let start = rng.random_range(near.clone());
        let written: BTreeSet<u64> = match rng.random_range(0..10) {
            0..4 => (0..rng.random_range(1..60)).map(|_| rng.random_range(near.clone())).collect(),
            4 => (0..rng.random_range(1..30)).map(|_| rng.random_range(0..size)).collect(),
            5..8 => (start..size.min(start + rng.random_range(1..300))).collect(),
            _ => {
                // A hole, long enough at times to cover whole leaves.
                let hole = start..size.min(start + rng.random_range(1..2500));
                model.pages.retain(|page, _| !hole.contains(page));
                if rng.random_ratio(2, 3) {
                    return Change::zeros(vec![pages(hole)]);
                }
                let mut change = change([]);
                change.file.as_ref().unwrap().set_len(model.image.len()).unwrap();
                change.ranges.push(pages(hole));
                return change;
            }
        };
        let content = |page| {
            let bytes = match rng.random_range(0..8) {
                0 => vec![0; PAGE],
                1..3 => random_bytes(rng.random(), PAGE),
                _ => random_bytes(rng.random(), 16).repeat(PAGE / 16),
            };
            (page, bytes.into())
        };
        model.write(written.into_iter().map(content).collect())
    }

    async fn compact(&mut self, chosen: usize) {
        let upload = self.upload();
        // An earlier release compacts one image at a time.
        let machine = &mut self.live[chosen][self.rng.random_range(0..4) / 3..];
        let images = Vec::from_iter(machine.iter().map(|model| model.image.clone()));
        let images = upload.compact_together(&images, &HashSet::new()).await.unwrap();
        upload.finish().await.unwrap();
        machine.iter_mut().zip(images).for_each(|(model, image)| model.image = image);
    }

    async fn collect(&mut self) {
        let roots: Vec<_> = self.live.iter().flatten().map(|model| model.image.clone()).collect();
        let reachable = self.store.reachable(&roots, &self.keyring()).await.unwrap();
        let mut garbage = self.fixture.chunks().await;
        garbage.retain(|name| !reachable.contains(name));
        self.store.delete(&garbage).await.unwrap();

        // No cache may hide a chunk that should have stayed.
        self.store = self.fixture.open();
        let mut verified = Verified::default();
        for root in &roots {
            self.store.verify(root, &self.keyring(), &mut verified).await.unwrap();
        }
    }

    async fn check(&mut self, model: Model) {
        let image = self.image(&model);
        let ranges = image.data_ranges().await.unwrap();
        let with_data =
            ranges.iter().flat_map(|range| range.start / PAGE_SIZE..range.end / PAGE_SIZE);
        assert!(with_data.eq(model.pages.keys().copied()), "the data ranges differ");

        let hot_spots = HOT_SPOTS
            .map(|hot_spot| (hot_spot * PAGE_SIZE).min(image.len()).saturating_sub(300_000));
        let unaligned = hot_spots.map(|start| {
            let start = start + self.rng.random_range(0..300_000);
            start..start + self.rng.random_range(0..600_000)
        });
        let (ranges, mut all) = (Vec::from_iter(ranges.into_iter().chain(unaligned)), Vec::new());
        for range in &ranges {
            let (offset, len) = (range.start, range.end - range.start);
            let expected = model.read(offset, len);
            assert!(image.try_read(offset, len).is_none_or(|it| it == expected), "{range:?}");
            assert!(image.read(offset, len).await.unwrap() == expected, "{range:?}");
            assert!(image.try_read(offset, len).unwrap() == expected, "{range:?}");
            all.extend_from_slice(&expected);
        }
        assert!(image.read_ranges(&ranges).await.unwrap() == all);
    }
}
