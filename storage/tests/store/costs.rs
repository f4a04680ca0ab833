//! Cost follows change, in bytes and requests counted at the store.

use coppice_storage::{ImageRef, Keyring, PAGE_SIZE};
use rand::{SeedableRng, rngs::SmallRng, seq::index};

use crate::fixture::{Fixture, PAGE, change, pages, random_bytes};

#[tokio::test]
async fn a_fragmented_image_is_cheap_to_change_and_to_read_in_part() {
    const PAGES: usize = 16_384;
    const CHANGED: usize = PAGES / 64;
    let fixture = Fixture::local_dir();
    let mut rng = SmallRng::seed_from_u64(1);
    let mut image = fixture.put(&random_bytes(0, PAGES * PAGE)).await;

    for snapshot in 1..=10 {
        let pages = index::sample(&mut rng, PAGES, CHANGED).into_iter().map(|page| page as u64);
        let change = change(pages.map(|page| (page, random_bytes(page << 8 | snapshot, PAGE))));
        let (store, spy) = fixture.open_spied();
        let upload = store.upload("snapshot", fixture.key.clone(), Keyring::default());
        image = upload.write(&image, vec![change]).await.unwrap();
        let stats = upload.finish().await.unwrap();
        assert_eq!(stats.changed_bytes, CHANGED as u64 * PAGE_SIZE);
        assert_eq!(stats.uploaded_bytes, spy.counts().put_bytes);
        assert!(stats.uploaded_bytes * 10 <= stats.changed_bytes * 11, "#{snapshot}: {stats:?}");
    }

    let (store, spy) = fixture.open_spied();
    let image = store.image(image, fixture.keyring());
    let pieces = PAGES / 64;
    for piece in index::sample(&mut rng, pieces, pieces / 50) {
        image.read(piece as u64 * (256 << 10), 256 << 10).await.unwrap();
    }
    assert!(spy.counts().got_bytes * 10 < image.len(), "reading 2%: {:?}", spy.counts());
}

#[tokio::test]
async fn a_near_idle_snapshot_is_one_request_whatever_the_size() {
    let fixture = Fixture::local_dir();
    let (store, spy) = fixture.open_spied();
    let upload = store.upload("idle", fixture.key.clone(), Keyring::default());
    let dirty = || vec![change((0..100).map(|page| (page * 997, random_bytes(page, PAGE))))];
    let (memory, disk) = (ImageRef::zeros(64 << 30), ImageRef::zeros(1 << 40));
    let state = random_bytes(0, 20_000);
    tokio::try_join!(
        upload.write(&memory, dirty()),
        upload.write(&disk, dirty()),
        upload.write_bytes(&state)
    )
    .unwrap();
    let stats = upload.finish().await.unwrap();
    assert_eq!(spy.counts().puts, 1);
    assert!(stats.uploaded_bytes < stats.changed_bytes + 8192, "{stats:?}");
}

#[tokio::test]
async fn zeros_and_no_change_cost_nothing() {
    let fixture = Fixture::local_dir();
    let image = fixture.put(&vec![1; 2000 * PAGE]).await;
    assert_eq!(fixture.snapshot(&image, change([])).await, (image.clone(), Default::default()));
    let (wiped, stats) = fixture.snapshot(&image, change([(0, vec![0; 2000 * PAGE])])).await;
    assert_eq!((wiped, stats.uploaded_bytes), (ImageRef::zeros(image.len()), 0));
}

#[tokio::test]
async fn a_comparison_reads_only_the_nodes_that_differ() {
    let fixture = Fixture::local_dir();
    let leaves = change((0..32).map(|leaf| (leaf * 1024, vec![1; 64 * PAGE])));
    let (old, _) = fixture.snapshot(&ImageRef::zeros(128 << 20), leaves).await;
    let (new, _) = fixture.snapshot(&old, change([(1030, vec![2; 2 * PAGE])])).await;
    let (store, spy) = fixture.open_spied();
    let [old, new] = [old, new].map(|image| store.image(image, fixture.keyring()));
    let changed = new.difference(&old, 2 * PAGE_SIZE).await.unwrap().unwrap();
    assert_eq!((changed.len(), &changed[0]), (1, &pages(1030..1032)));
    assert_eq!(spy.counts().gets, 4, "two roots, and the path to the old pages");
    assert_eq!(new.difference(&old, PAGE_SIZE).await.unwrap(), None);
    assert_eq!(new.difference(&new, 0).await.unwrap(), Some(Vec::new()));
    new.difference(&fixture.cold(&ImageRef::zeros(1)), 0).await.unwrap_err();
}
