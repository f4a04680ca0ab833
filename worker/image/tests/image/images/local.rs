use std::io::{Cursor, Write};

use coppice_image::Digest;
use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::*;
use crate::assert_fails;

async fn from_bytes(tar: Vec<u8>, name: Option<&str>) -> Result<Image> {
    Image::from_archive(Cursor::new(tar), name, &std::env::temp_dir(), &Budget::default()).await
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn layouts_and_archives_hold_the_same_image() {
    let buildah = Buildah::new();
    buildah.run("push sample oci:gzip:v1");
    buildah.run("push --disable-compression=false --compression-format zstd sample oci:zstd:v1");
    buildah.run("push sample oci-archive:oci.tar");
    buildah.run("push sample docker-archive:saved.tar:sample:v1");
    assert_is_sample(Image::from_folder(&buildah.path("gzip"), None).await).await;
    assert_is_sample(Image::from_folder(&buildah.path("zstd"), Some("v1")).await).await;
    assert_is_sample(from_bytes(fs::read(buildah.path("oci.tar")).unwrap(), None).await).await;

    let saved = fs::read(buildah.path("saved.tar")).unwrap();
    assert_is_sample(from_bytes(gzip(&saved), Some("sample:v1")).await).await;
    assert_fails(
        from_bytes(saved.clone(), Some("other")).await,
        "holds no other, only [docker.io/",
    );
    assert_fails(from_bytes(saved[..600].to_vec(), None).await, "ends in the middle");
    let mut changed = saved;
    let at = changed.windows(11).position(|it| it == b"hello there").unwrap();
    changed[at] = b'j';
    assert_fails(from_bytes(changed, None).await, "its config: its digest is");
}

#[tokio::test]
async fn a_layout_with_several_images_needs_a_name() {
    let buildah = Buildah::new();
    buildah.run("bud --arch arm64 --tag arm .");
    buildah.run("push sample oci:layout:v1");
    buildah.run("push arm oci:layout:v2");
    let layout = buildah.path("layout");
    assert_fails(Image::from_folder(&layout, None).await, "name one of [v1, v2]");
    assert_is_sample(Image::from_folder(&layout, Some("v1")).await).await;
    assert_fails(Image::from_folder(&layout, Some("v2")).await, "linux/arm64, not linux/amd64");
    assert_eq!(buildah.json("layout/index.json")["manifests"].as_array().unwrap().len(), 2);
    assert_fails(Image::from_folder(&buildah.path("run"), None).await, "has no index.json");
}

/// A layout of one layer, whose config says that it unpacks to `plain`.
fn layout(stored: &[u8], plain: &[u8]) -> TempDir {
    let layout = dir(&["blobs/sha256/"]);
    let store = |bytes: &[u8]| {
        let digest = Digest::of(bytes).to_string();
        fs::write(layout.path().join("blobs").join(digest.replace(':', "/")), bytes).unwrap();
        json!({ "digest": digest, "size": bytes.len() })
    };
    let rootfs = json!({ "diff_ids": [Digest::of(plain).as_str()] });
    let config =
        json!({ "os": "linux", "architecture": "amd64", "config": null, "rootfs": rootfs });
    let config = store(config.to_string().as_bytes());
    let manifest = json!({ "schemaVersion": 2, "config": config, "layers": [store(stored)] });
    let index =
        json!({ "schemaVersion": 2, "manifests": [store(manifest.to_string().as_bytes())] });
    fs::write(layout.path().join("index.json"), index.to_string()).unwrap();
    layout
}

fn tar_of(files: usize, name_bytes: usize, size: usize) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for _ in 0..files {
        let mut header = tar::Header::new_gnu();
        header.set_size(size as u64);
        tar.append_data(&mut header, "n".repeat(name_bytes), &vec![0; size][..]).unwrap();
    }
    tar.into_inner().unwrap()
}

#[tokio::test]
async fn a_layer_is_bounded_and_verified_whatever_its_compression() {
    let read = async |stored: &[u8], plain: &[u8], budget| {
        let layout = layout(stored, plain);
        layers(&Image::from_folder(layout.path(), None).await?, &budget).await
    };
    let plain = tar_of(10, 1, 100_000);
    let (size, (first, second)) = (plain.len() as u64, plain.split_at(7000));
    let zstd = zstd::encode_all(&plain[..], 1).unwrap();
    for stored in [plain.clone(), [gzip(first), gzip(second)].concat(), zstd] {
        assert_eq!(read(&stored, &plain, Budget::new(size, 10)).await.unwrap()[0].len(), 10);
        assert_fails(read(&stored, &plain, Budget::new(size - 1, 10)).await, "unpacked bytes");
        assert_fails(read(&stored, &plain, Budget::new(size, 9)).await, "limit of 9 entries");
        assert_fails(
            read(&stored, b"other", Budget::default()).await,
            "layer 1 of 1: its digest is",
        );
    }
    let long = tar_of(1, 2 << 20, 0);
    for (stored, cause) in [
        (&long[..], "headers exceed 1 MiB"),
        (&gzip(&plain)[..300], "not a whole tar"),
        (&[b'x'; 2000], "not a whole tar"),
        (b"\xfd7zXZ\0....", "not a whole tar"),
    ] {
        assert_fails(read(stored, stored, Budget::default()).await, cause);
    }
}
