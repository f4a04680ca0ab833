//! `tests/sample-v1` was written by the first release with volumes, and every later build must open
//! it. Never write it again, or change what is expected of it. A new version gets its own sample.

use std::{fs, path::PathBuf};

use bytes::Bytes;
use coppice_proto::volumes::{Create, OpenFile, ROOT_INODE};
use coppice_storage::{DataKey, ImageRef, KeyId};
use coppice_volume::{Origin, Root, SavedSession, testing::MemoryVolume};
use prost::Message;

use crate::fixture::{DIRECTORY, FILE, Mount, SYMLINK, in_directory};

/// Enough to need more than one node.
const EMPTY_FILES: usize = 400;
const FAR: u64 = 1 << 30;

fn path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/sample-v1", name].iter().collect()
}

fn volume() -> MemoryVolume {
    let key = DataKey::from_parts(KeyId::from_bytes([1; 16]), *b"the sample's key is not a secret");
    in_directory(&MemoryVolume { key, ..MemoryVolume::new() }, &path("store"))
}

fn text() -> Bytes {
    "sixteen letters ".repeat(10_000).into()
}

#[tokio::test]
async fn the_first_releases_volume_and_saved_session_read_the_same() {
    let read = |name| Bytes::from(fs::read(path(name)).unwrap());
    let image = |name| ImageRef::from_bytes(&read(name)).unwrap();
    let root = Root { tree: image("tree.ref"), bytes: FAR + 14, entries: EMPTY_FILES as u64 + 5 };
    let volume = volume();
    volume.head.set_root(root.clone());
    let saved = SavedSession { root, handles: image("handles.ref"), state: Bytes::new() };
    let mount = Mount::restored(&volume, &saved, Origin::Continued).await;

    assert_eq!(mount.names(ROOT_INODE).await, ["directory", "hard", "large", "small", "soft"]);
    let (directory, small) =
        (mount.stat("directory").await.unwrap(), mount.stat("small").await.unwrap());
    assert_eq!(mount.names(directory.inode).await.len(), EMPTY_FILES);
    assert_eq!((directory.mode, small.mode, small.links), (DIRECTORY, FILE, 2));
    assert_eq!(mount.get("hard").await, "small!");
    let soft = mount.stat("soft").await.unwrap();
    assert_eq!((soft.mode, soft.uid, soft.gid), (SYMLINK, 1000, 100));
    assert_eq!(mount.read_link(soft.inode).await.unwrap(), "small");
    let large = mount.file("large").await;
    assert!(mount.read(&large, 0, 160_000).await.unwrap() == text());
    assert_eq!(mount.read(&large, FAR - 1, 9).await.unwrap(), "\0far");
    let unlinked = OpenFile::decode(read("unlinked.handle")).unwrap();
    assert_eq!(mount.read_all(&unlinked).await.unwrap(), "still open");
}

#[tokio::test]
#[ignore = "it writes the sample, which exists"]
async fn write_the_sample() {
    assert!(!path("").exists());
    let mount = Mount::new(&volume()).await;
    mount.make("directory", DIRECTORY).await.unwrap();
    for number in 0..EMPTY_FILES {
        mount.make(&format!("directory/{number}"), FILE).await.unwrap();
    }
    mount.put("small", "small!").await;
    mount.ln("small", "hard").await.unwrap();
    let soft =
        Create { parent: ROOT_INODE, name: "soft".into(), mode: SYMLINK, ..Create::default() };
    mount.create(Create { uid: 1000, gid: 100, target: "small".into(), ..soft }).await.unwrap();
    let (mut large, mut unlinked) = (mount.file("large").await, mount.file("unlinked").await);
    mount.write(&mut large, 0, text()).await.unwrap();
    mount.write(&mut large, FAR, "far".into()).await.unwrap();
    mount.publish(&large).await.unwrap();
    mount.close(large).await.unwrap();
    mount.delete("unlinked").await.unwrap();
    mount.write(&mut unlinked, 0, "still open".into()).await.unwrap();

    let saved = mount.save().await;
    fs::write(path("tree.ref"), saved.root.tree.to_bytes()).unwrap();
    fs::write(path("handles.ref"), saved.handles.to_bytes()).unwrap();
    fs::write(path("unlinked.handle"), unlinked.encode_to_vec()).unwrap();
}
