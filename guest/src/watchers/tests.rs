use std::{fs, path::Path, pin::pin};

use coppice_proto::agent::{Change, PathRequest, change::Kind};
use futures::TryStreamExt;
use tempfile::tempdir;

use super::{log::LOG_BYTES, *};

fn request(id: &str, dir: &Path) -> WatchRequest {
    let dir = PathRequest { path: dir.to_str().unwrap().into(), ..PathRequest::default() };
    WatchRequest { id: id.into(), folder: Some(dir), recursive: true, entries: false }
}

fn reading(id: &str, position: Option<u64>, follow: bool) -> ReadWatchRequest {
    ReadWatchRequest { id: id.into(), position, follow }
}

async fn watching(dir: &Path) -> Watchers {
    let watchers = Watchers::new();
    watchers.start(request("w", dir)).await.unwrap();
    watchers
}

async fn changes(watchers: &Watchers, position: Option<u64>) -> Vec<Change> {
    let messages = watchers.read(reading("w", position, false)).await.unwrap();
    messages.map_ok(|changes| changes.items).try_concat().await.unwrap()
}

/// What is new, with repeats left out.
async fn events(watchers: &Watchers) -> Vec<String> {
    let changes = changes(watchers, None).await;
    let mut lines: Vec<_> =
        changes.iter().map(|it| format!("{:?} {}", it.kind(), it.path)).collect();
    lines.dedup();
    lines
}

#[tokio::test]
async fn each_change_is_reported_once_and_can_be_read_again() {
    let dir = tempdir().unwrap();
    let (watchers, at) = (watching(dir.path()).await, |name| dir.path().join(name));
    fs::write(at("a"), "1").unwrap();
    fs::rename(at("a"), at("b")).unwrap();
    fs::remove_file(at("b")).unwrap();
    assert_eq!(
        events(&watchers).await,
        ["Created a", "Written a", "Renamed a", "Created b", "Removed b"]
    );
    assert!(events(&watchers).await.is_empty());
    assert_eq!(changes(&watchers, Some(3)).await.len(), 2);
    let beyond = watchers.read(reading("w", Some(6), false)).await.err().unwrap();
    assert_eq!(beyond.code, Code::InvalidRequest);
}

#[tokio::test]
async fn directories_are_tracked_as_they_are_created_moved_and_removed() {
    let (dir, outside) = (tempdir().unwrap(), tempdir().unwrap());
    let (watchers, at) = (watching(dir.path()).await, |name| dir.path().join(name));
    fs::create_dir_all(at("a/b")).unwrap();
    fs::write(at("a/b/early"), "").unwrap();
    assert_eq!(events(&watchers).await, ["Created a", "Created a/b", "Created a/b/early"]);

    fs::rename(at("a"), at("c")).unwrap();
    events(&watchers).await;
    fs::remove_file(at("c/b/early")).unwrap();
    fs::rename(at("c"), outside.path().join("c")).unwrap();
    fs::write(outside.path().join("c/b/late"), "").unwrap();
    assert_eq!(events(&watchers).await, ["Removed c/b/early", "Renamed c"]);
}

#[tokio::test]
async fn an_upload_shows_under_its_own_name_with_its_entry() {
    let (dir, watchers) = (tempdir().unwrap(), Watchers::new());
    watchers.start(WatchRequest { entries: true, ..request("w", dir.path()) }).await.unwrap();
    let temp = dir.path().join(".coppice-0123456789abcdef");
    fs::write(&temp, "four").unwrap();
    fs::rename(temp, dir.path().join("a")).unwrap();
    assert_eq!(events(&watchers).await, ["Created a", "Metadata a", "Written a"]);
    assert_eq!(changes(&watchers, Some(0)).await[0].entry.as_ref().unwrap().size, 4);
}

#[tokio::test]
async fn a_reader_that_fell_behind_is_told_of_the_overflow() {
    let dir = tempdir().unwrap();
    let (watchers, count) = (watching(dir.path()).await, LOG_BYTES / 200);
    (0..count).for_each(|n| fs::write(dir.path().join(format!("{n:0200}")), "").unwrap());
    let changes = changes(&watchers, None).await;
    assert_eq!(changes[0].kind(), Kind::Overflow);
    assert!(changes.windows(2).all(|pair| pair[0].position + 1 == pair[1].position));
    assert_eq!(changes.last().unwrap().path, format!("{:0200}", count - 1));
}

#[tokio::test]
async fn a_follower_gets_changes_and_then_the_directorys_removal() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("watched");
    fs::create_dir(&dir).unwrap();
    let watchers = watching(&dir).await;
    let mut stream = pin!(watchers.read(reading("w", None, true)).await.unwrap());
    assert!(stream.try_next().await.unwrap().unwrap().items.is_empty());
    for (kind, change) in
        [(Kind::Created, fs::create_dir as fn(_) -> _), (Kind::Removed, fs::remove_dir)]
    {
        change(dir.join("a")).unwrap();
        assert_eq!(stream.try_next().await.unwrap().unwrap().items[0].kind(), kind);
    }
    fs::remove_dir(&dir).unwrap();
    assert_eq!(stream.try_next().await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn at_a_limit_only_unread_watchers_are_evicted() {
    let (dir, watchers) = (tempdir().unwrap(), Watchers::within(2));
    fs::create_dir(dir.path().join("a")).unwrap();
    watchers.start(request("old", dir.path())).await.unwrap();
    let reader = watchers.read(reading("old", None, true)).await.unwrap();
    let error = watchers.start(request("w", dir.path())).await.unwrap_err();
    assert_eq!(error.code, Code::LimitExceeded);
    drop(reader);
    watchers.start(request("w", dir.path())).await.unwrap();
    assert_eq!(watchers.stop("old").await.unwrap_err().code, Code::NotFound);

    fs::create_dir(dir.path().join("b")).unwrap();
    assert_eq!(events(&watchers).await, ["Created b", "Overflow "]);
}

#[tokio::test]
async fn only_a_directory_can_be_watched() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    for (name, code) in [("file", Code::InvalidRequest), ("absent", Code::NotFound)] {
        let error = Watchers::new().start(request("w", &dir.path().join(name))).await.unwrap_err();
        assert!(error.code == code && error.message.contains(name), "{error}");
    }
}
