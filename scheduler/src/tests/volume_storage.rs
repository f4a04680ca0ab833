//! Volumes in the bucket: what collection keeps, what verification finds, and what a restore recovers.

use coppice_proto::{
    cluster::{metering_client::MeteringClient, volumes_client::VolumesClient},
    volumes::UPLOAD_PREFIX,
};
use coppice_storage::Keyring;

use super::{
    volumes::{mount, the, version, volumes},
    *,
};
use crate::{backup, keys::Keys};

impl TestCluster {
    /// Stores one chunk as a volume's writer would, and returns a root that needs it.
    async fn upload_root(&self, name: &str) -> VolumeRoot {
        let keys = Keys::new(self.config.cluster_key.clone());
        let replica = &self.scheduler.leader().await.replica;
        let key = replica.read_local(|ledger| keys.data_key(ledger, Some(TENANT))).unwrap();
        let id = format!("{UPLOAD_PREFIX}{name}");
        let upload = self.config.store.upload(&id, key, Keyring::default());
        let tree = upload.write_bytes(name.as_bytes()).await.unwrap().to_bytes().into();
        upload.finish().await.unwrap();
        VolumeRoot { tree, bytes: name.len() as u64, entries: 0 }
    }

    async fn commit_root(&self, writer: &Sandbox, root: VolumeRoot) {
        let commit =
            VolumeCommit { root: Some(root), uploaded_bytes: 7, ..self.next_commit(writer, 0, 0) };
        assert!(self.send_commit(commit).await.unwrap().accepted);
    }

    async fn commit_named(&self, writer: &Sandbox, name: &str) -> VolumeRoot {
        let root = self.upload_root(name).await;
        self.commit_root(writer, root.clone()).await;
        root
    }

    /// The names of the roots that a round of collection leaves.
    async fn kept_roots(&self) -> Vec<String> {
        self.collect().await;
        let objects = self.config.store.objects().await.unwrap();
        let ids = objects.iter().filter_map(|it| it.name.upload_id().strip_prefix(UPLOAD_PREFIX));
        let mut names = Vec::from_iter(ids.map(String::from));
        names.sort();
        names
    }

    async fn volume_records(&self) -> usize {
        self.config.store.object_dir("volumes").names().await.unwrap().len()
    }
}

#[tokio::test]
async fn collection_keeps_heads_versions_and_what_mounts_hold_and_nothing_else() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    let writer = cluster.mounter([mount("data", "/data")]).await;
    let gone = cluster.commit_named(&writer, "gone").await;
    cluster.commit_named(&writer, "version").await;
    volumes!(cluster, create_version, version("data", "v1")).await.unwrap();
    let open = cluster.commit_named(&writer, "open").await;
    cluster.commit_named(&writer, "head").await;
    cluster.upload_root("uploading").await;
    let uploads = vec![format!("{UPLOAD_PREFIX}uploading")];
    let pins = PinnedObjects { images: vec![open.tree], uploads };
    cluster.worker.volume_pins.send_replace(Some(pins.clone()));
    assert_eq!(cluster.kept_roots().await, ["head", "open", "uploading", "version"]);

    // A pin that is damaged or malformed holds up nothing, and costs the others nothing.
    let images = [pins.images, vec![gone.tree, "junk".into()]].concat();
    cluster.worker.volume_pins.send_replace(Some(PinnedObjects { images, uploads: Vec::new() }));
    assert_eq!(cluster.kept_roots().await, ["head", "open", "version"]);

    cluster.worker.volume_pins.send_replace(Some(PinnedObjects::default()));
    call!(cluster, delete_sandbox, of(&writer.id)).await.unwrap();
    volumes!(cluster, delete_volume, the("data")).await.unwrap();
    assert_eq!(cluster.kept_roots().await, [""; 0]);
    assert_eq!(cluster.volume_records().await, 0);
}

#[tokio::test]
async fn a_root_that_is_replaced_while_workers_are_asked_is_kept() {
    let cluster = TestCluster::new().await;
    cluster.empty_volume("data").await;
    let writer = cluster.mounter([mount("data", "/data")]).await;
    cluster.commit_named(&writer, "first").await;
    let (brief, last) = (cluster.upload_root("brief").await, cluster.upload_root("last").await);

    let pins = &cluster.worker.volume_pins;
    pins.send_replace(None);
    let commit_meanwhile = async {
        until("the question", async || (pins.receiver_count() > 0).then_some(())).await;
        cluster.commit_root(&writer, brief).await;
        cluster.commit_root(&writer, last).await;
        pins.send_replace(Some(PinnedObjects::default()));
    };
    let (kept, ()) = tokio::join!(cluster.kept_roots(), commit_meanwhile);
    assert_eq!(kept, ["brief", "first", "last"]);
    assert_eq!(cluster.kept_roots().await, ["last"]);
    assert_eq!(cluster.volume_records().await, 1);
}

#[tokio::test]
async fn a_silent_worker_holds_up_the_collection_of_volumes_only_while_it_may_commit() {
    let cluster = TestCluster::new().await;
    cluster.add_worker("idle", |info| info.endpoint = "unix:///nonexistent".into()).await;
    cluster.upload_root("first").await;
    assert_eq!(cluster.kept_roots().await, [""; 0]);

    // The template is built on a worker that answers.
    let on = |name: &str| BTreeMap::from([("name".into(), name.into())]);
    let warm = CreateRequest { worker_labels: on("stand-in"), ..CreateRequest::default() };
    call!(cluster, create_sandbox, warm).await.unwrap();
    cluster.empty_volume("data").await;
    let volumes = vec![mount("data", "/data")];
    let request = CreateRequest { volumes, worker_labels: on("idle"), ..CreateRequest::default() };
    let writer = view(call!(cluster, create_sandbox, request).await);
    cluster.upload_root("second").await;
    assert_eq!(cluster.kept_roots().await, ["second"]);
    // It may still be committing what its guest had closed.
    call!(cluster, delete_sandbox, of(&writer.id)).await.unwrap();
    assert_eq!(cluster.kept_roots().await, ["second"]);
}

#[tokio::test]
async fn volumes_are_verified_and_billed() {
    let cluster = TestCluster::new().await;
    let id = cluster.empty_volume("data").await;
    let writer = cluster.mounter([mount("data", "/data")]).await;
    cluster.commit_named(&writer, "first").await;
    volumes!(cluster, create_version, version("data", "v1")).await.unwrap();
    cluster.collect().await;
    let mut chunks = cluster.config.store.objects().await.unwrap();
    chunks.retain(|it| it.name.upload_id().starts_with(UPLOAD_PREFIX));

    let query = UsageRequest { by: "sandbox".into(), ..UsageRequest::default() };
    let usage = send!(MeteringClient::new(cluster.channel()), get_usage, query).await.unwrap();
    assert_eq!((usage.items[0].uploaded_bytes, usage.stored[0].bytes), (7, chunks[0].size));

    assert_eq!(cluster.faults().await, [""; 0]);
    cluster.config.store.delete(&[chunks.remove(0).name]).await.unwrap();
    assert_eq!(cluster.faults().await, [format!("volume {id}"), format!("volume {id}@v1")]);
}

#[tokio::test]
async fn a_restore_recovers_every_answered_commit_and_keeps_the_backups_as_a_version() {
    let mut cluster = TestCluster::new().await;
    let (kept, replaced) = (cluster.empty_volume("kept").await, cluster.empty_volume("new").await);
    let writer = cluster.mounter([mount("kept", "/data")]).await;
    cluster.commit_named(&writer, "a").await;
    let backup = cluster.back_up().await;
    cluster.commit_named(&writer, "bb").await;
    volumes!(cluster, delete_volume, the("new")).await.unwrap();
    let new = cluster.empty_volume("new").await;
    cluster.commit_named(&cluster.mounter([mount("new", "/data")]).await, "cccc").await;
    assert_eq!(cluster.kept_roots().await, ["a", "bb", "cccc"]);
    cluster.commit_named(&writer, "ddd").await;
    let revision = cluster.next_commit(&writer, 0, 0).base;
    cluster.stop().await;

    // The records open under a new cluster key too.
    let former = std::mem::replace(&mut cluster.config.cluster_key, ClusterKey::generate());
    cluster.config.data_dir = tempfile::tempdir_in(&cluster.dir).unwrap().keep();
    let restored = backup::restore(&cluster.config, None, Some(&former)).await.unwrap();
    assert_eq!((restored.recovered_volumes, restored.missing_chunks), (2, 0));
    (cluster.scheduler, cluster.server) =
        TestCluster::serve(&cluster.config, cluster.dir.path()).await;

    let found = async |volume: &str| {
        let volume = volumes!(cluster, get_volume, the(volume)).await.unwrap();
        (volume.id, volume.bytes)
    };
    assert_eq!([found("kept").await, found("new").await], [(kept, 3), (new, 4)]);
    assert_eq!(found(&replaced).await.1, 0);
    assert_eq!(volumes!(cluster, get_version, version("kept", &backup)).await.unwrap().bytes, 1);
    assert!(cluster.next_commit(&writer, 0, 0).base > revision);
    assert_eq!(cluster.faults().await, [""; 0]);
}
