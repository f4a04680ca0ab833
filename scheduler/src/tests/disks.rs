//! Opening stored disks for reading, on a worker that only records what it is granted.

use bytes::Bytes;
use coppice_proto::disks::{
    GrantRequest, Granted, OpenRequest, Opened, Subject,
    disks_client::DisksClient,
    grants_server::{Grants, GrantsServer},
    open_request::Purpose,
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnixListenerStream};
use tonic::{Response, Status, transport::Server};

use super::*;

type Answers = mpsc::Sender<Result<Granted, Status>>;

/// The reads under way. Removing one ends it.
#[derive(Default)]
struct Reads(Mutex<Vec<(GrantRequest, Answers)>>);

impl Reads {
    /// Ends the latest read, and returns its images.
    fn finish(&self) -> Vec<Bytes> {
        self.0.lock().pop().unwrap().0.images
    }
}

#[tonic::async_trait]
impl Grants for Reads {
    type GrantStream = ReceiverStream<Result<Granted, Status>>;

    async fn grant(
        &self,
        request: Request<GrantRequest>,
    ) -> Result<Response<Self::GrantStream>, Status> {
        let (answers, stream) = mpsc::channel(1);
        answers.try_send(Ok(Granted { ticket: "ticket".into() })).unwrap();
        self.0.lock().push((request.into_inner(), answers));
        Ok(Response::new(stream.into()))
    }
}

impl TestCluster {
    /// Adds a worker that reads disks, and that is too small to be given a sandbox.
    async fn add_reader(&self) -> Arc<Reads> {
        let (reads, socket) = (Arc::<Reads>::default(), self.dir.path().join("grants.sock"));
        let server = Server::builder().add_service(GrantsServer::from_arc(reads.clone()));
        tokio::spawn(server.serve_with_incoming(UnixListenerStream::new(listen(&socket))));
        let endpoint = format!("unix://{}", socket.display());
        let tune = |info: &mut WorkerInfo| {
            (info.reads_disks, info.endpoint, info.memory_mib) = (true, endpoint, 1);
        };
        self.add_worker("reader", tune).await;
        reads
    }

    async fn open(&self, request: OpenRequest) -> Result<Opened, Error> {
        send!(DisksClient::new(self.channel()), open, request).await
    }

    fn head_disk(&self, sandbox: &str) -> Bytes {
        let replica = &self.scheduler.leader_now().replica;
        replica.read_local(|ledger| ledger.sandbox(TENANT, sandbox)).unwrap().head.disk
    }

    async fn shrinks_to(&self, objects: usize) {
        let collect = async || {
            self.collect().await;
            (self.objects().await.len() == objects).then_some(())
        };
        until("end of the pin", collect).await;
    }
}

fn files(subject: Subject) -> OpenRequest {
    OpenRequest { subject: Some(subject), ..OpenRequest::default() }
}

fn diff(subject: Subject) -> OpenRequest {
    OpenRequest { purpose: Purpose::Diff.into(), ..files(subject) }
}

#[tokio::test]
async fn only_a_new_worker_is_given_a_disk_and_only_for_its_tenant() {
    let cluster = TestCluster::new().await;
    let sandbox = cluster.create("box").await.id;
    let snapshot = cluster.save("box", [(0, 1)]).await;
    let refusal = cluster.open(files(Subject::snapshot(&snapshot))).await.unwrap_err();
    assert_eq!(refusal.code, Code::NoCompatibleWorker);

    let reads = cluster.add_reader().await;
    let call = Call { tenant: "other".into(), ..Call::default() };
    for subject in [Subject::snapshot(&snapshot), Subject::either(&sandbox)] {
        let mut client = DisksClient::new(cluster.channel());
        let refusal = client.open(call.request(files(subject))).await.unwrap_err();
        assert_eq!(Error::from(refusal).code, Code::NotFound);
    }
    assert!(reads.0.lock().is_empty());

    let entries = cluster.entries();
    let opened = cluster.open(files(Subject::either(&snapshot))).await.unwrap();
    assert_eq!((&*opened.worker, &*opened.ticket), ("reader", "ticket"));
    assert_eq!(reads.finish(), [cluster.head_disk("box")]);
    assert_eq!(cluster.entries(), entries);
}

#[tokio::test]
async fn a_disk_goes_only_to_a_worker_with_its_sandboxs_labels() {
    let cluster = TestCluster::new().await;
    let worker_labels = [("name".into(), "stand-in".into())].into();
    call!(cluster, create_sandbox, CreateRequest { worker_labels, ..named("box") }).await.unwrap();
    let (_reads, snapshot) = (cluster.add_reader().await, cluster.save("box", [(0, 1)]).await);
    for subject in [Subject::sandbox("box"), Subject::snapshot(&snapshot)] {
        assert_eq!(cluster.open(files(subject)).await.unwrap_err().code, Code::NoCompatibleWorker);
    }
}

#[tokio::test]
async fn a_sandbox_is_captured_only_if_it_may_have_changed() {
    let cluster = TestCluster::new().await;
    cluster.create("box").await;
    let (reads, base) = (cluster.add_reader().await, cluster.head_disk("box"));
    let captures = async || {
        cluster.worker.dirty.lock().push((0, 1));
        cluster.open(diff(Subject::sandbox("box"))).await.unwrap();
        assert_eq!(reads.finish(), [base.clone(), cluster.head_disk("box")]);
        std::mem::take(&mut *cluster.worker.dirty.lock()).is_empty()
    };
    assert_eq!([captures().await, captures().await], [true, true]);
    call!(cluster, pause, of("box")).await.unwrap();
    assert_eq!([captures().await, captures().await], [true, false]);
    let sandbox = view(cluster.resume("box").await);
    cluster.worker.kill(&sandbox, "vmm_died").await;
    assert_eq!([captures().await, captures().await], [true, false]);
    assert_eq!(cluster.get("box").await.state(), State::Failed);
}

#[tokio::test]
async fn a_deleted_disk_is_collected_only_once_its_read_has_ended() {
    let cluster = TestCluster::new().await;
    cluster.create("box").await;
    cluster.collect().await;
    let (reads, before) = (cluster.add_reader().await, cluster.objects().await.len());
    let snapshot = cluster.save("box", [(0, 1)]).await;
    cluster.suspend("box").await.unwrap();
    cluster.open(diff(Subject::sandbox("box"))).await.unwrap();

    call!(cluster, delete_sandbox, of("box")).await.unwrap();
    cluster.forget(&snapshot).await;
    cluster.collect().await;
    assert!(cluster.objects().await.len() > before);
    reads.finish();
    cluster.shrinks_to(before).await;
}

#[tokio::test]
async fn later_pages_see_the_images_of_the_first_or_are_refused() {
    let mut cluster = TestCluster::new().await;
    cluster.create("box").await;
    let reads = cluster.add_reader().await;
    let snapshot = cluster.save("box", [(0, 1)]).await;
    let mut pages = Vec::new();
    for subject in [Subject::sandbox("box"), Subject::snapshot(&snapshot)] {
        cluster.worker.dirty.lock().push((1, 1));
        let version = cluster.open(diff(subject.clone())).await.unwrap().version;
        pages.push((OpenRequest { version, ..diff(subject) }, reads.finish()));
    }

    cluster.save("box", [(1, 2)]).await;
    cluster.collect().await;
    for (next, images) in &pages {
        cluster.open(next.clone()).await.unwrap();
        assert_eq!(reads.finish(), *images);
    }
    let crossed = OpenRequest { version: pages[0].0.version.clone(), ..pages[1].0.clone() };
    assert_eq!(cluster.open(crossed).await.unwrap_err().code, Code::HistoryChanged);

    cluster.restart().await;
    let [(of_sandbox, _), (of_snapshot, images)] = pages.try_into().unwrap();
    assert_eq!(cluster.open(of_sandbox).await.unwrap_err().code, Code::HistoryChanged);
    cluster.open(of_snapshot).await.unwrap();
    assert_eq!(reads.finish(), images);
}

#[tokio::test]
async fn a_running_sandbox_is_compared_with_its_last_automatic_snapshot() {
    let cluster = TestCluster::new().await;
    cluster.create("box").await;
    let reads = cluster.add_reader().await;
    cluster.suspend("box").await.unwrap();
    let (parent, saved) =
        (view(cluster.resume("box").await).parent_snapshot, cluster.head_disk("box"));

    cluster.worker.dirty.lock().push((0, 1));
    let from = Some(Subject::either(parent.as_deref().unwrap()));
    cluster.open(OpenRequest { from, ..diff(Subject::sandbox("box")) }).await.unwrap();
    assert_eq!(reads.finish(), [saved, cluster.head_disk("box")]);
    assert_eq!(cluster.get("box").await.parent_snapshot, parent);
}
