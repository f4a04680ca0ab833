//! Claiming, listing, collecting and compacting.

use std::{fs, slice};

use coppice_storage::{DataKey, Error, ImageRef, Keyring, PAGE_SIZE, Verified};
use object_store::ObjectStoreExt;

use crate::bed::{Bed, PAGE, change, noise};

on_each_backend!(
    a_store_belongs_to_one_cluster,
    a_retry_under_the_same_id_reuses_no_name,
    deleting_twice_is_harmless_and_strangers_are_left_alone,
    an_unreadable_node_fails_the_walk,
    compaction_gathers_scattered_pages_and_frees_their_chunks,
);

async fn a_store_belongs_to_one_cluster(bed: Bed) {
    let store = bed.open();
    let (winner, loser) = match tokio::join!(store.claim("oak"), store.claim("ash")) {
        (Ok(()), Err(Error::OtherCluster { .. })) => ("oak", "ash"),
        (Err(Error::OtherCluster { .. }), Ok(())) => ("ash", "oak"),
        outcomes => panic!("{outcomes:?}"),
    };
    bed.open().claim(winner).await.unwrap();
    let refusal = bed.open().claim(loser).await.unwrap_err().to_string();
    assert!(refusal.contains(&format!("belongs to cluster {winner}")), "{refusal}");
    assert_eq!(bed.chunks().await, []);
}

async fn a_retry_under_the_same_id_reuses_no_name(bed: Bed) {
    assert_ne!(bed.put(b"same").await, bed.put(b"same").await);
    let [first, second] = bed.chunks().await.try_into().unwrap();
    assert_eq!((first.upload_id(), second.upload_id()), ("blob", "blob"));
    assert_ne!(bed.chunk(&first).await, bed.chunk(&second).await);
}

async fn deleting_twice_is_harmless_and_strangers_are_left_alone(bed: Bed) {
    let stranger = "chunks/blob/notes.txt".into();
    bed.objects.put(&stranger, "mine".into()).await.unwrap();
    bed.put(b"garbage").await;
    let chunks = bed.chunks().await;
    assert_eq!(chunks.len(), 1);
    bed.open().delete(&chunks).await.unwrap();
    bed.open().delete(&chunks).await.unwrap();
    assert_eq!(bed.chunks().await, []);
    bed.objects.head(&stranger).await.unwrap();
}

async fn an_unreadable_node_fails_the_walk(bed: Bed) {
    let parent = bed.put(&vec![1; 2000 * PAGE]).await;
    let parents_chunks = bed.chunks().await;
    let (child, _) = bed.snapshot(&parent, change([(0, vec![2; PAGE])])).await;
    let walk = async |keyring| bed.open().reachable(slice::from_ref(&child), &keyring).await;
    assert_eq!(walk(bed.keyring()).await.unwrap().len(), 2);
    assert!(matches!(walk(Keyring::default()).await, Err(Error::MissingKey(_))));
    bed.open().delete(&parents_chunks).await.unwrap();
    assert!(matches!(walk(bed.keyring()).await, Err(Error::Damaged { .. })));
}

async fn compaction_gathers_scattered_pages_and_frees_their_chunks(bed: Bed) {
    let mut image = bed.put(&noise(0, 1024 * PAGE)).await;
    assert_eq!(bed.cold(&image).fragmentation().await.unwrap().fragmented_bytes, 0);
    for round in 1..6 {
        let pages = (round..1024).step_by(8).map(|page| (page, noise(page, PAGE)));
        image = bed.snapshot(&image, change(pages)).await.0;
    }
    assert!(bed.cold(&image).fragmentation().await.unwrap().is_worth_compacting());

    let upload = bed.open().upload("compact", bed.key.clone(), Keyring::default());
    let compacted = upload.compact(&image).await.unwrap();
    assert_eq!(upload.compact(&compacted).await.unwrap(), compacted);
    upload.finish().await.unwrap();

    let (before, after) = (bed.cold(&image), bed.cold(&compacted));
    assert!(after.read_all().await.unwrap() == before.read_all().await.unwrap());
    assert_eq!(after.fragmentation().await.unwrap().frames, 64);
    let needed = bed.open().reachable(&[compacted], &bed.keyring()).await.unwrap();
    assert!(needed.iter().all(|name| name.upload_id() == "compact"), "{needed:?}");
}

#[tokio::test]
async fn compaction_empties_a_chunk_that_is_mostly_dead() {
    let bed = Bed::folder();
    let image = bed.put(&noise(0, 512 * PAGE)).await;
    let (image, _) = bed.snapshot(&image, change([(16, noise(1, 496 * PAGE))])).await;
    let upload = bed.open().upload("compact", bed.key.clone(), Keyring::default());
    let compacted = upload.compact(&image).await.unwrap();
    assert!(upload.finish().await.unwrap().uploaded_bytes < 17 * PAGE_SIZE);
    let needed = bed.open().reachable(&[compacted], &bed.keyring()).await.unwrap();
    assert!(needed.iter().all(|name| name.upload_id() != "blob"), "{needed:?}");
}

#[tokio::test]
async fn compaction_leaves_a_templates_frames_alone() {
    let bed = Bed::folder();
    let mut image = bed.put(&noise(0, 256 * PAGE)).await;
    let upload = bed.open().upload("tenant", DataKey::generate(), bed.keyring());
    for page in 0..10 {
        image = upload.write(&image, vec![change([(page, noise(page, PAGE))])]).await.unwrap();
    }
    assert_ne!(upload.compact(&image).await.unwrap(), image);
    // Ten pages, twice, and some nodes.
    assert!(upload.finish().await.unwrap().uploaded_bytes < 22 * PAGE_SIZE);
}

#[tokio::test]
async fn what_images_share_is_read_once() {
    let bed = Bed::folder();
    let parent = bed.put(&noise(0, 2000 * PAGE)).await;
    let (child, _) = bed.snapshot(&parent, change([(0, vec![2; PAGE])])).await;
    let (store, spy) = bed.open_spied();
    let mut verified = Verified::default();
    for image in [&parent, &child, &parent, &ImageRef::zeros(1)] {
        store.verify(image, &bed.keyring(), &mut verified).await.unwrap();
    }
    let stored: u64 = store.objects().await.unwrap().iter().map(|object| object.size - 8).sum();
    assert_eq!((spy.counts().got_bytes, verified.bytes()), (stored, stored));
}

#[tokio::test]
async fn a_file_that_a_killed_writer_left_is_collected() {
    let bed = Bed::folder();
    bed.put(b"half written").await;
    let chunks = bed.chunks().await;
    let path = |suffix| bed.path(&format!("store/chunks/{}{suffix}", chunks[0]));
    fs::rename(path(""), path("#1")).unwrap();
    assert_eq!(bed.chunks().await, chunks);
    bed.open().delete(&chunks).await.unwrap();
    assert_eq!(fs::read_dir(bed.path("store/chunks")).unwrap().count(), 0);
}
