//! Sharing fetches, prefetching, and the cache on disk.

use std::{fs, path::PathBuf, sync::Arc};

use coppice_storage::{CacheConfig, Image, ImageRef};
use futures::future::try_join_all;

use crate::bed::{Bed, PAGE, noise, pages};
use crate::spy::{Fault, Spy};

fn cached(max_bytes: u64) -> Bed {
    let mut bed = Bed::folder();
    bed.config.cache = Some(CacheConfig { dir: bed.path("cache"), max_bytes });
    bed
}

fn restart(bed: &Bed, image: &ImageRef) -> (Image, Arc<Spy>) {
    let (store, spy) = bed.open_spied();
    (store.image(image.clone(), bed.keyring()), spy)
}

fn cache_files(bed: &Bed) -> Vec<PathBuf> {
    let paths = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths(bed.path("cache")).flat_map(paths).collect()
}

#[tokio::test]
async fn readers_of_the_same_frames_share_one_request() {
    let bed = Bed::folder();
    let (image, spy) = restart(&bed, &bed.put(&noise(0, 128 * PAGE)).await);
    try_join_all((0..20).map(|_| image.read_all())).await.unwrap();
    assert_eq!(spy.counts().gets, 2, "one for the node, and one for eight frames");
}

#[tokio::test]
async fn a_reader_who_gives_up_leaves_its_fetch_to_the_next() {
    let bed = Bed::folder();
    let (image, spy) = restart(&bed, &bed.put(b"shared").await);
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
    let mut bed = Bed::folder();
    bed.config.timeouts.first_read = bed.config.timeouts.give_up;
    let data = noise(0, 640 * PAGE);
    let (image, spy) = restart(&bed, &bed.put(&data).await);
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
async fn what_was_prefetched_is_read_after_a_restart_with_no_request() {
    let bed = cached(8 << 20);
    let data = noise(0, 300 * PAGE);
    let reference = bed.put(&data).await;
    bed.cold(&reference).prefetch(&[pages(200..9999), pages(0..250)]).await.unwrap();

    let (image, spy) = restart(&bed, &reference);
    assert!(image.read_all().await.unwrap() == data);
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn neither_the_bucket_nor_the_cache_holds_plain_text() {
    let bed = cached(8 << 20);
    let secret = noise(0, PAGE);
    bed.cold(&bed.put(&secret).await).read_all().await.unwrap();
    let mut stored: Vec<_> = cache_files(&bed).iter().map(|file| fs::read(file).unwrap()).collect();
    stored.push(bed.chunk(&bed.chunks().await[0]).await.into());
    assert_eq!(stored.len(), 3);
    assert!(!stored.concat().windows(16).any(|window| *window == secret[100..116]));
}

#[tokio::test]
async fn the_cache_keeps_within_its_limit_even_a_lowered_one() {
    let mut bed = cached(1 << 20);
    let reference = bed.put(&noise(0, 1000 * PAGE)).await;
    let size =
        |bed: &Bed| cache_files(bed).iter().map(|f| f.metadata().unwrap().len()).sum::<u64>();
    bed.cold(&reference).read_all().await.unwrap();
    assert!((800 << 10..=1 << 20).contains(&size(&bed)), "{}", size(&bed));

    bed.config.cache.as_mut().unwrap().max_bytes = 200 << 10;
    bed.open();
    assert!((1..=200 << 10).contains(&size(&bed)), "{}", size(&bed));
}

#[tokio::test]
async fn a_corrupt_cache_is_mended_from_the_bucket() {
    let bed = cached(8 << 20);
    let data = noise(0, 100 * PAGE);
    let reference = bed.put(&data).await;
    bed.cold(&reference).read_all().await.unwrap();
    for (nth, file) in cache_files(&bed).iter().enumerate() {
        let mut bytes = fs::read(file).unwrap();
        match nth % 3 {
            0 => bytes[10] ^= 1,
            1 => bytes.truncate(10),
            _ => continue,
        }
        fs::write(file, bytes).unwrap();
    }
    assert!(bed.cold(&reference).read_all().await.unwrap() == data);

    let (image, spy) = restart(&bed, &reference);
    assert!(image.read_all().await.unwrap() == data);
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_only_costs_speed() {
    let bed = cached(8 << 20);
    fs::write(bed.path("cache"), "a file where the folder should be").unwrap();
    let data = noise(0, 100 * PAGE);
    assert!(bed.cold(&bed.put(&data).await).read_all().await.unwrap() == data);
}

fn keeping_what_is_sent(max_bytes: u64) -> Bed {
    let mut bed = Bed::folder();
    bed.config.sent = Some(CacheConfig { dir: bed.path("cache"), max_bytes });
    bed
}

#[tokio::test]
async fn what_one_process_has_sent_another_reads_with_no_request() {
    let (bed, data) = (keeping_what_is_sent(16 << 20), noise(0, 1500 * PAGE));
    let (reader, spy) = bed.open_spied();
    let image = reader.image(bed.put(&data).await, bed.keyring());
    assert_eq!(image.read_all().await.unwrap(), data);
    assert_eq!(spy.counts().gets, 0);
}

#[tokio::test]
async fn a_sent_copy_that_is_damaged_or_pushed_out_gives_way_to_the_bucket() {
    let (bed, data) = (keeping_what_is_sent(5 << 20), noise(0, 2500 * PAGE));
    let reference = bed.put(&data).await;
    let kept = cache_files(&bed);
    assert!(kept.iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 5 << 20);
    assert_eq!(bed.cold(&reference).read_all().await.unwrap(), data);
    for file in kept {
        fs::write(&file, noise(1, fs::read(&file).unwrap().len() / 2)).unwrap();
    }
    assert_eq!(bed.cold(&reference).read_all().await.unwrap(), data);
}
