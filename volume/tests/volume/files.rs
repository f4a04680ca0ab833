//! The API's calls by path.

use std::time::Duration;

use bytes::Bytes;
use coppice_proto::agent::{
    Data, Extent, ListRequest, MoveRequest, PathRequest, RangeRequest, upload::Target,
};
use coppice_proto::cluster::{MakeFolderRequest, SetMetadataRequest};
use coppice_proto::volumes::{Create, ROOT_INODE, Rename};
use coppice_proto::{Code, Result};
use coppice_volume::{Client, Errno, Files, Incoming, testing::MemoryVolume};
use futures::{StreamExt, stream};
use tar::{Builder, EntryType, Header};
use tokio::sync::{mpsc, oneshot};

use crate::fixture::{DIRECTORY, MIB, Mount, SYMLINK, random_bytes};

/// The calls, and another mount that sees only what they have committed.
async fn open() -> (Files, Mount) {
    let volume = MemoryVolume::new();
    (Files::new(Client::new(volume.session().await)), Mount::new(&volume).await)
}

fn at(path: &str) -> PathRequest {
    PathRequest { path: path.into(), ..PathRequest::default() }
}

fn target(path: &str) -> Target {
    Target { path: path.into(), ..Target::default() }
}

fn whole(data: &[u8]) -> Incoming {
    stream::iter(Vec::from_iter(data.chunks(50_000).map(|it| Ok(Bytes::copy_from_slice(it)))))
        .boxed()
}

fn broken(data: &[u8]) -> Incoming {
    whole(data).chain(stream::iter([Err(Code::RequestTimeout.because("cut short"))])).boxed()
}

async fn put(files: &Files, path: &str, data: &[u8]) -> Result<()> {
    files.write_file(&target(path), whole(data), || {}).await
}

/// The first message, with the bytes of all of them.
async fn download(read: impl AsyncFnOnce(&mpsc::Sender<Data>) -> Result<()>) -> Result<Data> {
    let (sender, mut receiver) = mpsc::channel(1000);
    read(&sender).await?;
    let mut messages = Vec::new();
    receiver.recv_many(&mut messages, 1000).await;
    Ok(Data { bytes: messages.iter().flat_map(|it| it.bytes.clone()).collect(), ..messages[0] })
}

async fn symlink(mount: &Mount, path: &str, target: &'static str) {
    let (parent, name) = mount.place(path).await.unwrap();
    let create = Create { parent, name, mode: SYMLINK, target: target.into(), ..Create::default() };
    mount.create(create).await.unwrap();
    mount.sync().await.unwrap();
}

fn code<T>(outcome: Result<T>) -> Option<Code> {
    outcome.err().map(|error| error.code)
}

#[tokio::test]
async fn a_file_is_committed_when_answered_and_is_read_whole_or_in_ranges() {
    let ((files, mount), data) = (open().await, random_bytes(1, 5 * MIB));
    let owned = Target { path: "/a/b/f".into(), user: "7:8".into(), mode: Some(0o600) };
    files.write_file(&owned, whole(b"first"), || {}).await.unwrap();
    put(&files, "a/b/f", &data).await.unwrap();
    assert!(mount.get("a/b/f").await == data);
    let entry = files.stat(&at("a/./b/../b/f")).await.unwrap();
    assert_eq!((&*entry.path, entry.mode, entry.uid, entry.gid), ("/a/b/f", 0o600, 7, 8));

    let all = download(async |to| files.read_file(&at("a/b/f"), to).await).await.unwrap();
    assert!(all.bytes == data && all.mode == Some(0o600));
    let tail = RangeRequest { file: Some(at("a/b/f")), offset: None, length: Some(9) };
    let tail = download(async |to| files.read_range(tail, to).await).await.unwrap();
    let file_size = data.len() as u64;
    assert_eq!(tail.extent, Some(Extent { offset: file_size - 9, length: 9, file_size }));
    assert_eq!(tail.bytes, data.slice(data.len() - 9..));
}

#[tokio::test]
async fn a_broken_upload_replaces_nothing_and_leaves_nothing() {
    let (files, mount) = open().await;
    put(&files, "old", b"kept").await.unwrap();
    let before = mount.tree().await;
    for (path, len) in [("old", 9), ("old", 5 * MIB), ("new", 5 * MIB), ("dir/new", 9)] {
        let written = files.write_file(&target(path), broken(&vec![1; len]), || {}).await;
        assert_eq!(code(written), Some(Code::RequestTimeout));
        assert_eq!(mount.tree().await, before);
    }
}

#[tokio::test]
async fn a_new_file_has_its_name_only_once_it_is_whole() {
    let ((files, mount), data) = (open().await, random_bytes(1, 5 * MIB));
    let (finish, finished) = oneshot::channel::<()>();
    let incoming = whole(&data).chain(stream::once(finished).map(|_| Ok(Bytes::new()))).boxed();
    let watch = async {
        while mount.names(ROOT_INODE).await.is_empty() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(mount.stat("new").await, Err(Errno::ENOENT));
        drop(finish);
    };
    let new = target("new");
    let (written, ()) = tokio::join!(files.write_file(&new, incoming, || {}), watch);
    written.unwrap();
    assert_eq!(mount.names(ROOT_INODE).await, ["new"]);
    assert!(mount.get("new").await == data);
}

#[tokio::test]
async fn paths_and_symlinks_stay_in_the_volume_and_bad_ones_are_explained() {
    let (files, mount) = open().await;
    put(&files, "dir/f", b"data").await.unwrap();
    symlink(&mount, "dir/up", "../../../dir").await;
    symlink(&mount, "dir/absolute", "/dir/up/f").await;
    symlink(&mount, "loop", "loop").await;
    let link = files.stat(&at("/../dir/up/absolute")).await.unwrap().link.unwrap();
    assert_eq!((&*link.target, &*link.resolved.unwrap().path), ("/dir/up/f", "/dir/f"));
    assert_eq!(files.stat(&at("/")).await.unwrap().path, "/");

    assert_eq!(code(files.stat(&at("missing/f")).await), Some(Code::NotFound));
    for path in ["", "loop", "dir", "dir/f/below", "nul\0"] {
        assert_eq!(code(put(&files, path, b"x").await), Some(Code::InvalidRequest), "{path}");
    }
    assert_eq!(code(files.remove(&at("dir/..")).await), Some(Code::InvalidRequest));
    let folder = MakeFolderRequest { path: "dir/f".into(), ..Default::default() };
    assert_eq!(code(files.make_folder(&folder).await), Some(Code::Conflict));
}

#[tokio::test]
async fn folders_are_made_listed_in_pages_moved_and_removed() {
    let (files, mount) = open().await;
    let folder =
        MakeFolderRequest { path: "top/a/deep".into(), user: "5".into(), mode: Some(0o700) };
    assert!(files.make_folder(&folder).await.unwrap().made);
    assert!(!files.make_folder(&folder).await.unwrap().made);
    for path in ["top/a/deep/hidden", "top/a/f", "top/b"] {
        put(&files, path, b"x").await.unwrap();
    }
    let (mut listed, mut after) = (Vec::new(), Bytes::new());
    while listed.is_empty() || !after.is_empty() {
        let page = ListRequest { folder: Some(at("top")), depth: 2, after, limit: 1 };
        let page = files.list(page).await.unwrap();
        listed.extend(page.entries.into_iter().map(|entry| entry.path));
        after = page.next;
    }
    assert_eq!(listed, ["/top/a", "/top/a/deep", "/top/a/f", "/top/b"]);

    let change = SetMetadataRequest { path: "top/a".into(), gid: Some(6), ..Default::default() };
    let entry = files.set_metadata(&change).await.unwrap();
    assert_eq!((entry.mode, entry.uid, entry.gid), (0o700, 5, 6));
    let rename = |from, to: &str| {
        files.rename(MoveRequest {
            source: Some(at(from)),
            destination: to.into(),
            overwrite: false,
        })
    };
    assert_eq!(code(rename("top/b", "top/a/f").await), Some(Code::Conflict));
    assert_eq!(rename("top/b", "new/b").await.unwrap().path, "/new/b");
    files.remove(&at("top")).await.unwrap();
    assert_eq!(Vec::from_iter(mount.tree().await.into_keys()), ["/new", "/new/b"]);
}

#[tokio::test]
async fn a_deep_tree_is_walked_whole_and_a_far_deeper_one_is_refused() {
    let (files, mount) = open().await;
    // Each round makes a chain of 250 directories, and moves the tree so far to its end.
    for round in 0..5 {
        let mut parent = mount.make("next", DIRECTORY).await.unwrap();
        for _ in 1..250 {
            let create = Create { parent, name: "d".into(), mode: DIRECTORY, ..Create::default() };
            mount.create(Create { name: "z".into(), ..create.clone() }).await.unwrap();
            parent = mount.create(create).await.unwrap().inode;
        }
        let (name, new_name) = ("deep".into(), "d".into());
        let rename =
            Rename { parent: ROOT_INODE, name, new_parent: parent, new_name, no_replace: false };
        assert_eq!(mount.rename(rename).await.is_ok(), round > 0);
        mount.mv("next", "deep").await.unwrap();
    }
    mount.sync().await.unwrap();
    assert_eq!(code(files.remove(&at("deep")).await), Some(Code::InvalidRequest));

    mount.mv(&format!("deep{}", "/d".repeat(500)), "rest").await.unwrap();
    mount.sync().await.unwrap();
    for path in ["deep", "rest"] {
        files.remove(&at(path)).await.unwrap();
    }
    assert!(mount.names(ROOT_INODE).await.is_empty());
}

fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o750);
        header.set_mtime(1000);
        header.set_size(if kind.is_file() { text.len() as u64 } else { 0 });
        match kind {
            EntryType::Symlink | EntryType::Link => tar.append_link(&mut header, name, text),
            _ => tar.append_data(&mut header, name, text.as_bytes()),
        }
        .unwrap();
    }
    tar.into_inner().unwrap()
}

#[tokio::test]
async fn an_archive_goes_in_and_comes_out_the_same() {
    let (files, mount) = open().await;
    let (long, large) = (format!("dir/{}", "n".repeat(200)), "x".repeat(300_001));
    let given = tar(&[
        (EntryType::Directory, "dir", ""),
        (EntryType::Regular, &long, &large),
        (EntryType::Regular, "empty", ""),
        (EntryType::Fifo, "fifo", ""),
        (EntryType::Link, "hard", &long),
        (EntryType::Symlink, "soft", &long),
    ]);
    for _ in 0..2 {
        files.write_archive(&target("in"), whole(&given), || {}).await.unwrap();
    }
    assert_eq!(mount.stat("in/hard").await.unwrap().links, 2);
    let packed = download(async |to| files.read_archive(&at("in"), to).await).await.unwrap();
    let mut archive = tar::Archive::new(&packed.bytes[..]);
    let describe = |entry: std::io::Result<tar::Entry<_>>| {
        let entry = entry.unwrap();
        assert_eq!(entry.header().mtime().unwrap(), 1000);
        let link = entry.link_name().unwrap().map(|it| it.display().to_string());
        let name = entry.path().unwrap().display().to_string();
        (name, link.unwrap_or_else(|| std::io::read_to_string(entry).unwrap()))
    };
    let found = Vec::from_iter(archive.entries().unwrap().map(describe));
    let expected =
        [("dir", ""), (&*long, &*large), ("empty", ""), ("hard", &*large), ("soft", &*long)];
    assert!(found.iter().map(|(name, text)| (&**name, &**text)).eq(expected));
}

#[tokio::test]
async fn an_archive_that_is_cut_short_or_leads_outside_is_refused() {
    let (files, mount) = open().await;
    let text = "x".repeat(5000);
    let two = tar(&[(EntryType::Regular, "whole", "data"), (EntryType::Regular, "half", &text)]);
    let escape = tar(&[(EntryType::Symlink, "up", ".."), (EntryType::Regular, "up/f", "data")]);
    for bad in [&two[..3000], &escape, text.as_bytes()] {
        let written = files.write_archive(&target("in"), whole(bad), || {}).await;
        assert_eq!(code(written), Some(Code::InvalidRequest));
    }
    assert_eq!(Vec::from_iter(mount.tree().await.into_keys()), ["/in", "/in/up", "/in/whole"]);
}
