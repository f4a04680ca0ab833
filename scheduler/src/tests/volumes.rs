//! Volumes: their records, their writers' commits, and what sandboxes and keys may do with them.
//! A root here is told apart by its size, and names no chunk.

use coppice_proto::cluster::{
    assigned_mount::Content,
    create_volume_request::Source,
    mount::OnBranch,
    poll_heads_request::Known,
    volume_commit::{Mount as MountWriter, Writer},
    volume_heads_client::VolumeHeadsClient,
    volume_tickets_server::{VolumeTickets, VolumeTicketsServer},
    volumes_client::VolumesClient,
};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{Response, Status, transport::Server};

use super::{
    child_keys::{AsCaller, any_key, call_as, for_team},
    *,
};

macro_rules! volumes {
    ($cluster:expr, $($call:tt)*) => { send!(VolumesClient::new($cluster.channel()), $($call)*) };
}
pub(super) use volumes;

fn sized(bytes: u64) -> Option<VolumeRoot> {
    Some(VolumeRoot { bytes, ..VolumeRoot::default() })
}

pub fn mount(volume: &str, path: &str) -> Mount {
    Mount { volume: volume.into(), path: path.into(), ..Mount::default() }
}

fn read_only(volume: &str, path: &str) -> Mount {
    Mount { read_only: true, ..mount(volume, path) }
}

fn copied(volume: &str, path: &str) -> Mount {
    Mount { on_branch: OnBranch::Copy.into(), ..mount(volume, path) }
}

fn mounting(volumes: impl Into<Vec<Mount>>) -> CreateRequest {
    CreateRequest { volumes: volumes.into(), ..CreateRequest::default() }
}

pub fn the(volume: &str) -> VolumeRequest {
    VolumeRequest { volume: volume.into() }
}

pub fn version(volume: &str, version: &str) -> VersionRequest {
    VersionRequest { volume: volume.into(), version: version.into() }
}

fn copy_of(name: &str, reference: &str) -> CreateVolumeRequest {
    CreateVolumeRequest { name: name.into(), source: Some(Source::From(reference.into())) }
}

fn one_copy(sandbox: &Sandbox) -> BranchRequest {
    BranchRequest { sandbox: sandbox.id.clone(), count: 1, ..BranchRequest::default() }
}

fn code<T>(outcome: Result<T, Error>) -> Option<Code> {
    outcome.err().map(|error| error.code)
}

impl TestCluster {
    pub async fn empty_volume(&self, name: &str) -> String {
        let request = CreateVolumeRequest { name: name.into(), source: None };
        volumes!(self, create_volume, request).await.unwrap().id
    }

    pub async fn mounter(&self, volumes: impl Into<Vec<Mount>>) -> Sandbox {
        view(call!(self, create_sandbox, mounting(volumes)).await)
    }

    async fn size_of(&self, volume: &str) -> u64 {
        volumes!(self, get_volume, the(volume)).await.unwrap().bytes
    }

    /// A commit of this size on the volume's latest revision, by the present placement's mount.
    pub fn next_commit(&self, sandbox: &Sandbox, index: usize, bytes: u64) -> VolumeCommit {
        self.scheduler.leader_now().replica.read_local(|ledger| {
            let row = ledger.sandboxes.get(&sandbox.id).unwrap();
            let Mount { volume, path, .. } = row.settings.mounts[index].clone();
            VolumeCommit {
                worker: row.worker().unwrap().into(),
                base: ledger.volumes.get(&volume).unwrap().revision,
                volume,
                writer: Some(Writer::Mount(MountWriter {
                    sandbox: row.id,
                    epoch: row.epoch,
                    path,
                })),
                id: rand::random(),
                root: sized(bytes),
                uploaded_bytes: 0,
            }
        })
    }

    pub fn send_commit(
        &self,
        commit: VolumeCommit,
    ) -> impl Future<Output = Result<CommitReply, Error>> + use<> {
        send!(VolumeHeadsClient::new(self.channel()), commit, commit)
    }

    async fn write_root(&self, sandbox: &Sandbox, index: usize, bytes: u64) {
        assert!(self.send_commit(self.next_commit(sandbox, index, bytes)).await.unwrap().accepted);
    }

    /// What the worker was told of a sandbox's mounts at its latest start.
    fn started_with(&self, sandbox: &Sandbox) -> Vec<AssignedMount> {
        self.worker.started_mounts.lock()[&sandbox.id].clone()
    }

    async fn roll_back(&self, sandbox: &Sandbox, snapshot: String) {
        let request = RollbackRequest { sandbox: sandbox.id.clone(), snapshot };
        call!(self, rollback, request).await.unwrap();
    }
}

#[tokio::test]
async fn a_volume_is_versioned_copied_and_put_back_within_its_quota() {
    let mut cluster = TestCluster::new().await;
    cluster.set_quota(Quota { volume_bytes: Some(100), ..Quota::default() }).await;
    cluster.empty_volume("data").await;
    let writer = cluster.mounter([mount("data", "/data")]).await;
    cluster.write_root(&writer, 0, 40).await;
    volumes!(cluster, create_version, version("data", "v1")).await.unwrap();
    cluster.write_root(&writer, 0, 10).await;

    let copy = volumes!(cluster, create_volume, copy_of("old", "data@v1"), "once").await.unwrap();
    let again = volumes!(cluster, create_volume, copy_of("old", "data@v1"), "once").await.unwrap();
    assert_eq!((copy.bytes, &again), (40, &copy));
    assert_eq!(volumes!(cluster, restore_version, version("data", "v1")).await.unwrap().bytes, 40);
    let refusals = [
        code(volumes!(cluster, create_volume, copy_of("old", "data")).await),
        code(volumes!(cluster, create_version, version("data", "v1")).await),
        code(volumes!(cluster, create_volume, copy_of("third", "data")).await),
        code(volumes!(cluster, create_volume, copy_of("third", "data@v2")).await),
        code(volumes!(cluster, create_volume, copy_of("a@b", "data")).await),
    ];
    let expected = [
        Code::NameTaken,
        Code::NameTaken,
        Code::QuotaExceeded,
        Code::NotFound,
        Code::InvalidRequest,
    ];
    assert_eq!(refusals, expected.map(Some));

    // What a guest has been told is written is never refused, and the head gives the limit.
    let over = cluster.send_commit(cluster.next_commit(&writer, 0, 70)).await.unwrap();
    assert_eq!((over.accepted, over.head.unwrap().limit_bytes), (true, 60));
    cluster.scheduler.leader().await.replica.dump().await;
    cluster.restart().await;
    let tenant = admin!(cluster, list_tenants, Empty {}).await.unwrap().items.remove(0);
    assert_eq!(tenant.volume_bytes, 110);
    let versions = ListVersionsRequest { volume: "data".into(), ..Default::default() };
    assert_eq!(volumes!(cluster, list_versions, versions).await.unwrap().items[0].bytes, 40);
}

#[tokio::test]
async fn what_is_mounted_cannot_be_deleted() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    volumes!(cluster, create_version, version("data", "v1")).await.unwrap();
    let reader = cluster.mounter([mount("data@v1", "/data/")]).await;
    let AssignedMount { mount, content, .. } = cluster.started_with(&reader).remove(0);
    assert!(mount.is_some_and(|it| it.read_only && it.path == "/data" && it.name() == "data"));
    assert!(matches!(content, Some(Content::Pinned(_))));

    cluster.suspend(&reader.id).await.unwrap();
    for refusal in [
        volumes!(cluster, delete_volume, the("data")).await.unwrap_err(),
        volumes!(cluster, delete_version, version("data", "v1")).await.unwrap_err(),
    ] {
        assert!(
            refusal.code == Code::Conflict && refusal.message.contains(&reader.id),
            "{refusal}"
        );
    }
    call!(cluster, delete_sandbox, of(&reader.id)).await.unwrap();
    volumes!(cluster, delete_volume, the("data")).await.unwrap();
    let replica = &cluster.scheduler.leader_now().replica;
    assert_eq!(replica.read_local(|it| it.volumes.len() + it.volume_versions.len()), 0);
}

#[tokio::test]
async fn mounts_that_cannot_work_are_refused() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    volumes!(cluster, create_version, version("data", "v1")).await.unwrap();
    let paths = ["", "/", "data", "/a/../b", "/a//b", "/proc", "/dev/shm", "/a\n"];
    let mut bad = Vec::from(paths.map(|path| vec![mount("data", path)]));
    bad.extend([
        vec![mount("data", "/a"), mount("data", "/a/b")],
        vec![mount("data", "/a"), copied("data", "/b")],
        vec![copied("data@v1", "/a")],
        Vec::from_iter((0..9).map(|number| mount("data", &format!("/{number}")))),
    ]);
    for mounts in bad {
        let refusal = code(call!(cluster, create_sandbox, mounting(mounts.clone())).await);
        assert_eq!(refusal, Some(Code::InvalidRequest), "{mounts:?}");
    }
    cluster.mounter([mount("data", "/a"), mount("data", "/ab"), mount("data", "/devices")]).await;

    cluster.add_worker("old", |info| info.mounts_volumes = false).await;
    let worker_labels = [("name".into(), "old".into())].into();
    let on_old = CreateRequest { worker_labels, ..mounting([mount("data", "/a")]) };
    let refusal = call!(cluster, create_sandbox, on_old).await.unwrap_err();
    assert!(refusal.message.contains("volumes needs an upgraded worker"), "{refusal}");
}

#[tokio::test]
async fn a_commit_takes_effect_once_and_only_from_a_current_writer() {
    let mut cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    let one = cluster.mounter([mount("data", "/data"), read_only("data", "/view")]).await;
    let other = cluster.mounter([mount("data", "/data")]).await;
    let (first, rival) = (cluster.next_commit(&one, 0, 1), cluster.next_commit(&other, 0, 2));
    assert!(cluster.send_commit(first.clone()).await.unwrap().accepted);
    let conflict = cluster.send_commit(rival).await.unwrap();
    assert_eq!((conflict.accepted, conflict.head.unwrap().root), (false, sized(1)));
    cluster.write_root(&other, 0, 3).await;
    cluster.restart().await;
    let repeat = cluster.send_commit(first).await.unwrap();
    assert_eq!((repeat.accepted, repeat.head.unwrap().root), (true, sized(3)));

    let before_suspend = cluster.next_commit(&one, 0, 4);
    cluster.suspend(&one.id).await.unwrap();
    cluster.resume(&one.id).await.unwrap();
    let elsewhere = VolumeCommit { worker: "other".into(), ..cluster.next_commit(&one, 0, 5) };
    let volume = cluster.empty_volume("unmounted").await;
    let unmounted = VolumeCommit { volume, ..cluster.next_commit(&one, 0, 6) };
    for commit in [before_suspend, elsewhere, unmounted, cluster.next_commit(&one, 1, 7)] {
        assert_eq!(code(cluster.send_commit(commit).await), Some(Code::StaleEpoch));
    }
    let root = Some(VolumeRoot { tree: "junk".into(), ..VolumeRoot::default() });
    let unreadable = VolumeCommit { root, ..cluster.next_commit(&one, 0, 8) };
    assert_eq!(code(cluster.send_commit(unreadable).await), Some(Code::InvalidRequest));

    let last = cluster.next_commit(&one, 0, 9);
    call!(cluster, delete_sandbox, of(&one.id)).await.unwrap();
    assert!(cluster.send_commit(last).await.unwrap().accepted, "what was closed before a delete");
    assert_eq!(cluster.size_of("data").await, 9);
}

#[tokio::test]
async fn writers_that_all_race_each_get_a_turn() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    let writers =
        futures::future::join_all([(); 6].map(|()| cluster.mounter([mount("data", "/d")]))).await;
    let add_one = async |mut commit: VolumeCommit| {
        for attempts in 1.. {
            let CommitReply { accepted, head } = cluster.send_commit(commit.clone()).await.unwrap();
            if accepted {
                return attempts;
            }
            let VolumeHead { revision, root, .. } = head.unwrap();
            (commit.id, commit.base) = (rand::random(), revision);
            commit.root = sized(root.unwrap().bytes + 1);
        }
        unreachable!()
    };
    let commits = Vec::from_iter(writers.iter().map(|writer| cluster.next_commit(writer, 0, 1)));
    let attempts: Vec<u32> = futures::future::join_all(commits.into_iter().map(add_one)).await;
    assert_eq!((cluster.size_of("data").await, attempts.iter().sum::<u32>()), (6, 11));
}

#[tokio::test]
async fn a_commit_is_answered_once_other_workers_know_of_it() {
    let cluster = TestCluster::new().await;
    let volume = cluster.empty_volume("data").await;
    let writer = cluster.mounter([mount("data", "/data")]).await;
    cluster.add_worker("far", |_| {}).await;
    let worker_labels = [("name".into(), "far".into())].into();
    let reader = CreateRequest { worker_labels, ..mounting([read_only("data", "/data")]) };
    let reader = view(call!(cluster, create_sandbox, reader).await);
    let poll = |sequence, head: &VolumeHead| {
        let VolumeHead { revision, limit_bytes, .. } = *head;
        let known = Known { sandbox: reader.id.clone(), revision, limit_bytes };
        let volumes = [(volume.clone(), known)].into();
        let request = PollHeadsRequest { worker: "far".into(), sequence, volumes };
        let heads = send!(VolumeHeadsClient::new(cluster.channel()), poll_heads, request);
        tokio::spawn(heads.map(|heads| heads.unwrap().items.pop_first().unwrap().1))
    };

    let empty = poll(1, &VolumeHead::default()).await.unwrap();
    let (news, commit) = (poll(2, &empty), cluster.next_commit(&writer, 0, 1));
    let answer = tokio::spawn(cluster.send_commit(commit));
    let head = news.await.unwrap();
    assert_eq!(head.root, sized(1));
    assert!(!answer.is_finished());
    let news = poll(3, &head);
    assert!(answer.await.unwrap().unwrap().accepted);

    // The worker hears of this one and falls silent, which must not keep it from being answered.
    cluster.write_root(&writer, 0, 2).await;
    assert_eq!(news.await.unwrap().root, sized(2));
}

#[tokio::test]
async fn a_branch_copies_as_of_its_memory_and_a_rollback_puts_back_only_that_copy() {
    let cluster = TestCluster::new().await;
    let (shared, own) = (cluster.empty_volume("shared").await, cluster.empty_volume("own").await);
    let source = cluster.mounter([mount("shared", "/shared"), copied("own", "/own")]).await;
    cluster.write_root(&source, 1, 99).await;
    *cluster.worker.seen_root.lock() = sized(5);
    let mut reply = call!(cluster, branch, one_copy(&source)).await.unwrap();
    let (snapshot, branch) = (reply.snapshot.unwrap().id, reply.items.remove(0).sandbox.unwrap());
    let copy = volumes!(cluster, get_volume, the(&branch.volumes[1].volume)).await.unwrap();
    assert_eq!((&branch.volumes[0].volume, copy.bytes), (&shared, 5));
    assert_eq!((copy.copied_from(), copy.made_for()), (&*own, &*branch.id));
    assert!(cluster.started_with(&branch).iter().all(|it| it.saved.is_some() && !it.is_continued));

    cluster.write_root(&branch, 0, 10).await;
    cluster.write_root(&branch, 1, 20).await;
    let late = [cluster.next_commit(&branch, 0, 11), cluster.next_commit(&branch, 1, 21)];
    for sandbox in [&branch, &source] {
        cluster.roll_back(sandbox, snapshot.clone()).await;
    }
    let [to_shared, to_copy] = late.map(|commit| cluster.send_commit(commit));
    assert!(to_shared.await.unwrap().accepted, "what was closed before the rollback");
    assert_eq!(code(to_copy.await), Some(Code::StaleEpoch));
    call!(cluster, delete_sandbox, of(&branch.id)).await.unwrap();
    let sizes = [&shared, &copy.id, &own].map(|volume| cluster.size_of(volume));
    assert_eq!(futures::future::join_all(sizes).await, [11, 5, 99]);
}

#[tokio::test]
async fn a_branch_that_fails_or_would_pass_the_quota_leaves_no_copy() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("own").await;
    let source = cluster.mounter([copied("own", "/own")]).await;
    cluster.write_root(&source, 0, 60).await;
    cluster.suspend(&source.id).await.unwrap();
    *cluster.worker.fault.lock() = Some(Code::StartFailed.because("no VMM"));
    let three = BranchRequest { count: 3, ..one_copy(&source) };
    assert_eq!(code(call!(cluster, branch, three).await), Some(Code::StartFailed));
    cluster.set_quota(Quota { volume_bytes: Some(100), ..Quota::default() }).await;
    assert_eq!(code(call!(cluster, branch, one_copy(&source)).await), Some(Code::QuotaExceeded));
    let all = volumes!(cluster, list_volumes, ListVolumesRequest::default()).await.unwrap();
    assert_eq!(all.items.len(), 1);
}

#[tokio::test]
async fn only_the_start_right_after_a_suspend_continues_its_sessions() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    cluster.empty_volume("other").await;
    let sandbox = cluster.mounter([mount("data", "/data")]).await;
    let session = |sandbox: &Sandbox| {
        let assigned = cluster.started_with(sandbox).remove(0);
        (assigned.saved.is_some(), assigned.is_continued)
    };
    cluster.suspend(&sandbox.id).await.unwrap();
    cluster.resume(&sandbox.id).await.unwrap();
    assert_eq!(session(&sandbox), (true, true));

    // The guest may have run during a start that failed.
    cluster.suspend(&sandbox.id).await.unwrap();
    *cluster.worker.fault.lock() = Some(Code::StartFailed.because("no VMM"));
    cluster.resume(&sandbox.id).await.unwrap_err();
    cluster.resume(&sandbox.id).await.unwrap();
    assert_eq!(session(&sandbox), (true, false));

    cluster.suspend(&sandbox.id).await.unwrap();
    let snapshot = cluster.snapshot(&sandbox.id).await.unwrap().id;
    cluster.roll_back(&sandbox, snapshot.clone()).await;
    assert_eq!(session(&sandbox), (true, false));

    let restore = async |mounts: Vec<Mount>| {
        let source = Some(create_request::Source::Snapshot(snapshot.clone()));
        view(call!(cluster, create_sandbox, CreateRequest { source, ..mounting(mounts) }).await)
    };
    assert_eq!(session(&restore(vec![mount("data", "/data")]).await), (true, false));
    assert_eq!(session(&restore(vec![mount("other", "/data")]).await), (false, false));
    assert_eq!(cluster.started_with(&restore(Vec::new()).await), []);
}

#[tokio::test]
async fn a_limited_key_has_only_the_volumes_that_were_granted_to_it() {
    let cluster = TestCluster::new().await;
    for name in ["dataset", "results", "private"] {
        cluster.empty_volume(name).await;
    }
    let volumes = [("dataset".into(), true), ("results".into(), false)].into();
    let key = CreateChildKeyRequest { volumes, ..for_team("a") };
    let key = cluster.child(&cluster.full_key().await, key).await;
    macro_rules! as_key {
        ($method:ident, $message:expr) => {
            VolumesClient::new(cluster.channel())
                .$method(key.call().request($message))
                .await
                .map_err(Error::from)
        };
    }
    let create = |mounts: Vec<Mount>| call_as!(cluster, key, create_sandbox, mounting(mounts));
    let write = |volume: &str| OpenVolumeRequest { volume: volume.into(), write: true };
    let hidden = [
        code(as_key!(get_volume, the("private"))),
        code(as_key!(open_volume, write("private"))),
        code(as_key!(create_version, version("private", "v1"))),
        code(create(vec![read_only("private", "/data")]).await),
    ];
    assert_eq!(hidden, [Some(Code::NotFound); 4]);

    let labels = key.effective_grant().labels.clone();
    let foreign = CreateRequest { labels, ..mounting([read_only("private", "/data")]) };
    let foreign = view(call!(cluster, create_sandbox, foreign).await);
    let wider = CreateChildKeyRequest { volumes: [("dataset".into(), false)].into(), ..any_key() };
    let forbidden = [
        code(create(vec![mount("dataset", "/data")]).await),
        code(as_key!(open_volume, write("dataset"))),
        code(as_key!(create_version, version("dataset", "v1"))),
        code(as_key!(create_volume, copy_of("mine", "dataset"))),
        code(as_key!(delete_volume, the("results"))),
        code(call_as!(cluster, key, branch, one_copy(&foreign)).await),
        code(call_as!(cluster, key, create_child_key, wider).await),
    ];
    assert_eq!(forbidden, [Some(Code::Forbidden); 7]);

    let mut sandbox =
        view(create(vec![read_only("dataset", "/in"), copied("results", "/out")]).await);
    for _ in 0..2 {
        let mut reply = call_as!(cluster, key, branch, one_copy(&sandbox)).await.unwrap();
        sandbox = reply.items.remove(0).sandbox.unwrap();
    }
    let listed = as_key!(list_volumes, ListVolumesRequest::default()).unwrap().into_inner().items;
    assert_eq!(Vec::from_iter(listed.iter().map(Volume::name)), ["dataset", "results", "", ""]);
    call!(cluster, delete_sandbox, of(&sandbox.id)).await.unwrap();
    as_key!(delete_volume, the(&sandbox.volumes[1].volume)).unwrap();
}

#[tokio::test]
async fn a_key_for_volumes_alone_reaches_only_the_sandboxes_that_it_makes() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    cluster.create("other").await;
    let key = CreateChildKeyRequest { volumes: [("data".into(), false)].into(), ..any_key() };
    let key = cluster.child(&cluster.full_key().await, key).await;
    let own =
        view(call_as!(cluster, key, create_sandbox, mounting([mount("data", "/data")])).await);
    let listed = call_as!(cluster, key, list_sandboxes, ListSandboxesRequest::default());
    assert_eq!(Vec::from_iter(listed.await.unwrap().items.into_iter().map(|it| it.id)), [own.id]);

    let reader = CreateChildKeyRequest { volumes: [("data".into(), true)].into(), ..any_key() };
    let reader = cluster.child(&key, reader).await;
    let listed = call_as!(cluster, reader, list_sandboxes, ListSandboxesRequest::default());
    assert_eq!(listed.await.unwrap().items, [], "its parent's sandbox can write the volume");
}

/// The tickets' calls that are under way. Removing one ends it.
#[derive(Default)]
struct FileCalls(Mutex<Vec<(IssueTicketRequest, TicketSender)>>);
type TicketSender = mpsc::Sender<Result<VolumeTicket, Status>>;

#[tonic::async_trait]
impl VolumeTickets for FileCalls {
    type IssueStream = ReceiverStream<Result<VolumeTicket, Status>>;

    async fn issue(
        &self,
        request: Request<IssueTicketRequest>,
    ) -> Result<Response<Self::IssueStream>, Status> {
        let (sender, stream) = mpsc::channel(1);
        sender
            .try_send(Ok(VolumeTicket { ticket: "ticket".into(), ..Default::default() }))
            .unwrap();
        self.0.lock().push((request.into_inner(), sender));
        Ok(Response::new(stream.into()))
    }
}

#[tokio::test]
async fn a_tickets_commits_end_with_its_call_and_with_its_key() {
    let cluster = TestCluster::new().await;
    let (calls, socket) = (Arc::<FileCalls>::default(), cluster.dir.path().join("tickets.sock"));
    let server = Server::builder().add_service(VolumeTicketsServer::from_arc(calls.clone()));
    tokio::spawn(server.serve_with_incoming(UnixListenerStream::new(listen(&socket))));
    cluster
        .add_worker("files", |info| info.endpoint = format!("unix://{}", socket.display()))
        .await;
    let (volume, key) = (cluster.empty_volume("data").await, cluster.full_key().await);
    let open = async |write| {
        let request = key.call().request(OpenVolumeRequest { volume: "data".into(), write });
        let ticket = VolumesClient::new(cluster.channel()).open_volume(request).await.unwrap();
        assert_eq!(ticket.get_ref().worker, "files");
        let IssueTicketRequest { content, write_token, .. } =
            calls.0.lock().last().unwrap().0.clone();
        let Some(issue_ticket_request::Content::Head(head)) = content else { panic!("no head") };
        write_token.map(|token| VolumeCommit {
            worker: "files".into(),
            volume: volume.clone(),
            writer: Some(Writer::Token(token)),
            id: rand::random(),
            base: head.revision,
            root: sized(head.root.unwrap().bytes + 1),
            uploaded_bytes: 0,
        })
    };
    assert_eq!(open(false).await, None);
    let commit = open(true).await.unwrap();
    for _ in 0..2 {
        assert!(cluster.send_commit(commit.clone()).await.unwrap().accepted);
    }
    calls.0.lock().clear();
    until("the ticket's end", async || code(cluster.send_commit(commit.clone()).await)).await;

    let commit = open(true).await.unwrap();
    admin!(cluster, revoke_key, KeyRequest { id: key.id.clone() }).await.unwrap();
    assert_eq!(code(cluster.send_commit(commit).await), Some(Code::Unauthorized));
    assert_eq!(cluster.size_of("data").await, 1);
}
