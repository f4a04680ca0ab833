//! A chunk that is not as it was written gives an error that names it, and never a wrong byte.

use coppice_storage::{Damage, Error, ImageRef, ObjectName, Store, Verified};

use crate::fixture::{Fixture, PAGE, change, random_bytes};

on_each_backend!(
    a_missing_chunk_is_named,
    a_short_chunk_is_named,
    an_altered_chunk_is_named,
    a_chunk_cannot_stand_in_for_another,
    verifying_bypasses_the_caches,
);

/// An image whose root is in a chunk of its own, and the chunk that holds its first pages.
async fn damageable_image(fixture: &Fixture) -> (ImageRef, ObjectName) {
    let parent = fixture.put(&random_bytes(1, 40 * PAGE)).await;
    let [chunk] = fixture.chunks().await.try_into().unwrap();
    (fixture.snapshot(&parent, change([(39, vec![1; PAGE])])).await.0, chunk)
}

async fn assert_damaged(fixture: &Fixture, image: &ImageRef, chunk: &ObjectName, expected: Damage) {
    let errors = [
        fixture.cold(image).read_all().await.unwrap_err(),
        verify(fixture, &fixture.open(), image, &mut Verified::default()).await.unwrap_err(),
    ];
    for error in errors {
        assert!(!error.is_transient() && error.to_string().contains(&chunk.to_string()), "{error}");
        assert!(matches!(error, Error::Damaged { damage, .. } if damage == expected), "{error}");
    }
}

async fn verify(
    fixture: &Fixture,
    store: &Store,
    image: &ImageRef,
    memo: &mut Verified,
) -> Result<(), Error> {
    store.verify(image, &fixture.keyring(), memo).await
}

async fn a_missing_chunk_is_named(fixture: Fixture) {
    let (image, chunk) = damageable_image(&fixture).await;
    fixture.open().delete(std::slice::from_ref(&chunk)).await.unwrap();
    assert_damaged(&fixture, &image, &chunk, Damage::Missing).await;
}

async fn a_short_chunk_is_named(fixture: Fixture) {
    let (image, chunk) = damageable_image(&fixture).await;
    let whole = fixture.chunk(&chunk).await;
    for len in [100_000, 4, 0] {
        fixture.replace(&chunk, whole.slice(..len)).await;
        assert_damaged(&fixture, &image, &chunk, Damage::Short).await;
    }
}

async fn an_altered_chunk_is_named(fixture: Fixture) {
    let (image, chunk) = damageable_image(&fixture).await;
    let whole = fixture.chunk(&chunk).await;
    for at in [8, 65_560, 100_000] {
        let mut altered = whole.to_vec();
        altered[at] ^= 1;
        fixture.replace(&chunk, altered).await;
        assert_damaged(&fixture, &image, &chunk, Damage::Altered).await;
    }
}

async fn a_chunk_cannot_stand_in_for_another(fixture: Fixture) {
    let (image, chunk) = damageable_image(&fixture).await;
    fixture.put(&random_bytes(2, 40 * PAGE)).await;
    let mut chunks = fixture.chunks().await.into_iter();
    let twin = chunks.find(|name| name.upload_id() == "blob" && *name != chunk).unwrap();
    fixture.replace(&chunk, fixture.chunk(&twin).await).await;
    assert_damaged(&fixture, &image, &chunk, Damage::Altered).await;
}

async fn verifying_bypasses_the_caches(fixture: Fixture) {
    let (image, chunk) = damageable_image(&fixture).await;
    let store = fixture.open();
    store.image(image.clone(), fixture.keyring()).read_all().await.unwrap();
    let whole = fixture.chunk(&chunk).await;
    fixture.replace(&chunk, vec![0; whole.len()]).await;

    // The intact root of a damaged image must not be recorded as verified.
    let mut memo = Verified::default();
    for _ in 0..2 {
        verify(&fixture, &store, &image, &mut memo).await.unwrap_err();
    }
    fixture.replace(&chunk, whole).await;
    verify(&fixture, &store, &image, &mut memo).await.unwrap();
}
