//! What the format costs in bytes and chunks.

use bytes::Bytes;
use coppice_volume::testing::MemoryVolume;

use crate::fixture::{BLOCK, MIB, Mount, in_directory, random_bytes};

fn uploaded(mount: &Mount) -> u64 {
    mount.session().backend().stats().uploaded_bytes
}

#[tokio::test(start_paused = true)]
async fn one_page_of_a_large_file_uploads_little() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    let (mut file, filler) = (mount.file("large").await, Bytes::from(vec![1; MIB]));
    for mib in 0..1024 {
        let data = if mib == 500 { random_bytes(1, MIB) } else { filler.clone() };
        mount.write(&mut file, mib << 20, data).await.unwrap();
        assert!(mount.session().backend().stats().buffered_bytes < 66 << 20);
    }
    mount.publish(&file).await.unwrap();
    mount.sync().await.unwrap();

    let before = uploaded(&mount);
    mount.write(&mut file, (500 << 20) + 8192, random_bytes(2, 4096)).await.unwrap();
    mount.publish(&file).await.unwrap();
    mount.sync().await.unwrap();
    assert!(uploaded(&mount) - before < 96 << 10, "{} bytes", uploaded(&mount) - before);
}

#[tokio::test(start_paused = true)]
async fn small_files_share_a_chunk_and_one_more_costs_a_path_through_the_tree() {
    let volume = MemoryVolume::new();
    let mount = Mount::new(&volume).await;
    for number in 0..3000 {
        mount.put(&format!("file-{number}"), random_bytes(number, 300)).await;
    }
    mount.sync().await.unwrap();
    assert_eq!(volume.store.objects().await.unwrap().len(), 1);

    let before = uploaded(&mount);
    mount.put("file-1500-and-a-half", "data").await;
    mount.sync().await.unwrap();
    assert!(uploaded(&mount) - before < 32 << 10, "{} bytes", uploaded(&mount) - before);
}

#[tokio::test]
async fn mounting_needs_no_chunk_and_neither_does_reading_what_another_mount_has_read() {
    let scratch = tempfile::tempdir().unwrap();
    let (volume, data) = (MemoryVolume::new(), random_bytes(1, 3 * MIB));
    let writer = Mount::new(&in_directory(&volume, scratch.path())).await;
    writer.put("f", data.clone()).await;
    writer.sync().await.unwrap();

    let worker = in_directory(&volume, scratch.path());
    assert!(Mount::new(&worker).await.get("f").await == data);
    std::fs::remove_dir_all(scratch.path().join("chunks")).unwrap();
    assert!(Mount::new(&worker).await.get("f").await == data);
    Mount::new(&in_directory(&volume, scratch.path())).await.save().await;
}

#[tokio::test(start_paused = true)]
async fn a_scattered_write_counts_as_the_block_that_it_rewrites() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    mount.put("f", vec![1; MIB]).await;
    mount.sync().await.unwrap();
    let mut file = mount.file("f").await;
    for offset in (100..MIB as u64).step_by(BLOCK) {
        for _ in 0..2 {
            mount.write(&mut file, offset, "x".into()).await.unwrap();
        }
    }
    let buffered = || mount.session().backend().stats().buffered_bytes;
    assert!((MIB as u64..MIB as u64 * 9 / 8).contains(&buffered()), "{} bytes", buffered());
    mount.save().await;
    assert_eq!(buffered(), 0);
}
