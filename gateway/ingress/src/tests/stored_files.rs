//! Files that are read from a stored disk, by a reader that may lie.

use coppice_client::Source;
use coppice_proto::{
    Code,
    agent::{Data, Entry, Extent, ListRequest, Listing, PathRequest, RangeRequest},
    api::GuestPath,
    cluster::{Route, State},
    disks::{OpenRequest, Opened, Subject, open_request::Purpose},
};
use tokio::join;

use super::harness::*;

const STAT: &str = "GET /v1/snapshots/nightly/files/stat?path=a";

fn data(bytes: &'static str) -> Data {
    Data { bytes: bytes.into(), mode: Some(0o100_640), extent: None }
}

/// Tells the ingress that the sandbox is in this state, and returns its route.
async fn put_in(harness: &Harness, state: State, history_until_unix_ms: Option<u64>) -> Route {
    let mut route = harness.route(state, 2);
    route.sandbox.as_mut().unwrap().history_until_unix_ms = history_until_unix_ms;
    harness.apply_update(route_update(route.clone())).await;
    route
}

#[tokio::test]
async fn a_snapshots_file_is_read_with_the_leaders_ticket() {
    let harness = Harness::new().await;
    let (file, (open, call)) =
        join!(harness.client.read_file(Source::snapshot("nightly"), "~/a"), async {
            let open = harness.expect_open().await;
            let read = harness.worker.expect::<PathRequest>("ReadFile").await;
            assert_eq!(read.request.path, "~/a");
            (open, read.reply_all(vec![data("ab"), data("c")]).0)
        });
    assert_eq!(
        (open.purpose(), open.subject),
        (Purpose::Files, Some(Subject::snapshot("nightly")))
    );
    assert_eq!((&*call.tenant, &*call.ticket, &*call.sandbox), ("acme", TICKET, ""));
    let file = file.unwrap();
    assert_eq!((file.mode(), file.may_be_behind()), (Some(0o640), false));
    assert_eq!(file.bytes().await.unwrap(), b"abc");
}

#[tokio::test]
async fn a_sandbox_with_no_vm_is_read_from_its_disk_and_cannot_be_written() {
    for (state, history, code) in [
        (State::Suspended, None, Code::SandboxSuspended),
        (State::Failed, None, Code::SandboxFailed),
        (State::Deleted, Some(1), Code::NotFound),
    ] {
        let harness = Harness::new().await;
        let route = put_in(&harness, state, history).await;
        let (tar, open) = join!(harness.client.read_archive(ID, "/a"), async {
            harness.expect_wake(route.clone()).await;
            let open = harness.expect_open().await;
            harness.worker.expect::<PathRequest>("ReadArchive").await.reply(data("tar"));
            open
        });
        assert_eq!(open.subject, Some(Subject::sandbox(ID)));
        assert_eq!(tar.unwrap().bytes().await.unwrap(), b"tar");

        let (written, ()) =
            join!(harness.client.write_file(ID, "/a", "b"), harness.expect_wake(route));
        assert_eq!(written.unwrap_err().code(), Some(code));
    }
}

#[tokio::test]
async fn no_disk_is_opened_for_a_sandbox_that_wakes_is_paused_or_is_gone() {
    let harness = Harness::new().await;
    put_in(&harness, State::Suspended, None).await;
    let (missing, ()) = join!(harness.client.stat(ID, "a"), async {
        harness.expect_wake(harness.route(State::Running, 3)).await;
        let stat = harness.worker.expect::<PathRequest>("Stat").await;
        assert_eq!((&*stat.call.sandbox, &*stat.call.ticket), (ID, ""));
        stat.refuse(Code::NotFound, "no such file");
    });
    assert_eq!(missing.unwrap_err().code(), Some(Code::NotFound));
    harness.scheduler.assert_not_called().await;

    for (state, code) in [(State::Paused, Code::SandboxPaused), (State::Deleted, Code::NotFound)] {
        let harness = Harness::new().await;
        let route = put_in(&harness, state, None).await;
        let (entry, ()) = join!(harness.client.stat(ID, "a"), harness.expect_wake(route));
        assert_eq!(entry.unwrap_err().code(), Some(code));
        harness.scheduler.assert_not_called().await;
    }
}

#[tokio::test]
async fn a_fleet_that_cannot_read_disks_yet_says_that_the_sandbox_is_suspended() {
    let harness = Harness::new().await;
    let route = put_in(&harness, State::Suspended, None).await;
    let (entry, _) = join!(harness.client.stat(ID, "a"), async {
        harness.expect_wake(route.clone()).await;
        let open = harness.scheduler.expect::<OpenRequest>("Open").await;
        open.refuse(Code::NoCompatibleWorker, "upgrade one");
        harness.scheduler.expect::<()>("GetSandbox").await.reply(route)
    });
    assert_eq!(entry.unwrap_err().code(), Some(Code::SandboxSuspended));
}

#[tokio::test]
async fn every_read_says_when_the_disk_may_be_behind() {
    let harness = Harness::new().await;
    let (client, snapshot) = (&harness.client, &Source::snapshot("sn1"));
    let open_unsynced = async || {
        let opened = Opened { disk_synced: false, ..harness.opened() };
        harness.scheduler.expect::<OpenRequest>("Open").await.reply(opened);
    };
    let (entry, _) = join!(client.stat(snapshot, "a"), async {
        open_unsynced().await;
        harness.worker.expect::<PathRequest>("Stat").await.reply(Entry::default())
    });
    assert!(entry.unwrap().may_be_behind);
    let (missing, ()) = join!(error_of(harness.request(STAT)), async {
        open_unsynced().await;
        harness.worker.expect::<PathRequest>("Stat").await.refuse(Code::NotFound, "no such file");
    });
    assert_contains(&missing, "404 not_found", "not synced");
    let paging = Default::default();
    let (page, _) = join!(client.list_folder_page(snapshot, "a", 1, &paging), async {
        open_unsynced().await;
        harness.worker.expect::<ListRequest>("ListFolder").await.reply(Listing::default())
    });
    assert!(page.unwrap().may_be_behind);
    let (range, _) = join!(client.read_range(snapshot, "a", 1, Some(2)), async {
        open_unsynced().await;
        let extent = Some(Extent { offset: 1, length: 2, file_size: 9 });
        harness
            .worker
            .expect::<RangeRequest>("ReadRange")
            .await
            .reply(Data { extent, ..data("bc") })
    });
    let range = range.unwrap();
    assert!(range.may_be_behind());
    assert_eq!(range.bytes().await.unwrap(), b"bc");
}

#[tokio::test]
async fn a_name_that_is_not_utf8_is_listed_exactly_and_can_be_read() {
    let harness = Harness::new().await;
    let raw = b"/\x1b[2J\n\xff";
    let (listed, _) = join!(harness.client.list_folder(Source::snapshot("sn1"), "/", 1), async {
        harness.expect_open().await;
        let path = String::from_utf8_lossy(raw).into();
        let entries = vec![Entry { path, raw_path: raw[..].into(), ..Entry::default() }];
        let listing = Listing { entries, ..Listing::default() };
        harness.worker.expect::<ListRequest>("ListFolder").await.reply(listing)
    });
    let entry = listed.unwrap().remove(0);
    assert_eq!(entry.name, "\x1b[2J\n\u{fffd}");

    // The sandbox runs, but its agent could not be given this path.
    let at = GuestPath::new(entry.path).path_base64(entry.path_base64.unwrap());
    let (file, (_, request)) = join!(harness.client.read_file(ID, at.clone()), async {
        harness.expect_open().await;
        harness.worker.expect::<PathRequest>("ReadFile").await.reply(data("found"))
    });
    assert_eq!(request.raw_path, raw[..]);
    assert_eq!(file.unwrap().bytes().await.unwrap(), b"found");
    let removed = harness.client.remove_file(ID, at).await;
    assert_eq!(removed.unwrap_err().code(), Some(Code::InvalidRequest));
}

#[tokio::test]
async fn any_path_in_base64_is_read_from_the_stored_disk() {
    let (harness, at) = (Harness::new().await, GuestPath::new("a").path_base64("YQ=="));
    let (file, _) = join!(harness.client.read_file(ID, at), async {
        harness.expect_open().await;
        harness.worker.expect::<PathRequest>("ReadFile").await.reply(data("found"))
    });
    assert_eq!(file.unwrap().bytes().await.unwrap(), b"found");
}

#[tokio::test]
async fn a_bad_query_is_refused_before_a_disk_is_opened() {
    let harness = Harness::new().await;
    for (route, cause) in [
        ("files", "`path`"),
        ("files?path=a&path_base64=YQ==", "not both"),
        ("archive?path_base64=!", "base64"),
        ("files/stat?path_base64=", "1 to 4095"),
        ("files/stat?path_base64=YQA=", "NUL"),
        ("files/list?path=a&depth=0", "`depth`"),
        ("files/list?path=a&cursor=!", "`cursor`"),
    ] {
        let error = error_of(harness.request(&format!("GET /v1/snapshots/sn1/{route}"))).await;
        assert_contains(&error, "400 invalid_request", cause);
    }
    let write = harness.request("PUT /v1/snapshots/sn1/files?path=a");
    assert_contains(&error_of(write).await, "405 method_not_allowed", "PUT");
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_readers_error_keeps_only_a_code_that_can_be_true() {
    let harness = Harness::new().await;
    for (code, start) in [
        (Code::NotOnDisk, "400 not_on_disk"),
        (Code::NotFound, "404 not_found"),
        (Code::DiskUnreadable, "422 disk_unreadable"),
        (Code::StoreUnavailable, "503 store_unavailable"),
        (Code::NoCapacity, "503 no_capacity"),
        (Code::Unauthorized, "422 disk_unreadable"),
        (Code::SandboxFailed, "422 disk_unreadable"),
    ] {
        let (error, ()) = join!(error_of(harness.request(STAT)), async {
            harness.expect_open().await;
            harness.worker.expect::<PathRequest>("Stat").await.refuse(code, "a\x1b[2Jb");
        });
        assert_contains(&error, start, "a?[2Jb");
    }
}

#[tokio::test]
async fn a_listing_that_would_never_end_is_refused() {
    let harness = Harness::new().await;
    let (listed, ()) = join!(harness.client.list_folder(Source::snapshot("sn1"), "/", 1), async {
        for _ in 0..2 {
            harness.expect_open().await;
            let looping = Listing { entries: Vec::new(), next: "a".into() };
            harness.worker.expect::<ListRequest>("ListFolder").await.reply(looping);
        }
    });
    assert_eq!(listed.unwrap_err().code(), Some(Code::DiskUnreadable));
}

#[tokio::test]
async fn a_refused_ticket_is_replaced_a_few_times() {
    let harness = Harness::new().await;
    let refuse = async |times| {
        for _ in 0..times {
            harness.expect_open().await;
            harness.worker.expect::<PathRequest>("Stat").await.refuse(Code::StaleEpoch, "expired");
        }
    };
    let (response, _) = join!(harness.request(STAT).send(), async {
        refuse(2).await;
        harness.expect_open().await;
        harness.worker.expect::<PathRequest>("Stat").await.reply(Entry::default())
    });
    assert_eq!(response.unwrap().status(), 200);
    let (error, ()) = join!(error_of(harness.request(STAT)), refuse(3));
    assert_contains(&error, "503 worker_unreachable", "try again");
}
