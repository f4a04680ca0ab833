//! One mount, as POSIX and the limits describe it.

use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::volumes::{Create, ROOT_INODE, Rename, SetAttributes};
use coppice_storage::Keyring;
use coppice_volume::testing::MemoryVolume;
use coppice_volume::{Errno, Origin, Session, TreeBackend, TreeConfig, limits};
use nix::libc::{S_IFMT, S_ISGID};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::fixture::{BLOCK, DIRECTORY, FILE, Mount, SYMLINK, random_bytes};

#[tokio::test]
async fn writes_and_truncations_agree_with_a_vector_at_every_stage_of_storing() {
    let volume = MemoryVolume::new();
    let (mount, reader) = (Mount::new(&volume).await, Mount::new(&volume).await);
    let (mut file, mut expected) = (mount.file("f").await, Vec::new());
    let mut rng = SmallRng::seed_from_u64(1);
    for step in 0..400 {
        let jitter = [0, 1, rng.random_range(0..BLOCK), BLOCK - 1][rng.random_range(0..4)];
        let at = rng.random_range(0..4) * BLOCK + jitter;
        if rng.random_bool(0.3) {
            mount.truncate(&mut file, at as u64).await.unwrap();
            expected.resize(at, 0);
        } else {
            let len = [1, 4096, BLOCK, 2 * BLOCK + 7][rng.random_range(0..4)];
            let data =
                if rng.random_bool(0.2) { vec![0; len].into() } else { random_bytes(step, len) };
            mount.write(&mut file, at as u64, data.clone()).await.unwrap();
            expected.resize(expected.len().max(at + len), 0);
            expected[at..][..len].copy_from_slice(&data);
        }
        if rng.random() {
            mount.publish(&file).await.unwrap();
            if rng.random() {
                mount.sync().await.unwrap();
                assert!(reader.get("f").await == expected, "step {step}");
            }
        }
        assert!(mount.read_all(&file).await.unwrap() == expected, "step {step}");
        let (start, len) = (rng.random_range(0..=expected.len()), rng.random_range(0..100_000u32));
        let piece = &expected[start..expected.len().min(start + len as usize)];
        assert!(mount.read(&file, start as u64, len).await.unwrap() == piece, "step {step}");
    }
}

#[tokio::test]
async fn impossible_changes_give_the_errors_that_posix_names() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    for (path, mode) in [("d", DIRECTORY), ("d/sub", DIRECTORY), ("e", DIRECTORY), ("f", FILE)] {
        mount.make(path, mode).await.unwrap();
    }
    let before = mount.tree().await;
    assert_eq!(mount.make("f", DIRECTORY).await, Err(Errno::EEXIST));
    assert_eq!(mount.make("f/x", FILE).await, Err(Errno::ENOTDIR));
    assert_eq!(mount.delete("d").await, Err(Errno::ENOTEMPTY));
    assert_eq!(mount.remove(ROOT_INODE, "e", false).await, Err(Errno::EISDIR));
    assert_eq!(mount.remove(ROOT_INODE, "f", true).await, Err(Errno::ENOTDIR));
    assert_eq!(mount.remove(ROOT_INODE, "x", false).await, Err(Errno::ENOENT));
    assert_eq!(mount.mv("d", "d/sub/d").await, Err(Errno::EINVAL));
    assert_eq!(mount.mv("e", "d").await, Err(Errno::ENOTEMPTY));
    assert_eq!(mount.mv("e", "f").await, Err(Errno::ENOTDIR));
    assert_eq!(mount.mv("f", "e").await, Err(Errno::EISDIR));
    assert_eq!(mount.ln("d", "x").await, Err(Errno::EPERM));
    assert_eq!(mount.ln("f", "e").await, Err(Errno::EEXIST));
    let (parent, name, new_name) = (ROOT_INODE, "d".into(), "e".into());
    let rename = Rename { parent, name, new_parent: parent, new_name, no_replace: true };
    assert_eq!(mount.rename(rename).await, Err(Errno::EEXIST));
    assert_eq!(mount.open(ROOT_INODE).await, Err(Errno::EISDIR));
    assert_eq!(mount.attributes(u64::MAX).await, Err(Errno::ESTALE));
    assert_eq!(mount.read_directory(u64::MAX, "").await, Err(Errno::ESTALE));
    assert_eq!(mount.tree().await, before);
}

#[tokio::test]
async fn attributes_and_link_counts_survive_a_commit() {
    let volume = MemoryVolume::new();
    let mount = Mount::new(&volume).await;
    let inode = mount.make("team", DIRECTORY).await.unwrap();
    let (mode, gid) = (Some(S_IFMT | S_ISGID | 0o770), Some(7));
    mount.set_attributes(SetAttributes { inode, mode, gid, ..Default::default() }).await.unwrap();
    mount.make("team/sub", DIRECTORY).await.unwrap();
    mount.put("team/f", "data").await;
    mount.ln("team/f", "g").await.unwrap();
    let (name, target) = ("link".into(), "team/f".into());
    let symlink = Create { parent: ROOT_INODE, name, mode: SYMLINK, target, ..Create::default() };
    let symlink = mount.create(symlink).await.unwrap();
    mount.sync().await.unwrap();

    let other = Mount::new(&volume).await;
    for path in ["", "team", "team/sub", "team/f", "link"] {
        assert_eq!(other.stat(path).await, mount.stat(path).await);
    }
    let (team, sub) = (other.stat("team").await.unwrap(), other.stat("team/sub").await.unwrap());
    assert_eq!((team.mode, team.links), (DIRECTORY & S_IFMT | S_ISGID | 0o770, 3));
    assert_eq!((sub.mode, sub.gid), (DIRECTORY | S_ISGID, 7));
    assert_eq!(other.read_link(symlink.inode).await.unwrap(), "team/f");
    assert_eq!(other.stat("g").await.unwrap().links, 2);
    other.delete("team/f").await.unwrap();
    assert_eq!((other.stat("g").await.unwrap().links, other.get("g").await), (1, "data".into()));
}

#[tokio::test]
async fn a_listing_merges_pages_of_the_commit_with_later_changes() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    let name = |number: usize| format!("{number:04}");
    for number in (0..3000).step_by(2) {
        mount.make(&name(number), FILE).await.unwrap();
    }
    mount.sync().await.unwrap();
    for number in (0..1200).step_by(2) {
        mount.delete(&name(number)).await.unwrap();
    }
    for number in (1801..3200).step_by(2) {
        mount.make(&name(number), FILE).await.unwrap();
    }
    let is_listed =
        |number: &usize| if number.is_multiple_of(2) { *number < 3000 } else { *number > 1800 };
    let expected = Vec::from_iter((1200..3200).filter(is_listed).map(name));
    assert_eq!(mount.names(ROOT_INODE).await, expected);
}

#[tokio::test]
async fn bad_names_types_and_sizes_are_refused() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    let create = |name: &[u8], mode, target: &[u8]| {
        let (name, target) = (Bytes::copy_from_slice(name), Bytes::copy_from_slice(target));
        mount.create(Create { parent: ROOT_INODE, name, mode, target, ..Create::default() })
    };
    for name in [&b""[..], b".", b"..", b"a/b", b"a\0"] {
        assert_eq!(create(name, FILE, b"").await, Err(Errno::EINVAL));
        assert_eq!(mount.lookup(ROOT_INODE, name).await, Err(Errno::EINVAL));
    }
    assert_eq!(create(&[b'n'; 256], FILE, b"").await, Err(Errno::ENAMETOOLONG));
    assert_eq!(create(b"x", SYMLINK, &[b't'; 4096]).await, Err(Errno::ENAMETOOLONG));
    for (mode, target) in [(0o644, ""), (FILE | 1 << 20, ""), (FILE, "target"), (SYMLINK, "")] {
        assert_eq!(create(b"x", mode, target.as_bytes()).await, Err(Errno::EINVAL));
    }
    create(&[0xff; 255], SYMLINK, &[b't'; limits::TARGET_BYTES]).await.unwrap();

    let mut file = mount.file("f").await;
    assert_eq!(mount.write(&mut file, u64::MAX, "x".into()).await, Err(Errno::EFBIG));
    assert_eq!(mount.truncate(&mut file, limits::FILE_BYTES + 1).await, Err(Errno::EFBIG));
    assert_eq!(mount.read(&file, 0, u32::MAX).await, Err(Errno::EINVAL));
    mount.write(&mut file, limits::FILE_BYTES - 1, "x".into()).await.unwrap();
    mount.publish(&file).await.unwrap();
    mount.sync().await.unwrap();
    assert_eq!(mount.read(&file, limits::FILE_BYTES - 2, 9).await.unwrap(), "\0x");
    assert_eq!(mount.read(&file, u64::MAX, 9).await.unwrap(), "");
}

#[tokio::test]
async fn depth_and_open_files_are_limited() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    let mkdir = |parent| {
        mount.create(Create { parent, name: "d".into(), mode: DIRECTORY, ..Create::default() })
    };
    let mut deepest = ROOT_INODE;
    for _ in 0..limits::DEPTH {
        deepest = mkdir(deepest).await.unwrap().inode;
    }
    assert_eq!(mkdir(deepest).await, Err(Errno::ENAMETOOLONG));

    let first = mount.file("f").await;
    for _ in 1..limits::OPEN_FILES {
        mount.open(first.inode).await.unwrap();
    }
    assert_eq!(mount.open(first.inode).await, Err(Errno::ENFILE));
    mount.close(first).await.unwrap();
    mount.open(first.inode).await.unwrap();
}

#[tokio::test]
async fn the_quota_counts_names_drafts_and_files_that_are_only_open() {
    let volume = MemoryVolume::new();
    volume.head.set_limit(10_000 + 2 * limits::ENTRY_BYTES);
    let mount = Mount::new(&volume).await;
    let (mut first, mut second) = (mount.file("first").await, mount.file("second").await);
    mount.write(&mut first, 0, random_bytes(1, 6000)).await.unwrap();
    assert_eq!(mount.truncate(&mut second, 4001).await, Err(Errno::EDQUOT));
    mount.write(&mut second, 0, random_bytes(2, 4000)).await.unwrap();
    assert_eq!(mount.usage().await.unwrap().free_bytes, 0);
    assert_eq!(mount.make("third", FILE).await, Err(Errno::EDQUOT));

    mount.publish(&first).await.unwrap();
    mount.publish(&second).await.unwrap();
    mount.put("second", random_bytes(3, 4000)).await;
    mount.delete("first").await.unwrap();
    let mut third = mount.file("third").await;
    assert_eq!(mount.write(&mut third, 0, random_bytes(4, 6000)).await, Err(Errno::EDQUOT));
    mount.close(first).await.unwrap();
    mount.write(&mut third, 0, random_bytes(4, 6000)).await.unwrap();
}

#[tokio::test]
async fn a_read_only_session_refuses_every_change() {
    let volume = MemoryVolume::new();
    let writer = Mount::new(&volume).await;
    writer.put("f", "data").await;
    writer.sync().await.unwrap();

    let tables = volume.store.tables(volume.key.clone(), Keyring::default());
    let config =
        TreeConfig { tables, coordinator: volume.head.clone(), memory: volume.memory.clone() };
    let backend = Arc::new(TreeBackend::open(config, None).await.unwrap());
    let mount = Mount::from(Session::new(backend, true, Origin::Restored, None));
    let mut file = mount.file("f").await;
    let refusals = [
        mount.make("g", FILE).await.map(drop),
        mount.ln("f", "g").await,
        mount.mv("f", "g").await,
        mount.delete("f").await,
        mount
            .set_attributes(SetAttributes { inode: file.inode, ..Default::default() })
            .await
            .map(drop),
        mount.write(&mut file, 0, "x".into()).await,
        mount.truncate(&mut file, 0).await,
        mount.publish(&file).await,
    ];
    assert_eq!(refusals, [Err(Errno::EROFS); 8]);
    assert_eq!(mount.get("f").await, "data");
}
