//! A chunk that is not as it was written gives an error that names it, and never a wrong byte.

use coppice_storage::{Damage, Error, ImageRef, ObjectName, Store, Verified};

use crate::bed::{Bed, PAGE, change, noise};

on_each_backend!(
    a_missing_chunk_is_named,
    a_short_chunk_is_named,
    an_altered_chunk_is_named,
    a_chunk_cannot_stand_in_for_another,
    verifying_looks_past_the_caches,
);

/// An image whose root is in a chunk of its own, and the chunk that holds its first pages.
async fn victim(bed: &Bed) -> (ImageRef, ObjectName) {
    let parent = bed.put(&noise(1, 40 * PAGE)).await;
    let [chunk] = bed.chunks().await.try_into().unwrap();
    (bed.snapshot(&parent, change([(39, vec![1; PAGE])])).await.0, chunk)
}

async fn assert_damaged(bed: &Bed, image: &ImageRef, chunk: &ObjectName, expected: Damage) {
    let errors = [
        bed.cold(image).read_all().await.unwrap_err(),
        verify(bed, &bed.open(), image, &mut Verified::default()).await.unwrap_err(),
    ];
    for error in errors {
        assert!(!error.is_transient() && error.to_string().contains(&chunk.to_string()), "{error}");
        assert!(matches!(error, Error::Damaged { damage, .. } if damage == expected), "{error}");
    }
}

async fn verify(
    bed: &Bed,
    store: &Store,
    image: &ImageRef,
    memo: &mut Verified,
) -> Result<(), Error> {
    store.verify(image, &bed.keyring(), memo).await
}

async fn a_missing_chunk_is_named(bed: Bed) {
    let (image, chunk) = victim(&bed).await;
    bed.open().delete(std::slice::from_ref(&chunk)).await.unwrap();
    assert_damaged(&bed, &image, &chunk, Damage::Missing).await;
}

async fn a_short_chunk_is_named(bed: Bed) {
    let (image, chunk) = victim(&bed).await;
    let whole = bed.chunk(&chunk).await;
    for len in [100_000, 4, 0] {
        bed.replace(&chunk, whole.slice(..len)).await;
        assert_damaged(&bed, &image, &chunk, Damage::Short).await;
    }
}

async fn an_altered_chunk_is_named(bed: Bed) {
    let (image, chunk) = victim(&bed).await;
    let whole = bed.chunk(&chunk).await;
    for at in [8, 65_560, 100_000] {
        let mut altered = whole.to_vec();
        altered[at] ^= 1;
        bed.replace(&chunk, altered).await;
        assert_damaged(&bed, &image, &chunk, Damage::Altered).await;
    }
}

async fn a_chunk_cannot_stand_in_for_another(bed: Bed) {
    let (image, chunk) = victim(&bed).await;
    bed.put(&noise(2, 40 * PAGE)).await;
    let mut chunks = bed.chunks().await.into_iter();
    let twin = chunks.find(|name| name.upload_id() == "blob" && *name != chunk).unwrap();
    bed.replace(&chunk, bed.chunk(&twin).await).await;
    assert_damaged(&bed, &image, &chunk, Damage::Altered).await;
}

async fn verifying_looks_past_the_caches(bed: Bed) {
    let (image, chunk) = victim(&bed).await;
    let store = bed.open();
    store.image(image.clone(), bed.keyring()).read_all().await.unwrap();
    let whole = bed.chunk(&chunk).await;
    bed.replace(&chunk, vec![0; whole.len()]).await;

    // The sound root of a damaged image must not be remembered as sound.
    let mut memo = Verified::default();
    for _ in 0..2 {
        verify(&bed, &store, &image, &mut memo).await.unwrap_err();
    }
    bed.replace(&chunk, whole).await;
    verify(&bed, &store, &image, &mut memo).await.unwrap();
}
