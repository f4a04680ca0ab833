//! Listing, ranges, watches and metrics, from an agent that may be old or may lie.

use coppice_proto::{
    Code,
    agent::{
        Change, Changes, Data, Done, Entry, Extent, ListRequest, Listing, PathRequest,
        RangeRequest, ReadWatchRequest, WatchRequest, change::Kind,
    },
    api::FileChangeKind,
    cluster::{SandboxRequest, State},
};
use futures::TryStreamExt;
use tokio::join;
use tonic::Status;

use super::rig::*;

fn data(bytes: &'static str, extent: Option<(u64, u64)>) -> Data {
    let extent = extent.map(|(offset, length)| Extent { offset, length, file_size: 10 });
    Data { bytes: bytes.into(), mode: None, extent }
}

async fn is_too_old<T: prost::Message + Default + 'static>(rig: &Rig, method: &str) {
    let (replies, _) = rig.worker.expect::<T>(method).await.accept::<Done>();
    replies.0.send(Err(Status::unimplemented(""))).await.unwrap();
}

#[tokio::test]
async fn an_older_agent_is_named_as_the_cause_and_still_serves_a_range() {
    let rig = Rig::new().await;
    let stat = rig.request("GET /v1/sandboxes/sb1/files/stat?path=a");
    let (said, ()) = join!(refusal(stat), is_too_old::<PathRequest>(&rig, "Stat"));
    assert_says(&said, "409 agent_too_old", "disk_only");

    let (range, _) = join!(rig.client.read_range(ID, "a", 3, Some(4)), async {
        is_too_old::<RangeRequest>(&rig, "ReadRange").await;
        let pieces = ["01", "234", "5678", "9"].map(|piece| data(piece, None));
        rig.worker.expect::<PathRequest>("ReadFile").await.reply_all(pieces.into())
    });
    assert_eq!(range.unwrap().bytes().await.unwrap(), b"3456");
}

#[tokio::test]
async fn a_range_is_exactly_what_was_asked_for_or_an_error() {
    let rig = Rig::new().await;
    let ask = async |range, answer| {
        let request = rig.request("GET /v1/sandboxes/sb1/files?path=a").header("range", range);
        let agent = async { rig.worker.expect::<RangeRequest>("ReadRange").await.reply(answer) };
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
    let rig = Rig::new().await;
    let page = |path: &str, next: &'static [u8]| Listing {
        entries: vec![Entry { path: path.into(), ..Entry::default() }],
        next: next.into(),
    };
    let (all, (_, second)) = join!(rig.client.list_folder(ID, "/a", 2), async {
        rig.worker.expect::<ListRequest>("ListFolder").await.reply(page("/a/b", b"\xff"));
        rig.worker.expect::<ListRequest>("ListFolder").await.reply(page("/a/c", b""))
    });
    assert_eq!((&second.after[..], second.depth), (&b"\xff"[..], 2));
    assert_eq!(all.unwrap().iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["b", "c"]);

    let list =
        |query| refusal(rig.request(&format!("GET /v1/sandboxes/sb1/files/list?path=a&{query}")));
    let (said, _) = join!(list("limit=1"), async {
        let two = Listing { entries: vec![Entry::default(); 2], ..Listing::default() };
        rig.worker.expect::<ListRequest>("ListFolder").await.reply(two)
    });
    assert_says(&said, "502 agent_unresponsive", "more entries");
    assert_says(&list("depth=33").await, "400 invalid_request", "`depth`");
    assert_says(&list("cursor=!").await, "400 invalid_request", "`cursor`");
}

#[tokio::test]
async fn a_broken_watch_goes_back_to_the_same_watcher() {
    let rig = Rig::new().await;
    let created = |position, path: &str| Changes {
        items: vec![Change {
            position,
            kind: Kind::Created.into(),
            path: path.into(),
            ..Change::default()
        }],
    };
    let (changes, (watcher, replies)) = join!(rig.client.watch(ID, "/a", true), async {
        let (_, start) = rig.worker.expect::<WatchRequest>("StartWatch").await.reply(Done {});
        assert!(start.recursive);
        (start.id, rig.worker.expect::<ReadWatchRequest>("ReadWatch").await.accept().0)
    });
    let mut changes = changes.unwrap();
    replies.send(created(5, "one")).await;
    assert_eq!(changes.try_next().await.unwrap().unwrap().kind, FileChangeKind::Created);
    replies.fail(Code::WorkerUnreachable).await;
    let (second, (_, again)) = join!(changes.try_next(), async {
        rig.worker.expect::<ReadWatchRequest>("ReadWatch").await.reply(created(6, "two"))
    });
    assert_eq!((again.id, again.position), (watcher, Some(5)));
    assert_eq!(second.unwrap().unwrap().path, "two");

    let earlier = rig.client.watch_after(ID, "/a", "0-1-1").await.unwrap_err();
    assert_eq!(earlier.code(), Some(Code::HistoryChanged));
}

#[tokio::test]
async fn metrics_wake_nothing() {
    let rig = Rig::unready(crate::limits::Limits::DEFAULT).await;
    rig.watch.send(whole_state(Vec::new())).await;
    eventually(async || rig.client.ready().await.is_ok()).await;
    let (metrics, _) = join!(rig.client.metrics(ID), async {
        rig.scheduler
            .expect::<SandboxRequest>("GetSandbox")
            .await
            .reply(rig.route(State::Suspended, 1))
    });
    assert_eq!(metrics.unwrap_err().code(), Some(Code::SandboxSuspended));
    rig.scheduler.assert_not_called().await;
}
