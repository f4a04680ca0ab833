//! `tests/sample-v1` was written by the first release, and every later build must open it.
//!
//! Never write it again, or change what is expected of it. A new version gets a sample of its own.

use std::{fs, path::PathBuf};

use coppice_storage::{ClusterKey, ImageRef, Keyring, PAGE_SIZE, Store, StoreConfig, Verified};

use crate::fixture::{PAGE, pages, random_bytes};

const CLUSTER_KEY: ClusterKey = ClusterKey::from_bytes(*b"the sample's key is not a secret");

fn path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/sample-v1", name].iter().collect()
}

fn open() -> (Store, Keyring) {
    let url = url::Url::from_file_path(path("store")).unwrap();
    let key = |name| CLUSTER_KEY.unwrap(&fs::read(path(name)).unwrap()).unwrap();
    let keyring = Keyring::from_iter([key("platform.wrapped"), key("tenant.wrapped")]);
    (Store::open(StoreConfig::new(url)).unwrap(), keyring)
}

fn reference(name: &str) -> ImageRef {
    ImageRef::from_bytes(&fs::read(path(name)).unwrap()).unwrap()
}

/// Pages that compress well, each different.
fn text(word: &str, pages: std::ops::Range<u64>) -> Vec<u8> {
    pages.flat_map(|page| format!("{word:>8}{page:>8}").repeat(PAGE / 16).into_bytes()).collect()
}

#[tokio::test]
async fn the_first_releases_images_read_the_same() {
    let (store, keyring) = open();
    let image = |name| store.image(reference(name), keyring.clone());

    assert!(image("raw.ref").read_all().await.unwrap() == random_bytes(1, 2 * PAGE));
    assert_eq!(image("short.ref").read_all().await.unwrap(), "not a whole page");
    assert_eq!(reference("zeros.ref"), ImageRef::zeros(12_345));

    // Two leaves under one root, with the platform's key.
    let mut expected = text("template", 0..1100);
    assert!(image("template.ref").read_all().await.unwrap() == expected);

    // The template grown to 1 GiB and changed under the tenant's key. Its root hides some of the
    // template's pages with data and with zeros, and has a child two levels down.
    let sandbox = image("sandbox.ref");
    expected[5 * PAGE..6 * PAGE].copy_from_slice(&text("sandbox", 5..6));
    expected[1020 * PAGE..1030 * PAGE].fill(0);
    assert_eq!(sandbox.len(), 1 << 30);
    let ranges = [pages(0..1020), pages(1030..1100), pages(200_000..200_070)];
    assert_eq!(sandbox.data_ranges().await.unwrap(), ranges);
    assert!(sandbox.read(0, 1100 * PAGE_SIZE).await.unwrap() == expected);
    let far = sandbox.read(200_000 * PAGE_SIZE, 70 * PAGE_SIZE).await.unwrap();
    assert!(far == text("sandbox", 200_000..200_070));
}

#[tokio::test]
async fn the_first_releases_store_is_whole_and_claimed() {
    let (store, keyring) = open();
    let roots = ["raw.ref", "short.ref", "sandbox.ref"].map(reference);
    for root in &roots {
        store.verify(root, &keyring, &mut Verified::default()).await.unwrap();
    }
    let objects = store.objects().await.unwrap().into_iter().map(|object| object.name);
    assert_eq!(store.reachable(&roots, &keyring).await.unwrap(), objects.collect());
    let refusal = store.claim("another").await.unwrap_err().to_string();
    assert!(refusal.contains("belongs to cluster sample"), "{refusal}");
}
