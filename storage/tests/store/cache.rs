//! Sharing fetches, prefetching, and the cache on disk.

use std::{fs, path::PathBuf, sync::Arc};

use coppice_storage::{CacheConfig, Image, ImageRef};
use futures::future::try_join_all;

use crate::fixture::{Fixture, PAGE, pages, random_bytes};
use crate::spy::{Fault, Spy};

fn cached(max_bytes: u64) -> Fixture {
    let mut fixture = Fixture::local_dir();
    fixture.config.cache = Some(CacheConfig { dir: fixture.path("cache"), max_bytes });
    fixture
}

fn restart(fixture: &Fixture, image: &ImageRef) -> (Image, Arc<Spy>) {
    let (store, spy) = fixture.open_spied();
    (store.image(image.clone(), fixture.keyring()), spy)
}

fn cache_files(fixture: &Fixture) -> Vec<PathBuf> {
    let paths = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths(fixture.path("cache")).flat_map(paths).collect()
}

#[tokio::test]
async fn readers_of_the_same_frames_share_one_request() {
    let fixture = Fixture::local_dir();
    let (image, spy) = restart(&fixture, &fixture.put(&random_bytes(0, 128 * PAGE)).await);
    try_join_all((0..20).map(|_| image.read_all())).await.unwrap();
    assert_eq!(spy.counts().gets, 2, "one for the node, and one for eight frames");
}

#[tokio::test]
async fn a_reader_who_gives_up_leaves_its_fetch_to_the_next() {
    let fixture = Fixture::local_dir();
    let (image, spy) = restart(&fixture, &fixture.put(b"shared").await);
    spy.inject(Fault::Hold, 1);
    tokio::select! {
        _ = image.read_all() => panic!("the store is holding its answer"),
        () = spy.wait_for(|counts| counts.faults == 1) => spy.heal(),
    }
    assert_eq!(image.read_all().await.unwrap(), "shared");
    assert_eq!(spy.counts().gets, 2, "one for the node, and one for the frame");
}

#[tokio::test]
async fn a_stuck_prefetch_does_not_hold_up_a_read() {
    let mut fixture = Fixture::local_dir();
    fixture.config.timeouts.first_read = fixture.config.timeouts.give_up;
    fixture.config.prefetch_requests = 8;
    let data = random_bytes(0, 640 * PAGE);
    let (image, spy) = restart(&fixture, &fixture.put(&data).await);
    image.data_ranges().await.unwrap();
    let every_other_frame: Vec<_> = (0..20).map(|nth| pages(nth * 32..nth * 32 + 1)).collect();

    spy.inject(Fault::Hold, 8);
    let read = async {
        spy.wait_for(|counts| counts.faults == 8).await;
        let before = spy.counts().gets;
        // The prefetch wants this frame too, but has not got to it.
        assert_eq!(image.read(pages(608..609).start, 1).await.unwrap()[0], data[608 * PAGE]);
        assert_eq!(spy.counts().gets, before + 1);
        spy.heal();
    };
    tokio::join!(image.prefetch(&every_other_frame), read).0.unwrap();
}

#[tokio::test]
async fn a_short_prefetch_does_not_wait_for_the_whole_of_a_long_one() {
    let mut fixture = Fixture::local_dir();
    fixture.config.prefetch_requests = 1;
    let (image, spy) = restart(&fixture, &fixture.put(&random_bytes(0, 2048 * PAGE)).await);
    image.data_ranges().await.unwrap();
    let every_other_frame: Vec<_> = (0..64).map(|nth| pages(nth * 32..nth * 32 + 1)).collect();
    let (long, short) = every_other_frame.split_at(63);
    let short = async { image.prefetch(short).await.map(|()| spy.counts().gets) };
    let ((), gets) = tokio::try_join!(image.prefetch(long), short).unwrap();
    assert!(gets < 32, "it ended after {gets} requests");
}

#[tokio::test]
async fn a_read_from_memory_alone_makes_no_request() {
    let fixture = Fixture::local_dir();
    let data = random_bytes(0, 32 * PAGE);
    let (image, spy) = restart(&fixture, &fixture.put(&data).await.grown(1 << 20));
    assert_eq!(image.try_read(0, 1), None);
    image.read(0, 1).await.unwrap();
    assert_eq!(image.try_read(5, 9000).unwrap(), data[5..9005]);
    assert_eq!(image.try_read(1 << 19, 3).unwrap(), [0; 3][..]);
    assert_eq!((image.try_read(0, 1 << 20), spy.counts().gets), (None, 2));
}

#[tokio::test]
async fn a_blocking_read_takes_one_intact_frame_from_the_disk_cache() {
    let fixture = cached(8 << 20);
    let data = random_bytes(0, 48 * PAGE);
    let reference = fixture.put(&data).await;
    fixture.cold(&reference).read(0, pages(0..32).end).await.unwrap();
    let (image, spy) = restart(&fixture, &reference);
    image.data_ranges().await.unwrap();
    assert_eq!(image.try_read_blocking(0, pages(0..32).end), None, "two frames");
    assert_eq!(image.try_read_blocking(pages(0..32).end, 1), None, "never fetched");
    assert_eq!(image.try_read_blocking(5, 9000).unwrap(), data[5..9005]);
    assert_eq!(image.try_read(0, 1).unwrap(), data[..1]);

    for file in cache_files(&fixture) {
        fs::write(file, random_bytes(1, 20 * PAGE)).unwrap();
    }
    assert_eq!((image.try_read_blocking(pages(0..16).end, 1), spy.counts().gets), (None, 0));
}

#[tokio::test]
async fn what_was_prefetched_is_read_after_a_restart_with_no_request() {
    let fixture = cached(8 << 20);
    let data = random_bytes(0, 300 * PAGE);
    let reference = fixture.put(&data).await;
    fixture.cold(&reference).prefetch(&[pages(200..9999), pages(0..250)]).await.unwrap();

    let (image, spy) = restart(&fixture, &reference);
    assert!(image.read_all().await.unwrap() == data);
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn neither_the_bucket_nor_the_cache_holds_plain_text() {
    let fixture = cached(8 << 20);
    let secret = random_bytes(0, PAGE);
    fixture.cold(&fixture.put(&secret).await).read_all().await.unwrap();
    let mut stored: Vec<_> =
        cache_files(&fixture).iter().map(|file| fs::read(file).unwrap()).collect();
    stored.push(fixture.chunk(&fixture.chunks().await[0]).await.into());
    assert_eq!(stored.len(), 3);
    assert!(!stored.concat().windows(16).any(|window| *window == secret[100..116]));
}

#[tokio::test]
async fn the_cache_keeps_within_its_limit_even_a_lowered_one() {
    let mut fixture = cached(1 << 20);
    let reference = fixture.put(&random_bytes(0, 1000 * PAGE)).await;
    let size = |fixture: &Fixture| {
        cache_files(fixture).iter().flat_map(fs::metadata).map(|it| it.len()).sum::<u64>()
    };
    fixture.cold(&reference).read_all().await.unwrap();
    assert!((800 << 10..=1 << 20).contains(&size(&fixture)), "{}", size(&fixture));

    fixture.config.cache.as_mut().unwrap().max_bytes = 200 << 10;
    fixture.open();
    while size(&fixture) > 200 << 10 {
        tokio::task::yield_now().await;
    }
    assert_ne!(size(&fixture), 0);
}

#[tokio::test]
async fn files_with_the_long_names_of_an_earlier_release_are_taken_over() {
    let fixture = cached(8 << 20);
    let reference = fixture.put(b"kept").await;
    fixture.cold(&reference).read_all().await.unwrap();
    let files = cache_files(&fixture);
    for file in &files {
        fs::rename(file, format!("{}{}", file.display(), "0".repeat(48))).unwrap();
    }
    let (image, spy) = restart(&fixture, &reference);
    while !files.iter().all(|file| file.exists()) {
        tokio::task::yield_now().await;
    }
    assert_eq!(image.read_all().await.unwrap(), "kept");
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn a_corrupt_cache_is_repaired_from_the_bucket() {
    let fixture = cached(8 << 20);
    let data = random_bytes(0, 100 * PAGE);
    let reference = fixture.put(&data).await;
    fixture.cold(&reference).read_all().await.unwrap();
    for (nth, file) in cache_files(&fixture).iter().enumerate() {
        let mut bytes = fs::read(file).unwrap();
        match nth % 3 {
            0 => bytes[10] ^= 1,
            1 => bytes.truncate(10),
            _ => continue,
        }
        fs::write(file, bytes).unwrap();
    }
    assert!(fixture.cold(&reference).read_all().await.unwrap() == data);

    let (image, spy) = restart(&fixture, &reference);
    assert!(image.read_all().await.unwrap() == data);
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_only_costs_speed() {
    let fixture = cached(8 << 20);
    fs::write(fixture.path("cache"), "a file where the folder should be").unwrap();
    let data = random_bytes(0, 100 * PAGE);
    assert!(fixture.cold(&fixture.put(&data).await).read_all().await.unwrap() == data);
}

fn with_upload_cache(max_bytes: u64) -> Fixture {
    let mut fixture = Fixture::local_dir();
    fixture.config.upload_cache = Some(CacheConfig { dir: fixture.path("cache"), max_bytes });
    fixture
}

#[tokio::test]
async fn what_one_process_has_sent_another_reads_with_no_request() {
    let (fixture, data) = (with_upload_cache(16 << 20), random_bytes(0, 1500 * PAGE));
    let (reader, spy) = fixture.open_spied();
    let image = reader.image(fixture.put(&data).await, fixture.keyring());
    assert_eq!(image.read_all().await.unwrap(), data);
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn a_damaged_or_evicted_upload_is_read_from_the_bucket() {
    let (fixture, data) = (with_upload_cache(5 << 20), random_bytes(0, 2500 * PAGE));
    let reference = fixture.put(&data).await;
    let kept = cache_files(&fixture);
    assert!(kept.iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 5 << 20);
    assert_eq!(fixture.cold(&reference).read_all().await.unwrap(), data);
    for file in kept {
        fs::write(&file, random_bytes(1, fs::read(&file).unwrap().len() / 2)).unwrap();
    }
    assert_eq!(fixture.cold(&reference).read_all().await.unwrap(), data);
}
