//! What a key that is limited to a sandbox or to labels can reach, and the ways that it might try to
//! reach more.

use coppice_proto::{
    cluster::ApiKey as KeyRecord,
    disks::{OpenRequest, Subject, disks_client::DisksClient, open_request::Purpose},
};

use super::{
    access::{secret, using},
    child_keys::{AsCaller, call_as, for_sandbox, for_team, labels, with_scope},
    *,
};

/// A sandbox and a snapshot of each of two teams, and the two kinds of key that reach only ours.
struct Teams {
    cluster: TestCluster,
    root: KeyRecord,
    by_label: KeyRecord,
    by_sandbox: KeyRecord,
    our_snapshot: String,
    their_snapshot: String,
}

impl Teams {
    async fn new() -> Self {
        let cluster = TestCluster::new().await;
        for (name, team) in [("ours", "a"), ("theirs", "b")] {
            let create = CreateRequest { labels: labels(&[("team", team)]), ..named(name) };
            call!(cluster, create_sandbox, create).await.unwrap();
        }
        // Its own labels do not put a snapshot within reach.
        let (sandbox, labels) = ("theirs".into(), labels(&[("team", "a")]));
        let theirs = CreateSnapshotRequest { sandbox, labels, ..Default::default() };
        let root = cluster.full_key().await;
        Self {
            by_label: cluster.child(&root, for_team("a")).await,
            by_sandbox: cluster.child(&root, for_sandbox("ours")).await,
            our_snapshot: cluster.snapshot("ours").await.unwrap().id,
            their_snapshot: call!(cluster, create_snapshot, theirs).await.unwrap().id,
            root,
            cluster,
        }
    }
}

fn code<T>(outcome: Result<T, Error>) -> Option<Code> {
    outcome.err().map(|error| error.code)
}

fn relabel(sandbox: &str, change: MapChange) -> UpdateRequest {
    UpdateRequest { sandbox: sandbox.into(), labels: Some(change), ..Default::default() }
}

fn to_team(team: &str) -> MapChange {
    MapChange { set: labels(&[("team", team)]), ..Default::default() }
}

fn one_copy(sandbox: &str) -> BranchRequest {
    BranchRequest { sandbox: sandbox.into(), count: 1, ..Default::default() }
}

fn from_snapshot(snapshot: &str) -> CreateRequest {
    let source = Some(create_request::Source::Snapshot(snapshot.into()));
    CreateRequest { source, ..Default::default() }
}

#[tokio::test]
async fn what_is_out_of_reach_looks_as_if_it_did_not_exist() {
    let Teams { cluster, by_label, by_sandbox, their_snapshot, .. } = &Teams::new().await;
    for key in [by_label, by_sandbox] {
        let errors = async |sandbox: &str, snapshot: &str| {
            macro_rules! errors {
                ($($method:ident: $message:expr,)*) => {
                    vec![$(call_as!(cluster, key, $method, $message).await.map(drop).unwrap_err()),*]
                };
            }
            let (id, ours) = (|| sandbox.to_owned(), || "ours".to_owned());
            let of_snapshot = || SnapshotRequest { snapshot: snapshot.into() };
            let mut errors = errors! {
                get_sandbox: of(sandbox),
                update_sandbox: relabel(sandbox, to_team("a")),
                delete_sandbox: of(sandbox),
                pause: of(sandbox),
                suspend: SuspendRequest { sandbox: id(), ..Default::default() },
                resume: ResumeRequest { sandbox: id(), ..Default::default() },
                wake: of(sandbox),
                undo: UndoRequest { sandbox: id(), steps: 1 },
                branch: one_copy(sandbox),
                branch: BranchRequest { snapshot: Some(snapshot.into()), ..one_copy("ours") },
                rollback: RollbackRequest { sandbox: ours(), snapshot: snapshot.into() },
                list_steps: ListStepsRequest { sandbox: id(), ..Default::default() },
                revoke_tokens: of(sandbox),
                set_network: SetNetworkRequest { sandbox: id(), network: None },
                create_snapshot: CreateSnapshotRequest { sandbox: id(), ..Default::default() },
                keep_snapshot: KeepSnapshotRequest { snapshot: snapshot.into(), ..Default::default() },
                get_snapshot: of_snapshot(),
                delete_snapshot: of_snapshot(),
                export_disk: of_snapshot(),
                create_child_key: for_sandbox(sandbox),
            };
            for other in [Subject::either(sandbox), Subject::either(snapshot)] {
                let files = OpenRequest { subject: Some(other.clone()), ..Default::default() };
                let (subject, purpose) = (Some(Subject::sandbox("ours")), Purpose::Diff.into());
                let diff =
                    OpenRequest { subject, from: Some(other), purpose, ..Default::default() };
                for request in [files, diff] {
                    let mut disks = DisksClient::new(cluster.channel());
                    errors.push(disks.open(key.call().request(request)).await.unwrap_err().into());
                }
            }
            assert!(errors.iter().all(|error| error.code == Code::NotFound), "{errors:#?}");
            let anonymous = |it: &Error| it.message.replace(snapshot, "?").replace(sandbox, "?");
            Vec::from_iter(errors.iter().map(anonymous))
        };
        assert_eq!(errors("theirs", their_snapshot).await, errors("absent", "missing").await);
    }
    let create = call_as!(cluster, by_label, create_sandbox, from_snapshot(their_snapshot));
    assert_eq!(code(create.await), Some(Code::NotFound));
    let their_id = cluster.get("theirs").await.id;
    let taken = call_as!(cluster, by_label, create_sandbox, named("theirs")).await.unwrap_err();
    assert!(taken.code == Code::NameTaken && !taken.message.contains(&their_id), "{taken}");
}

#[tokio::test]
async fn lists_events_and_bulk_deletes_hold_only_what_is_within_reach() {
    let Teams { cluster, by_label, by_sandbox, our_snapshot, .. } = &Teams::new().await;
    for key in [by_label, by_sandbox] {
        let sandboxes = call_as!(cluster, key, list_sandboxes, ListSandboxesRequest::default());
        let sandboxes = sandboxes.await.unwrap().items;
        assert_eq!(Vec::from_iter(sandboxes.iter().map(Sandbox::name)), ["ours"]);
        let snapshots = async |sandbox: Option<&str>| {
            let request =
                ListSnapshotsRequest { sandbox: sandbox.map(Into::into), ..Default::default() };
            let page = call_as!(cluster, key, list_snapshots, request).await.unwrap();
            Vec::from_iter(page.items.into_iter().map(|snapshot| snapshot.id))
        };
        assert_eq!(snapshots(None).await, [our_snapshot.as_str()]);
        assert_eq!(snapshots(Some(&cluster.get("theirs").await.id)).await, [""; 0]);

        let events = call_as!(cluster, key, watch_events, WatchEventsRequest::default());
        let mut events = events.await.unwrap();
        for sandbox in ["theirs", "ours"] {
            call!(cluster, pause, of(sandbox)).await.unwrap();
            cluster.resume(sandbox).await.unwrap();
        }
        assert_eq!(next_change(&mut events).await.1.name(), "ours");
    }
    let running = SandboxFilter { state: Some(State::Running.into()), ..Default::default() };
    call_as!(cluster, by_label, delete_sandboxes, running).await.unwrap();
    assert_eq!(Vec::from_iter(cluster.list().await.iter().map(Sandbox::name)), ["theirs"]);
}

#[tokio::test]
async fn all_that_a_key_makes_stays_within_its_reach_and_records_the_key() {
    let Teams { cluster, by_label, by_sandbox, our_snapshot, .. } = &Teams::new().await;
    let made = view(call_as!(cluster, by_label, create_sandbox, from_snapshot(our_snapshot)).await);
    let mut copies = call_as!(cluster, by_label, branch, one_copy("ours")).await.unwrap().items;
    for sandbox in [made, copies.remove(0).sandbox.unwrap()] {
        assert_eq!(
            (sandbox.created_by(), &sandbox.labels),
            (&*by_label.id, &labels(&[("team", "a")]))
        );
    }

    let elsewhere = || labels(&[("team", "b")]);
    let create = CreateRequest { labels: elsewhere(), ..Default::default() };
    let branch = BranchRequest { labels: elsewhere(), ..one_copy("ours") };
    let clear = MapChange { clear: true, ..Default::default() };
    let takes_labels =
        CreateSnapshotRequest { sandbox: "ours".into(), take_labels: true, ..Default::default() };
    let refusals = [
        code(call_as!(cluster, by_label, create_sandbox, create).await),
        code(call_as!(cluster, by_label, branch, branch).await),
        code(call_as!(cluster, by_label, update_sandbox, relabel("ours", to_team("b"))).await),
        code(call_as!(cluster, by_label, update_sandbox, relabel("ours", clear)).await),
        code(call_as!(cluster, by_label, create_snapshot, takes_labels).await),
        code(call_as!(cluster, by_sandbox, create_sandbox, CreateRequest::default()).await),
        code(call_as!(cluster, by_sandbox, branch, one_copy("ours")).await),
    ];
    assert_eq!(refusals, [Some(Code::Forbidden); 7]);
}

#[tokio::test]
async fn a_sandbox_and_its_snapshots_follow_its_labels() {
    let Teams { cluster, by_label, our_snapshot, their_snapshot, .. } = &Teams::new().await;
    let visitor = cluster.child(by_label, for_sandbox("ours")).await;
    call!(cluster, update_sandbox, relabel("ours", to_team("b"))).await.unwrap();
    call!(cluster, update_sandbox, relabel("theirs", to_team("a"))).await.unwrap();
    let snapshot = |id: &String| {
        call_as!(cluster, by_label, get_snapshot, SnapshotRequest { snapshot: id.clone() })
    };
    assert_eq!(code(snapshot(our_snapshot).await), Some(Code::NotFound));
    assert_eq!(code(snapshot(their_snapshot).await), None);
    let by_visitor = call_as!(cluster, visitor, get_sandbox, of("ours"));
    assert_eq!(code(by_visitor.await), Some(Code::NotFound), "its parent no longer reaches it");
}

#[tokio::test]
async fn a_limited_key_keeps_a_policy_that_names_a_secret_but_sets_none() {
    let Teams { cluster, by_label, .. } = &Teams::new().await;
    call!(cluster, set_secret, secret("KEY", "swordfish")).await.unwrap();
    let policy = |network| SetNetworkRequest { sandbox: "ours".into(), network };
    for name in ["KEY", "ABSENT"] {
        let create = CreateRequest { network: using(name), ..Default::default() };
        let branch = BranchRequest { network: using(name), ..one_copy("ours") };
        let refusals = [
            code(call_as!(cluster, by_label, create_sandbox, create).await),
            code(call_as!(cluster, by_label, branch, branch).await),
            code(call_as!(cluster, by_label, set_network, policy(using(name))).await),
            code(call_as!(cluster, by_label, set_secret, secret(name, "marlin")).await),
            code(call_as!(cluster, by_label, list_secrets, Empty {}).await),
        ];
        assert_eq!(refusals, [Some(Code::Forbidden); 5]);
    }
    call!(cluster, set_network, policy(using("KEY"))).await.unwrap();
    call_as!(cluster, by_label, set_network, policy(using("KEY"))).await.unwrap();
    call_as!(cluster, by_label, set_network, policy(None)).await.unwrap();
}

#[tokio::test]
async fn a_key_that_only_reads_wakes_and_changes_nothing() {
    let Teams { cluster, root, .. } = &Teams::new().await;
    let reader = cluster.child(root, with_scope(Scope::Read)).await;
    let suspend = SuspendRequest { sandbox: "ours".into(), wakeable: true, ..Default::default() };
    call!(cluster, suspend, suspend).await.unwrap();
    assert_eq!(code(call_as!(cluster, reader, wake, of("ours")).await), Some(Code::Forbidden));
    let delete = call_as!(cluster, reader, delete_sandbox, of("ours"));
    assert_eq!(code(delete.await), Some(Code::Forbidden));
    let sandbox = view(call_as!(cluster, reader, get_sandbox, of("ours")).await);
    assert_eq!(sandbox.state(), State::Suspended);
}
