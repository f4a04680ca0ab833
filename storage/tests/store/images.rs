//! Writing and reading, at the edges.

use std::os::unix::fs::FileExt;

use coppice_storage::{
    Change, DataKey, Error, ImageRef, Keyring, MAX_IMAGE_LEN, PAGE_SIZE, Store, StoreConfig,
    data_ranges,
};

use crate::fixture::{Fixture, PAGE, change, pages, random_bytes, s3_config};

on_each_backend!(a_blob_of_any_length_reads_back, a_tenant_builds_on_a_template_under_its_own_key);

async fn a_blob_of_any_length_reads_back(fixture: Fixture) {
    for len in [0, 1, PAGE - 1, PAGE, 16 * PAGE + 1, (5 << 20) + 7] {
        let blob = random_bytes(1, len);
        assert!(
            fixture.cold(&fixture.put(&blob).await).read_all().await.unwrap() == blob,
            "{len} bytes"
        );
    }
}

#[tokio::test]
async fn a_blob_that_comes_in_pieces_reads_back() {
    let fixture = Fixture::local_dir();
    let blob =
        [random_bytes(1, 5 << 20), vec![0; 5 << 20], random_bytes(2, (3 << 20) + 7)].concat();
    for piece in [60_001, 4 << 20, blob.len()] {
        let upload = fixture.open().upload("pieces", fixture.key.clone(), fixture.keyring());
        let mut appender = upload.appender();
        for bytes in blob.chunks(piece) {
            appender.append(bytes).await.unwrap();
        }
        let image = appender.finish().await.unwrap();
        upload.finish().await.unwrap();
        assert!(fixture.cold(&image).read_all().await.unwrap() == blob, "{piece} bytes at a time");
    }
}

async fn a_tenant_builds_on_a_template_under_its_own_key(fixture: Fixture) {
    let template = fixture.put(&[1; 100 * PAGE]).await;
    let (store, tenant) = (fixture.open(), DataKey::generate());
    let upload = store.upload("tenant", tenant.clone(), fixture.keyring());
    let image = upload.write(&template, vec![change([(0, vec![2; PAGE])])]).await.unwrap();
    upload.finish().await.unwrap();

    let read = async |keys: &[&DataKey]| {
        store.image(image.clone(), keys.iter().copied().cloned().collect()).read(4095, 2).await
    };
    assert_eq!(read(&[&tenant, &fixture.key]).await.unwrap(), [2, 1][..]);
    // All of it is now in memory, and still needs both keys.
    assert!(matches!(read(&[&tenant]).await, Err(Error::MissingKey(id)) if id == fixture.key.id()));
    assert!(matches!(read(&[&fixture.key]).await, Err(Error::MissingKey(id)) if id == tenant.id()));
    let forged = DataKey::from_parts(tenant.id(), [0; 32]);
    assert!(matches!(read(&[&forged, &fixture.key]).await, Err(Error::Damaged { .. })));
}

#[tokio::test]
async fn a_read_stops_at_the_end_of_the_image() {
    let fixture = Fixture::local_dir();
    let image = fixture.cold(&fixture.put(b"hello").await);
    assert_eq!(image.read(3, u64::MAX).await.unwrap(), "lo");
    assert_eq!(image.read(u64::MAX, 10).await.unwrap(), "");
    assert_eq!(image.data_ranges().await.unwrap(), Vec::from_iter(Some(0..5)));
}

#[tokio::test]
async fn a_grown_image_has_a_tail_of_zeros() {
    let fixture = Fixture::local_dir();
    let mut longer_file = change([(0, vec![7; PAGE])]);
    longer_file.ranges[0].end = 3;
    let (image, _) = fixture.snapshot(&ImageRef::zeros(3), longer_file).await;
    let grown = fixture.cold(&image.grown(MAX_IMAGE_LEN));
    assert_eq!(grown.read(0, 5).await.unwrap(), [7, 7, 7, 0, 0][..]);
    assert_eq!(grown.read(MAX_IMAGE_LEN - 2, 5).await.unwrap(), [0, 0][..]);
    assert!(matches!(grown.read_all().await, Err(Error::Invalid { .. })));
}

#[tokio::test]
async fn an_upload_can_build_on_its_own_images() {
    let fixture = Fixture::local_dir();
    let upload = fixture.open().upload("chain", fixture.key.clone(), Keyring::default());
    let first = upload.write_bytes(&[1; 2 * PAGE]).await.unwrap();
    let second = upload.write(&first, vec![change([(1, vec![2; PAGE])])]).await.unwrap();
    upload.finish().await.unwrap();
    assert_eq!(fixture.cold(&second).read(4095, 2).await.unwrap(), [1, 2][..]);
}

#[tokio::test]
async fn a_bad_change_is_refused_with_its_cause() {
    let fixture = Fixture::local_dir();
    let file = change([(0, vec![1; PAGE])]).file.unwrap();
    for (upload_id, len, range, cause) in [
        ("up", 8192, 1..4096, "whole pages"),
        ("up", 8192, 0..100, "whole pages"),
        ("up", 8192, pages(2..3), "not within the image"),
        ("up", 8192, pages(0..2), "cannot read the changed pages"),
        ("up", MAX_IMAGE_LEN + 1, pages(0..1), "64 TiB"),
        ("../up", 8192, pages(0..1), "upload id"),
        ("", 8192, pages(0..1), "upload id"),
    ] {
        let upload = fixture.open().upload(upload_id, fixture.key.clone(), Keyring::default());
        let change = Change { file: Some(file.clone()), ranges: vec![range] };
        let error = upload.write(&ImageRef::zeros(len), vec![change]).await.unwrap_err();
        assert!(error.to_string().contains(cause) && !error.is_transient(), "{error}");
    }
}

#[test]
fn a_bad_configuration_is_refused_with_its_cause() {
    let mut plain_http = s3_config("http://127.0.0.1:1", "");
    plain_http.s3.allow_http = false;
    for (config, cause) in [
        (StoreConfig::new("/a/path"), "file:///"),
        (StoreConfig::new("file://relative/path"), "file:///"),
        (StoreConfig::new("gs://bucket"), "s3://"),
        (StoreConfig::new("file:///dev/null/store"), "cannot create"),
        (StoreConfig::new("s3://bucket"), "AWS_ACCESS_KEY_ID"),
        (plain_http, "AWS_ALLOW_HTTP"),
        (s3_config("localhost:9000", ""), "not an http"),
    ] {
        let error = Store::open(config).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_files_data_ranges_skip_holes_but_not_written_zeros() {
    let file = change([(16, vec![0; 16 * PAGE]), (256, vec![1; 16 * PAGE])]).file.unwrap();
    file.write_all_at(b"end", 512 * PAGE_SIZE).unwrap();
    let end = 512 * PAGE_SIZE..512 * PAGE_SIZE + 3;
    assert_eq!(data_ranges(&file).unwrap(), [pages(16..32), pages(256..272), end]);
    assert_eq!(data_ranges(&change([]).file.unwrap()).unwrap(), []);
}
