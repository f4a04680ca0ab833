//! A VM's pages are stored once, and what it frees leaves the bucket.

use std::{collections::HashSet, io::ErrorKind};

use coppice_storage::{
    CacheConfig, Change, DataKey, ImageDiff, ImageRef, Keyring, PAGE_SIZE, PageHints, Store,
    UploadStats, Verified,
};

use crate::fixture::{Fixture, PAGE, abandon_after, change, pages, random_bytes};
use crate::spy::Fault;

const MIB: u64 = 1 << 20;

/// A disk and a memory.
type Machine = [ImageRef; 2];

fn blank() -> Machine {
    [ImageRef::zeros(1 << 40), ImageRef::zeros(16 * MIB)]
}

fn hints(fixture: &Fixture) -> PageHints {
    let hints = PageHints::beside(&fixture.path("layers"));
    hints.create().unwrap();
    hints
}

/// Leaves the hints that a pager would, had it served `bytes` at `offset`.
fn serve(fixture: &Fixture, offset: u64, bytes: &[u8]) {
    let hints = hints(fixture);
    hints.record(offset, bytes);
    hints.flush();
}

fn zeros(range: std::ops::Range<u64>) -> Change {
    Change::zeros(vec![pages(range)])
}

async fn save(
    fixture: &Fixture,
    store: &Store,
    parent: &Machine,
    [disk, memory]: [Change; 2],
) -> (Machine, UploadStats) {
    let upload = store.upload("save", fixture.key.clone(), Keyring::default());
    let disk = ImageDiff { parent: parent[0].clone(), changes: vec![disk] };
    let memory = ImageDiff { parent: parent[1].clone(), changes: vec![memory] };
    let images = upload.write_machine(disk, memory, &hints(fixture)).await.unwrap();
    (images.into(), upload.finish().await.unwrap())
}

/// The pages of `file` in another order, as a guest's page cache holds them.
fn page_cache(file: &[u8]) -> Vec<u8> {
    let file = Vec::from_iter(file.chunks(PAGE));
    (0..file.len()).map(|page| file[page * 37 % file.len()]).collect::<Vec<_>>().concat()
}

/// Deletes what `roots` do not need, and returns the size of the rest.
async fn collect(fixture: &Fixture, roots: &[ImageRef]) -> u64 {
    let (store, keyring) = (fixture.open(), fixture.keyring());
    let reachable = store.reachable(roots, &keyring).await.unwrap();
    let mut garbage = fixture.chunks().await;
    garbage.retain(|name| !reachable.contains(name));
    store.delete(&garbage).await.unwrap();
    for root in roots {
        store.verify(root, &keyring, &mut Verified::default()).await.unwrap();
    }
    store.objects().await.unwrap().iter().map(|object| object.size).sum()
}

async fn compact(fixture: &Fixture, machine: &Machine) -> Machine {
    let upload = fixture.open().upload("compact", fixture.key.clone(), Keyring::default());
    let compacted = upload.compact_together(machine, &HashSet::new()).await.unwrap();
    upload.finish().await.unwrap();
    compacted.try_into().unwrap()
}

async fn is_worth_compacting(fixture: &Fixture, machine: &Machine) -> bool {
    fixture.open().is_worth_compacting(machine, &fixture.keyring(), &HashSet::new()).await.unwrap()
}

async fn assert_starts_with(fixture: &Fixture, image: &ImageRef, bytes: &[u8]) {
    assert!(fixture.cold(image).read(0, bytes.len() as u64).await.unwrap() == bytes);
}

#[tokio::test]
async fn a_cached_file_is_stored_once_and_outlives_its_blocks() {
    let (fixture, file) = (Fixture::local_dir(), random_bytes(0, 1024 * PAGE));
    let (store, spy) = fixture.open_spied();
    let changes = [change([(0, file.clone())]), change([(0, page_cache(&file))])];
    let (saved, stats) = save(&fixture, &store, &blank(), changes).await;
    assert!(stats.uploaded_bytes < 4 * MIB * 101 / 100, "{stats:?}");
    assert_eq!((stats.changed_bytes, spy.counts().gets), (8 * MIB, 0));

    let (saved, _) = save(&fixture, &store, &saved, [zeros(0..1 << 28), change([])]).await;
    assert_eq!(saved[0], blank()[0]);
    collect(&fixture, &saved).await;
    assert_starts_with(&fixture, &saved[1], &page_cache(&file)).await;
}

#[tokio::test]
async fn a_file_from_an_earlier_snapshot_is_not_stored_again() {
    let (fixture, file) = (Fixture::local_dir(), random_bytes(0, 256 * PAGE));
    let changes = [change([(0, file.clone())]), change([])];
    let (saved, _) = save(&fixture, &fixture.open(), &blank(), changes).await;
    // The blocks are overwritten in the same snapshot that finds their old content in memory.
    let changes = [change([(9, vec![1; PAGE])]), change([(0, page_cache(&file))])];
    let (saved, stats) = save(&fixture, &fixture.open(), &saved, changes).await;
    assert!(stats.uploaded_bytes < 3 * PAGE_SIZE, "{stats:?}");
    collect(&fixture, &saved).await;
    assert_starts_with(&fixture, &saved[1], &page_cache(&file)).await;
}

#[tokio::test]
async fn what_was_read_from_a_template_is_found_in_the_pagers_cache() {
    let (mut fixture, file) = (Fixture::local_dir(), random_bytes(0, 256 * PAGE));
    let template = fixture.put(&file).await;
    let mut config = fixture.config.clone();
    config.cache = Some(CacheConfig { dir: fixture.path("cache"), max_bytes: 8 * MIB });
    let served = Store::open(config).unwrap().image(template.clone(), fixture.keyring());
    serve(&fixture, 0, &served.read_all().await.unwrap());

    fixture.config.borrowed_cache = Some(fixture.path("cache"));
    let ((store, spy), key) = (fixture.open_spied(), DataKey::generate());
    let upload = store.upload("tenant", key.clone(), fixture.keyring());
    let disk = ImageDiff { parent: template, changes: Vec::new() };
    let changes = vec![change([(0, page_cache(&file))])];
    let memory = ImageDiff { parent: ImageRef::zeros(MIB), changes };
    let (_, memory) = upload.write_machine(disk, memory, &hints(&fixture)).await.unwrap();
    assert!(upload.finish().await.unwrap().uploaded_bytes < PAGE_SIZE);
    assert_eq!(spy.counts().gets, 0);
    let memory = store.image(memory, Keyring::from_iter([key, fixture.key.clone()]));
    assert!(memory.read_all().await.unwrap() == page_cache(&file));
}

#[tokio::test]
async fn false_hints_and_a_damaged_twin_cost_only_the_saving() {
    let (fixture, file) = (Fixture::local_dir(), random_bytes(0, 256 * PAGE));
    let parent = [fixture.put(&file).await, ImageRef::zeros(MIB)];
    let [chunk] = fixture.chunks().await.try_into().unwrap();
    let mut nearly = file.clone();
    nearly.chunks_mut(PAGE).for_each(|page| page[PAGE - 1] ^= 1);
    for (memory, damaged) in [(nearly, false), (file, true)] {
        if damaged {
            let mut bytes = fixture.chunk(&chunk).await.to_vec();
            bytes[100] ^= 1;
            fixture.replace(&chunk, bytes).await;
        }
        serve(&fixture, 0, &memory);
        serve(&fixture, 1 << 40, &memory);
        let changes = [change([]), change([(0, memory.clone())])];
        let (saved, stats) = save(&fixture, &fixture.open(), &parent, changes).await;
        assert!(stats.uploaded_bytes > MIB, "{stats:?}");
        assert_starts_with(&fixture, &saved[1], &memory).await;
    }
}

#[tokio::test]
async fn a_snapshot_does_not_fail_because_the_search_cannot_read_the_store() {
    let (fixture, file) = (Fixture::local_dir(), random_bytes(0, 64 * PAGE));
    let parent = [fixture.put(&file).await, ImageRef::zeros(MIB)];
    serve(&fixture, 0, &file);
    let (store, spy) = fixture.open_spied();
    spy.inject(Fault::Fail(ErrorKind::PermissionDenied), 1);
    let (saved, _) =
        save(&fixture, &store, &parent, [change([]), change([(0, file.clone())])]).await;
    assert_eq!((spy.counts().faults, spy.counts().gets), (1, 0));
    assert_starts_with(&fixture, &saved[1], &file).await;
}

#[tokio::test]
async fn a_restore_fetches_at_most_four_times_the_memory_that_it_reads() {
    for step in [1, 4, 8, 16] {
        let (fixture, file) = (Fixture::local_dir(), random_bytes(0, 512 * PAGE));
        let cached = Vec::from_iter(file.chunks(PAGE).step_by(step)).concat();
        let changes = [change([(0, file)]), change([(0, cached.clone())])];
        let (saved, stats) = save(&fixture, &fixture.open(), &blank(), changes).await;
        assert_eq!(stats.uploaded_bytes < 2 * MIB + 2 * PAGE_SIZE, step <= 4, "{stats:?}");

        let ((store, spy), len) = (fixture.open_spied(), cached.len() as u64);
        let memory = store.image(saved[1].clone(), fixture.keyring());
        assert!(memory.read(0, len).await.unwrap() == cached);
        assert!(spy.counts().got_bytes < 4 * len + PAGE_SIZE, "{:?}", spy.counts());
    }
}

#[tokio::test]
async fn pages_that_equal_the_parents_are_dropped_if_this_host_has_them() {
    let (fixture, mut memory) = (Fixture::local_dir(), random_bytes(0, 1100 * PAGE));
    let parent = [ImageRef::zeros(MIB), fixture.put(&memory).await];
    memory[7 * PAGE] ^= 1;
    let changes = || [change([]), change([(0, memory.clone())])];

    let (store, spy) = fixture.open_spied();
    let (_, stats) = save(&fixture, &store, &parent, changes()).await;
    assert_eq!(stats.changed_bytes, 1100 * PAGE_SIZE);
    assert!(spy.counts().got_bytes < PAGE_SIZE, "only nodes are fetched: {:?}", spy.counts());

    store.image(parent[1].clone(), fixture.keyring()).read_all().await.unwrap();
    let (saved, stats) = save(&fixture, &store, &parent, changes()).await;
    assert!(stats.changed_bytes == PAGE_SIZE && stats.uploaded_bytes < 2 * PAGE_SIZE, "{stats:?}");
    assert_starts_with(&fixture, &saved[1], &memory).await;
}

#[tokio::test]
async fn an_upload_that_is_abandoned_at_any_step_does_not_mislead_the_next() {
    let (fixture, old) = (Fixture::local_dir(), random_bytes(0, 16 * PAGE));
    let changes = [change([(0, old.clone())]), change([])];
    let (parent, _) = save(&fixture, &fixture.open(), &blank(), changes).await;
    for polls in 1.. {
        let (store, new) = (fixture.open(), random_bytes(polls, 16 * PAGE));
        let memory = [&old[..], &new].concat();
        let changes = [change([(16, new)]), change([(0, memory.clone())])];
        let finished = abandon_after(polls, save(&fixture, &store, &parent, changes)).await;
        // Its hints name blocks that now hold something else.
        let changes = [change([(16, vec![1; 8 * PAGE])]), change([(0, memory.clone())])];
        let (saved, _) = save(&fixture, &store, &parent, changes).await;
        collect(&fixture, &[parent.clone(), saved.clone()].concat()).await;
        assert_starts_with(&fixture, &saved[1], &memory).await;
        if finished.is_some() {
            break;
        }
    }
}

#[tokio::test]
async fn compaction_keeps_pages_shared_and_then_has_nothing_to_do() {
    let (fixture, file) = (Fixture::local_dir(), random_bytes(0, 1280 * PAGE));
    let mut saved = blank();
    for round in 0..8 {
        let blocks = (0..).zip(file.chunks(PAGE).map(<[u8]>::to_vec)).skip(round).step_by(8);
        saved = save(&fixture, &fixture.open(), &saved, [change(blocks), change([])]).await.0;
    }
    let changes = [change([]), change([(0, page_cache(&file))])];
    let (saved, _) = save(&fixture, &fixture.open(), &saved, changes).await;
    assert!(is_worth_compacting(&fixture, &saved).await);
    let shared = fixture.open().reachable(&saved, &fixture.keyring()).await.unwrap();
    assert!(
        !fixture.open().is_worth_compacting(&saved, &fixture.keyring(), &shared).await.unwrap()
    );

    let compacted = compact(&fixture, &saved).await;
    assert!(collect(&fixture, &compacted).await < 5 * MIB * 101 / 100);
    assert_starts_with(&fixture, &compacted[0], &file).await;
    assert_starts_with(&fixture, &compacted[1], &page_cache(&file)).await;
    assert!(!is_worth_compacting(&fixture, &compacted).await);
    assert_eq!(compact(&fixture, &compacted).await, compacted);
}

#[tokio::test]
async fn zeros_over_zeros_cost_nothing() {
    let fixture = Fixture::local_dir();
    let changes = [change((0..20).map(|leaf| (leaf * 1024, vec![1; 64 * PAGE]))), change([])];
    let (parent, _) = save(&fixture, &fixture.open(), &blank(), changes).await;
    let (store, spy) = fixture.open_spied();
    let free = [zeros(19 * 1024 + 64..1 << 28), zeros(0..4096)];
    assert_eq!(save(&fixture, &store, &parent, free).await, (parent, UploadStats::default()));
    assert!(spy.counts().gets <= 6, "one node of each level: {:?}", spy.counts());
}

#[tokio::test]
async fn zeroed_pages_leave_the_bucket() {
    let fixture = Fixture::local_dir();
    let changes = [change([]), change([(0, random_bytes(0, 4000 * PAGE))])];
    let (full, _) = save(&fixture, &fixture.open(), &blank(), changes).await;

    // A few pages that stay keep every chunk, until compaction moves them.
    let free = Change::zeros((0..8).map(|nth| pages(nth * 500 + 1..nth * 500 + 500)).collect());
    let (sparse, stats) = save(&fixture, &fixture.open(), &full, [change([]), free]).await;
    assert!(stats.changed_bytes == 3992 * PAGE_SIZE && stats.uploaded_bytes < PAGE_SIZE);
    assert!(is_worth_compacting(&fixture, &sparse).await);
    let compacted = compact(&fixture, &sparse).await;

    // Chunks that are wholly zeroed need no compaction, so a running sandbox frees them too.
    let (short, _) = save(&fixture, &fixture.open(), &full, [change([]), zeros(100..4096)]).await;
    assert!(collect(&fixture, &[short, compacted.clone()].concat()).await < 5 * MIB);
    assert!(collect(&fixture, &compacted).await < 9 * PAGE_SIZE);
}

#[tokio::test]
async fn compaction_frees_a_chunk_that_only_an_overridden_node_needs() {
    let fixture = Fixture::local_dir();
    let mut saved = blank();
    let first = change([(0, vec![1; 64 * PAGE])]);
    let few = change([(100, random_bytes(0, 63 * PAGE)), (200, vec![1; PAGE])]);
    for memory in [first, few, change([(200, vec![2; 64 * PAGE])]), zeros(100..163)] {
        saved = save(&fixture, &fixture.open(), &saved, [change([]), memory]).await.0;
    }
    assert!(collect(&fixture, &saved).await > 63 * PAGE_SIZE);
    assert!(collect(&fixture, &compact(&fixture, &saved).await).await < PAGE_SIZE);
}
