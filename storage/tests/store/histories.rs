//! Random histories, compared with a plain model. A failure names its seed.

use std::collections::{BTreeMap, BTreeSet};

use coppice_storage::{Change, DataKey, ImageRef, Keyring, PAGE_SIZE, Store, Upload, Verified};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::fixture::{Fixture, PAGE, change, random_bytes};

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
    pages: BTreeMap<u64, bytes::Bytes>,
}

impl Model {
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
    live: Vec<Model>,
}

impl<'a> History<'a> {
    fn new(fixture: &'a Fixture, seed: u64) -> Self {
        let keys = [fixture.key.clone(), DataKey::generate()];
        Self {
            fixture,
            store: fixture.open(),
            rng: SmallRng::seed_from_u64(seed),
            keys,
            live: Vec::new(),
        }
    }

    async fn run(mut self) {
        for _ in 0..STEPS {
            if self.live.is_empty() {
                let image = ImageRef::zeros(SIZES.choose(&mut self.rng).unwrap() * PAGE_SIZE);
                self.live.push(Model { image, pages: BTreeMap::new() });
            }
            let chosen = self.rng.random_range(0..self.live.len());
            match self.rng.random_range(0..20) {
                0..9 => self.live[chosen] = self.snapshot(chosen).await,
                9..12 => {
                    let branch = self.snapshot(chosen).await;
                    self.live.push(branch);
                }
                12 => drop(self.live.swap_remove(chosen)),
                13 => {
                    let len = SIZES.choose(&mut self.rng).unwrap() * PAGE_SIZE;
                    self.live[chosen].image = self.live[chosen].image.grown(len);
                }
                14..16 => self.compact(chosen).await,
                16 => self.collect().await,
                _ => self.check(self.live[chosen].clone()).await,
            }
        }
        self.collect().await;
        for model in std::mem::take(&mut self.live) {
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

    async fn snapshot(&mut self, parent: usize) -> Model {
        let mut model = self.live[parent].clone();
        let changes = (0..self.rng.random_range(1..3)).map(|_| self.change(&mut model)).collect();
        let upload = self.upload();
        let image = upload.write(&model.image, changes).await.unwrap();
        upload.finish().await.unwrap();
        model.image = ImageRef::from_bytes(&image.to_bytes()).unwrap();
        model
    }

    fn change(&mut self, model: &mut Model) -> Change {
        let (rng, size) = (&mut self.rng, model.image.len() / PAGE_SIZE);
        let hot_spot = (*HOT_SPOTS.choose(rng).unwrap()).min(size);
        let near = hot_spot.saturating_sub(120)..(hot_spot + 120).min(size);
        let start = rng.random_range(near.clone());
        let pages: BTreeSet<u64> = match rng.random_range(0..9) {
            0..4 => (0..rng.random_range(1..60)).map(|_| rng.random_range(near.clone())).collect(),
            4 => (0..rng.random_range(1..30)).map(|_| rng.random_range(0..size)).collect(),
            5..8 => (start..size.min(start + rng.random_range(1..300))).collect(),
            _ => {
                // A hole, long enough at times to cover whole leaves.
                let hole = start..size.min(start + rng.random_range(1..2500));
                model.pages.retain(|page, _| !hole.contains(page));
                let mut change = change([]);
                change.file.set_len(model.image.len()).unwrap();
                change.ranges.push(crate::fixture::pages(hole));
                return change;
            }
        };
        change(pages.into_iter().map(|page| {
            let bytes = match rng.random_range(0..8) {
                0 => vec![0; PAGE],
                1..3 => random_bytes(rng.random(), PAGE),
                _ => random_bytes(rng.random(), 16).repeat(PAGE / 16),
            };
            if bytes == [0; PAGE] {
                model.pages.remove(&page);
            } else {
                model.pages.insert(page, bytes.clone().into());
            }
            (page, bytes)
        }))
    }

    async fn compact(&mut self, chosen: usize) {
        let upload = self.upload();
        self.live[chosen].image = upload.compact(&self.live[chosen].image).await.unwrap();
        upload.finish().await.unwrap();
    }

    async fn collect(&mut self) {
        let roots: Vec<_> = self.live.iter().map(|model| model.image.clone()).collect();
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
        let image = self.store.image(model.image.clone(), self.keyring());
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
        for range in ranges.into_iter().chain(unaligned) {
            let (offset, len) = (range.start, range.end - range.start);
            assert!(image.read(offset, len).await.unwrap() == model.read(offset, len), "{range:?}");
        }
    }
}
