//! Diffs and patches.

use coppice_client::Source;
use coppice_proto::{
    Code,
    agent::{Data, entry::Kind},
    api::{Aspect, DiffChange, DiffOptions, EntryKind},
    disks::{DiffEntry, DiffPage, DiffRequest, PatchRequest, Subject, diff_entry::Attributes},
};
use tokio::join;

use super::harness::*;
use crate::limits::Limits;

fn file() -> Attributes {
    Attributes { kind: Kind::File.into(), size: 3, mode: 0o644, ..Attributes::default() }
}

fn entry(path: &str, before: Option<Attributes>, after: Option<Attributes>) -> DiffEntry {
    DiffEntry { path: path.into(), before, after, ..DiffEntry::default() }
}

fn last_page(entries: Vec<DiffEntry>) -> DiffPage {
    DiffPage { entries, ..DiffPage::default() }
}

#[tokio::test]
async fn later_pages_compare_the_disks_that_the_first_one_did() {
    let harness = Harness::new().await;
    let options = DiffOptions::default().from("old").path("/a").exclude("*.o").exclude("x y&z");
    let (all, ()) = join!(harness.client.diff("web", &options), async {
        let open = harness.expect_open().await;
        assert_eq!(open.subject, Some(Subject::sandbox("web")));
        assert!(open.from == Some(Subject::either("old")) && open.version.is_empty());
        let first =
            DiffPage { entries: vec![entry("/a/b", None, Some(file()))], next: "\0".into() };
        let (_, request) = harness.worker.expect::<DiffRequest>("Diff").await.reply(first);
        let filter = request.filter.unwrap();
        assert_eq!((&filter.path, &filter.exclude), (&"/a".to_owned(), &options.exclude));

        assert_eq!(harness.expect_open().await.version, harness.opened().version);
        let second = last_page(vec![entry("/a/c", Some(file()), None)]);
        let (_, request) = harness.worker.expect::<DiffRequest>("Diff").await.reply(second);
        assert_eq!(request.after, "\0");
    });
    let all = all.unwrap();
    let seen = Vec::from_iter(all.iter().map(|it| (&*it.path, it.change, it.kind, it.size)));
    let expected = [("/a/b", DiffChange::Added), ("/a/c", DiffChange::Removed)];
    assert_eq!(seen, expected.map(|(path, change)| (path, change, EntryKind::File, 3)));
}

#[tokio::test]
async fn a_modified_path_says_what_changed() {
    let harness = Harness::new().await;
    let link = |target: &str| Attributes {
        kind: Kind::Symlink.into(),
        target: Some(target.into()),
        ..file()
    };
    let cases = [
        (file(), file(), true, vec![Aspect::Content]),
        (file(), Attributes { mode: 0o755, ..file() }, false, vec![Aspect::Mode]),
        (file(), Attributes { gid: 7, ..file() }, true, vec![Aspect::Content, Aspect::Owner]),
        (link("a"), link("b"), true, vec![Aspect::Target]),
        (file(), link("b"), true, vec![Aspect::Kind]),
    ];
    let entries = cases.iter().cloned().map(|(before, after, content_changed, _)| DiffEntry {
        content_changed,
        ..entry("/a", Some(before), Some(after))
    });
    let options = DiffOptions::default();
    let (all, _) = join!(harness.client.diff(Source::snapshot("sn1"), &options), async {
        assert_eq!(harness.expect_open().await.from, None);
        harness.worker.expect::<DiffRequest>("Diff").await.reply(last_page(entries.collect()))
    });
    let changed = Vec::from_iter(all.unwrap().into_iter().map(|entry| entry.changed));
    assert_eq!(changed, cases.map(|(.., aspects)| aspects));
}

#[tokio::test]
async fn a_page_that_makes_no_sense_is_refused() {
    let harness = Harness::new().await;
    let added = entry("/a", None, Some(file()));
    for entries in [
        vec![added.clone(), added],
        vec![entry("/a", None, None)],
        vec![entry("../a", None, Some(file()))],
        vec![entry(&"/a".repeat(1 << 20), None, Some(file()))],
    ] {
        let request = harness.request("GET /v1/sandboxes/web/diff?limit=1");
        let (error, _) = join!(error_of(request), async {
            harness.expect_open().await;
            harness.worker.expect::<DiffRequest>("Diff").await.reply(last_page(entries))
        });
        assert_contains(&error, "422 disk_unreadable", "reader");
    }
}

#[tokio::test]
async fn a_bad_query_is_refused_before_the_sandbox_is_captured() {
    let harness = Harness::new().await;
    for (route, cause) in [
        ("diff?path=src".into(), "absolute"),
        ("diff?path=/a%00".into(), "NUL"),
        ("diff?from=".into(), "`from` is empty"),
        ("diff?from=a&from=b".into(), "more than once"),
        ("diff?cursor=YQ".into(), "`cursor`"),
        ("diff?limit=1001".into(), "`limit`"),
        ("patch?limit=1".into(), "no query parameter"),
        ("patch?exclude=".into(), "`exclude` is empty"),
        (format!("patch?exclude={}", "a".repeat(1025)), "1024"),
        (format!("diff?{}", "exclude=a&".repeat(65)), "65 times"),
    ] {
        let error = error_of(harness.request(&format!("GET /v1/sandboxes/web/{route}"))).await;
        assert_contains(&error, "400 invalid_request", cause);
    }
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_patch_keeps_its_bytes_and_counts_as_a_stream() {
    let harness = Harness::with_limits(Limits { open_streams: 1, ..Limits::DEFAULT }).await;
    let options = DiffOptions::default();
    let (patch, pieces) = join!(harness.client.patch(ID, &options), async {
        harness.expect_open().await;
        let (pieces, _) = harness.worker.expect::<PatchRequest>("Patch").await.accept();
        pieces.send(Data { bytes: b"+\xff\n"[..].into(), ..Data::default() }).await;
        pieces
    });
    let second = harness.client.diff(ID, &options).await;
    assert_eq!(second.unwrap_err().code(), Some(Code::LimitExceeded));
    drop(pieces);
    assert_eq!(patch.unwrap().bytes().await.unwrap(), b"+\xff\n");
}
