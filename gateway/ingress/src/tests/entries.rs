//! Listing, ranges, watches and metrics, from an agent that may be old or may lie.

use coppice_proto::{
    Code,
    agent::{
        Change, Changes, Data, Done, Entry, Extent, ListRequest, Listing, PathRequest,
        RangeRequest, ReadWatchRequest, WatchRequest, change::Kind,
    },
    api::FileChangeKind,
};
use futures::TryStreamExt;
use tokio::join;
use tonic::Status;

use super::harness::*;

fn data(bytes: &'static str, extent: Option<(u64, u64)>) -> Data {
    let extent = extent.map(|(offset, length)| Extent { offset, length, file_size: 10 });
    Data { bytes: bytes.into(), mode: None, extent }
}

async fn is_too_old<T: prost::Message + Default + 'static>(harness: &Harness, method: &str) {
    let (replies, _) = harness.worker.expect::<T>(method).await.accept::<Done>();
    replies.0.send(Err(Status::unimplemented(""))).await.unwrap();
}

#[tokio::test]
async fn an_older_agent_is_named_as_the_cause() {
    let harness = Harness::new().await;
    let stat = harness.request("GET /v1/sandboxes/sb1/files/stat?path=a");
    let (error, ()) = join!(error_of(stat), is_too_old::<PathRequest>(&harness, "Stat"));
    assert_contains(&error, "409 agent_too_old", "disk_only");
}

#[tokio::test]
async fn the_client_cuts_its_range_out_of_a_file_that_is_sent_whole() {
    let harness = Harness::new().await;
    let (range, _) = join!(harness.client.read_range(ID, "a", 3, Some(4)), async {
        let pieces = ["01", "234", "5678", "9"].map(|piece| data(piece, None));
        harness.worker.expect::<RangeRequest>("ReadRange").await.reply_all(pieces.into())
    });
    assert_eq!(range.unwrap().bytes().await.unwrap(), b"3456");
}

#[tokio::test]
async fn a_range_is_exactly_what_was_asked_for_or_an_error() {
    let harness = Harness::new().await;
    let ask = async |range, answer| {
        let request = harness.request("GET /v1/sandboxes/sb1/files?path=a").header("range", range);
        let agent =
            async { harness.worker.expect::<RangeRequest>("ReadRange").await.reply(answer) };
        join!(request.send(), agent).0
    };
    let last = ask("bytes=-3", data("789", Some((7, 3)))).await.unwrap();
    assert!(last.status() == 206 && last.headers()["content-range"] == "bytes 7-9/10");
    assert_eq!(last.text().await.unwrap(), "789");
    let past = ask("bytes=10-", data("", Some((10, 0)))).await.unwrap();
    assert!(past.status() == 416 && past.headers()["content-range"] == "bytes */10");
    assert_eq!(ask("bytes=0-2", data("789", Some((7, 3)))).await.unwrap().status(), 502);
    for wrong in ["01", "0123"] {
        let read = async { ask("bytes=0-2", data(wrong, Some((0, 3)))).await?.text().await };
        read.await.unwrap_err();
    }
}

#[tokio::test]
async fn a_list_follows_its_cursor_and_takes_no_more_than_it_asked_for() {
    let harness = Harness::new().await;
    let page = |path: &str, next: &'static [u8]| Listing {
        entries: vec![Entry { path: path.into(), ..Entry::default() }],
        next: next.into(),
    };
    let (all, (_, second)) = join!(harness.client.list_folder(ID, "/a", 2), async {
        harness.worker.expect::<ListRequest>("ListFolder").await.reply(page("/a/b", b"\xff"));
        harness.worker.expect::<ListRequest>("ListFolder").await.reply(page("/a/c", b""))
    });
    assert_eq!((&second.after[..], second.depth), (&b"\xff"[..], 2));
    assert_eq!(all.unwrap().iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["b", "c"]);

    let list = |query| {
        error_of(harness.request(&format!("GET /v1/sandboxes/sb1/files/list?path=a&{query}")))
    };
    let (error, _) = join!(list("limit=1"), async {
        let two = Listing { entries: vec![Entry::default(); 2], ..Listing::default() };
        harness.worker.expect::<ListRequest>("ListFolder").await.reply(two)
    });
    assert_contains(&error, "502 agent_unresponsive", "more entries");
    assert_contains(&list("depth=33").await, "400 invalid_request", "`depth`");
    assert_contains(&list("cursor=!").await, "400 invalid_request", "`cursor`");
}

#[tokio::test]
async fn a_broken_watch_goes_back_to_the_same_watcher() {
    let harness = Harness::new().await;
    let created = |position, path: &str| Changes {
        items: vec![Change {
            position,
            kind: Kind::Created.into(),
            path: path.into(),
            ..Change::default()
        }],
    };
    let (changes, (watcher, replies)) = join!(harness.client.watch(ID, "/a", true), async {
        let (_, start) = harness.worker.expect::<WatchRequest>("StartWatch").await.reply(Done {});
        assert!(start.recursive);
        (start.id, harness.worker.expect::<ReadWatchRequest>("ReadWatch").await.accept().0)
    });
    let mut changes = changes.unwrap();
    replies.send(created(5, "one")).await;
    assert_eq!(changes.try_next().await.unwrap().unwrap().kind, FileChangeKind::Created);
    replies.fail(Code::WorkerUnreachable).await;
    let (second, (_, again)) = join!(changes.try_next(), async {
        harness.worker.expect::<ReadWatchRequest>("ReadWatch").await.reply(created(6, "two"))
    });
    assert_eq!((again.id, again.position), (watcher, Some(5)));
    assert_eq!(second.unwrap().unwrap().path, "two");

    let earlier = harness.client.watch_after(ID, "/a", "0-1-1").await.unwrap_err();
    assert_eq!(earlier.code(), Some(Code::HistoryChanged));
}
