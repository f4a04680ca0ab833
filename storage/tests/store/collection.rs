//! Claiming, listing, collecting and compacting.

use std::{fs, slice};

use coppice_storage::{DataKey, Error, ImageRef, Keyring, PAGE_SIZE, Verified};
use object_store::ObjectStoreExt;

use crate::fixture::{Fixture, PAGE, change, random_bytes};

on_each_backend!(
    a_store_belongs_to_one_cluster,
    a_retry_under_the_same_id_reuses_no_name,
    deleting_twice_is_harmless_and_foreign_objects_are_kept,
    an_unreadable_node_fails_the_walk,
    compaction_gathers_scattered_pages_and_frees_their_chunks,
);

async fn a_store_belongs_to_one_cluster(fixture: Fixture) {
    let store = fixture.open();
    let (winner, loser) = match tokio::join!(store.claim("oak"), store.claim("ash")) {
        (Ok(()), Err(Error::OtherCluster { .. })) => ("oak", "ash"),
        (Err(Error::OtherCluster { .. }), Ok(())) => ("ash", "oak"),
        outcomes => panic!("{outcomes:?}"),
    };
    fixture.open().claim(winner).await.unwrap();
    let refusal = fixture.open().claim(loser).await.unwrap_err().to_string();
    assert!(refusal.contains(&format!("belongs to cluster {winner}")), "{refusal}");
    assert_eq!(fixture.chunks().await, []);
}

async fn a_retry_under_the_same_id_reuses_no_name(fixture: Fixture) {
    assert_ne!(fixture.put(b"same").await, fixture.put(b"same").await);
    let [first, second] = fixture.chunks().await.try_into().unwrap();
    assert_eq!((first.upload_id(), second.upload_id()), ("blob", "blob"));
    assert_ne!(fixture.chunk(&first).await, fixture.chunk(&second).await);
}

async fn deleting_twice_is_harmless_and_foreign_objects_are_kept(fixture: Fixture) {
    let foreign_object = "chunks/blob/notes.txt".into();
    fixture.objects.put(&foreign_object, "mine".into()).await.unwrap();
    fixture.put(b"garbage").await;
    let chunks = fixture.chunks().await;
    assert_eq!(chunks.len(), 1);
    fixture.open().delete(&chunks).await.unwrap();
    fixture.open().delete(&chunks).await.unwrap();
    assert_eq!(fixture.chunks().await, []);
    fixture.objects.head(&foreign_object).await.unwrap();
}

async fn an_unreadable_node_fails_the_walk(fixture: Fixture) {
    let parent = fixture.put(&vec![1; 2000 * PAGE]).await;
    let parents_chunks = fixture.chunks().await;
    let (child, _) = fixture.snapshot(&parent, change([(0, vec![2; PAGE])])).await;
    let walk = async |keyring| fixture.open().reachable(slice::from_ref(&child), &keyring).await;
    assert_eq!(walk(fixture.keyring()).await.unwrap().len(), 2);
    assert!(matches!(walk(Keyring::default()).await, Err(Error::MissingKey(_))));
    fixture.open().delete(&parents_chunks).await.unwrap();
    assert!(matches!(walk(fixture.keyring()).await, Err(Error::Damaged { .. })));
}

async fn compaction_gathers_scattered_pages_and_frees_their_chunks(fixture: Fixture) {
    let mut image = fixture.put(&random_bytes(0, 1024 * PAGE)).await;
    assert_eq!(fixture.cold(&image).fragmentation().await.unwrap().fragmented_bytes, 0);
    for round in 1..6 {
        let pages = (round..1024).step_by(8).map(|page| (page, random_bytes(page, PAGE)));
        image = fixture.snapshot(&image, change(pages)).await.0;
    }
    assert!(fixture.cold(&image).fragmentation().await.unwrap().is_worth_compacting());

    let upload = fixture.open().upload("compact", fixture.key.clone(), Keyring::default());
    let compacted = upload.compact(&image).await.unwrap();
    assert_eq!(upload.compact(&compacted).await.unwrap(), compacted);
    upload.finish().await.unwrap();

    let (before, after) = (fixture.cold(&image), fixture.cold(&compacted));
    assert!(after.read_all().await.unwrap() == before.read_all().await.unwrap());
    assert_eq!(after.fragmentation().await.unwrap().frames, 64);
    let needed = fixture.open().reachable(&[compacted], &fixture.keyring()).await.unwrap();
    assert!(needed.iter().all(|name| name.upload_id() == "compact"), "{needed:?}");
}

#[tokio::test]
async fn compaction_empties_a_chunk_that_is_mostly_dead() {
    let fixture = Fixture::local_dir();
    let image = fixture.put(&random_bytes(0, 512 * PAGE)).await;
    let (image, _) = fixture.snapshot(&image, change([(16, random_bytes(1, 496 * PAGE))])).await;
    let upload = fixture.open().upload("compact", fixture.key.clone(), Keyring::default());
    let compacted = upload.compact(&image).await.unwrap();
    assert!(upload.finish().await.unwrap().uploaded_bytes < 17 * PAGE_SIZE);
    let needed = fixture.open().reachable(&[compacted], &fixture.keyring()).await.unwrap();
    assert!(needed.iter().all(|name| name.upload_id() != "blob"), "{needed:?}");
}

#[tokio::test]
async fn compaction_leaves_a_templates_frames_alone() {
    let fixture = Fixture::local_dir();
    let mut image = fixture.put(&random_bytes(0, 256 * PAGE)).await;
    let upload = fixture.open().upload("tenant", DataKey::generate(), fixture.keyring());
    for page in 0..10 {
        image =
            upload.write(&image, vec![change([(page, random_bytes(page, PAGE))])]).await.unwrap();
    }
    assert_ne!(upload.compact(&image).await.unwrap(), image);
    // Ten pages, twice, and some nodes.
    assert!(upload.finish().await.unwrap().uploaded_bytes < 22 * PAGE_SIZE);
}

#[tokio::test]
async fn what_images_share_is_read_once() {
    let fixture = Fixture::local_dir();
    let parent = fixture.put(&random_bytes(0, 2000 * PAGE)).await;
    let (child, _) = fixture.snapshot(&parent, change([(0, vec![2; PAGE])])).await;
    let (store, spy) = fixture.open_spied();
    let mut verified = Verified::default();
    for image in [&parent, &child, &parent, &ImageRef::zeros(1)] {
        store.verify(image, &fixture.keyring(), &mut verified).await.unwrap();
    }
    let stored: u64 = store.objects().await.unwrap().iter().map(|object| object.size - 8).sum();
    assert_eq!((spy.counts().got_bytes, verified.bytes()), (stored, stored));
}

#[tokio::test]
async fn a_file_that_a_killed_writer_left_is_collected() {
    let fixture = Fixture::local_dir();
    fixture.put(b"half written").await;
    let chunks = fixture.chunks().await;
    let path = |suffix| fixture.path(&format!("store/chunks/{}{suffix}", chunks[0]));
    fs::rename(path(""), path("#1")).unwrap();
    assert_eq!(fixture.chunks().await, chunks);
    fixture.open().delete(&chunks).await.unwrap();
    assert_eq!(fs::read_dir(fixture.path("store/chunks")).unwrap().count(), 0);
}
