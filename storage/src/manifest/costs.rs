//! What the tree costs to write, in images too large to fill in a quick test. The extents here
//! point to frames that were never stored.

use std::sync::Arc;

use object_store::memory::InMemory;
use rand::{SeedableRng, rngs::SmallRng, seq::index};

use crate::chunk::{Content, FrameRef, Series};
use crate::extent::{Data, Extent};
use crate::packer::Packer;
use crate::{DataKey, Keyring, PAGE_SIZE, Store, StoreConfig, keys, to_usize};

const GIB_PAGES: u64 = 1 << 18;

struct Lineage {
    store: Store,
    key: DataKey,
    pages: u64,
    root: Option<FrameRef>,
}

impl Lineage {
    fn new(pages: u64) -> Self {
        let store =
            Store::with_object_store(Arc::new(InMemory::new()), StoreConfig::new("memory:"));
        Self { store, key: DataKey::generate(), pages, root: None }
    }

    /// Changes `count` pages at random, and returns the bytes of the nodes that it took.
    async fn scatter(&mut self, count: u64, rng: &mut SmallRng) -> u64 {
        let mut pages = index::sample(rng, to_usize(self.pages), to_usize(count)).into_vec();
        pages.sort_unstable();
        let upload_id = hex::encode(keys::random::<16>());
        let reader = self.store.reader(Keyring::from_iter([self.key.clone()]));
        let packer = Packer::new(&upload_id, &self.key, reader.fetcher.clone());
        let changes = pages.iter().zip(0..).map(|(&page, nth)| Extent {
            pages: page as u64..page as u64 + 1,
            data: Some(nth_page(&packer.series, nth)),
        });
        let root =
            super::update(&reader, &packer, self.root.as_ref(), self.pages, changes.collect());
        self.root = root.await.unwrap();
        packer.flush().await.unwrap()
    }
}

/// Where an upload of incompressible pages puts them, clear of the chunks that hold the nodes.
fn nth_page(series: &Arc<Series>, nth: u32) -> Data {
    let (frame, len) = (nth / 16, 65_553);
    let (chunk, offset) = (100 + frame / 63, 8 + frame % 63 * len);
    let frame =
        FrameRef { series: series.clone(), chunk, offset, len, content: Content::Pages(16) };
    Data { frame, skip: (nth % 16).into() }
}

#[tokio::test]
async fn scattered_pages_cost_under_a_tenth_in_nodes_however_sparse() {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut image = Lineage::new(GIB_PAGES);
    image.scatter(100_000, &mut rng).await;
    for count in [64, 256, 4096] {
        for snapshot in 0..10 {
            let cost = image.scatter(count, &mut rng).await;
            assert!(cost < count * PAGE_SIZE / 10, "{cost} bytes for {count} pages, #{snapshot}");
        }
    }
}

#[tokio::test]
async fn one_page_costs_little_whatever_the_size_and_the_history() {
    let mut rng = SmallRng::seed_from_u64(2);
    for (pages, generations) in [(GIB_PAGES, 200), (1024 * GIB_PAGES, 10)] {
        let mut image = Lineage::new(pages);
        image.scatter(100_000, &mut rng).await;
        for generation in 0..generations {
            let cost = image.scatter(1, &mut rng).await;
            assert!(cost < 64 << 10, "{cost} bytes in generation {generation} of {pages} pages");
        }
    }
}
