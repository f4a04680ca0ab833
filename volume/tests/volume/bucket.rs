//! A customer's bucket, on a real S3 server of the test's own. Starting one takes a while, so the
//! cases share it, each under its own prefix.

use std::sync::Arc;

use bytes::Bytes;
use coppice_egress::{HttpClient, OutboundConfig};
use coppice_proto::cluster::{CustomerBucket, SecretValue};
use coppice_proto::volumes::{Create, LISTING_ENTRIES, ROOT_INODE, request::Operation};
use coppice_storage::Keyring;
use coppice_tests::{ProxyMode, S3Server, until};
use coppice_volume::{
    Backend, BucketBackend, BucketConfig, Errno, Origin, SavedSession, Session,
    testing::MemoryVolume,
};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStoreExt, path::Path};

use crate::fixture::{DIRECTORY, FILE, MIB, Mount, SYMLINK, collect, random_bytes};

#[tokio::test(flavor = "multi_thread")]
async fn a_customers_bucket_is_a_volume() {
    let server = S3Server::start().await.unwrap();
    let bucket = |prefix| Bucket { server: &server, prefix, staging: MemoryVolume::new() };
    files_are_ordinary_objects(&bucket("files")).await;
    directories_follow_the_keys(&bucket("directories")).await;
    a_long_listing_has_each_name_once(&bucket("listing")).await;
    a_large_file_is_changed_in_place_with_bounded_memory(&bucket("large")).await;
    nobody_sees_a_mixture_of_two_writers(&bucket("writers")).await;
    open_files_survive_a_snapshot_and_write_nothing_old_over_something_new(&bucket("saved")).await;
    an_outage_is_waited_out_and_a_dropped_change_happens_once(&bucket("outage")).await;
    a_snapshot_keeps_a_finished_change_and_aborts_a_stuck_one(&bucket("stuck")).await;
    keys_and_address_rules_are_enforced_and_named(&bucket("access")).await;
}

struct Bucket<'a> {
    server: &'a S3Server,
    prefix: &'static str,
    /// Stands for Coppice's own store.
    staging: MemoryVolume,
}

impl Bucket<'_> {
    fn secret(&self) -> SecretValue {
        let (id, key) = self.server.credentials();
        SecretValue { name: "S3".into(), value: format!("{id}:{key}"), hosts: vec!["*".into()] }
    }

    fn config(&self) -> BucketConfig {
        let open_ranges = vec!["127.0.0.1/32".parse().unwrap()];
        BucketConfig {
            bucket: CustomerBucket {
                url: format!("s3://{}/{}", self.server.bucket(), self.prefix),
                endpoint: Some(format!("http://{}", self.server.proxy().address())),
                secret: Some("S3".into()),
                ..CustomerBucket::default()
            },
            secret: Some(self.secret()),
            http: HttpClient::new(&OutboundConfig { open_ranges, ..Default::default() }).unwrap(),
            tables: self.staging.store.tables(self.staging.key.clone(), Keyring::default()),
            memory: self.staging.memory.clone(),
        }
    }

    async fn mount(&self) -> Mount {
        self.restore(None, Origin::Restored).await
    }

    async fn restore(&self, saved: Option<&SavedSession>, origin: Origin) -> Mount {
        let backend = BucketBackend::open(self.config(), saved.map(|it| (it, origin))).await;
        Session::new(Arc::new(backend.unwrap()), false, origin, saved).into()
    }

    /// The customer's own client.
    fn client(&self, key: &str) -> (AmazonS3, Path) {
        #[expect(deprecated, reason = "ring is the only provider that is built")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let (id, secret) = self.server.credentials();
        let client = AmazonS3Builder::new()
            .with_bucket_name(self.server.bucket())
            .with_endpoint(format!("http://{}", self.server.address()))
            .with_allow_http(true)
            .with_access_key_id(id)
            .with_secret_access_key(secret);
        (client.build().unwrap(), Path::parse(format!("{}/{key}", self.prefix)).unwrap())
    }

    async fn put(&self, key: &str, data: &'static str) {
        let (client, path) = self.client(key);
        client.put(&path, data.into()).await.unwrap();
    }

    async fn get(&self, key: &str) -> Option<Bytes> {
        let (client, path) = self.client(key);
        Some(client.get(&path).await.ok()?.bytes().await.unwrap())
    }
}

async fn files_are_ordinary_objects(bucket: &Bucket<'_>) {
    let mount = bucket.mount().await;
    let odd = " a+b &<c>?%20é ";
    bucket.put(odd, "theirs").await;
    Bucket { prefix: "files-not", staging: MemoryVolume::new(), ..*bucket }
        .put("a", "outside")
        .await;
    mount.put("ours", "one").await;
    assert_eq!(mount.names(ROOT_INODE).await, [odd, "ours"]);
    assert_eq!(mount.get(odd).await, "theirs");
    assert_eq!(bucket.get("ours").await.unwrap(), "one");

    let mut file = mount.file("ours").await;
    mount.write(&mut file, 5, "two".into()).await.unwrap();
    mount.mv("ours", odd).await.unwrap();
    assert_eq!((bucket.get("ours").await, bucket.get(odd).await), (None, Some("one".into())));
    mount.publish(&file).await.unwrap();
    assert_eq!(bucket.get(odd).await.unwrap(), "one\0\0two");
    let found = mount.stat(odd).await.unwrap();
    assert_eq!((found.inode, found.version, found.size), (file.inode, file.version, 8));

    // A file that has been removed does not come back when it is closed.
    mount.truncate(&mut file, 0).await.unwrap();
    mount.delete(odd).await.unwrap();
    mount.write(&mut file, 0, "scratch".into()).await.unwrap();
    mount.publish(&file).await.unwrap();
    assert_eq!((mount.read_all(&file).await, bucket.get(odd).await), (Ok("scratch".into()), None));

    let link = Create { parent: ROOT_INODE, name: "l".into(), mode: SYMLINK, ..Create::default() };
    assert_eq!(mount.create(Create { target: "/".into(), ..link }).await, Err(Errno::EOPNOTSUPP));
    assert_eq!(mount.make("a\n", FILE).await, Err(Errno::EINVAL));
    assert_eq!(mount.lookup(ROOT_INODE, "..").await, Err(Errno::EINVAL));
}

async fn directories_follow_the_keys(bucket: &Bucket<'_>) {
    let mount = bucket.mount().await;
    bucket.put("a/b/c", "deep").await;
    mount.make("empty", DIRECTORY).await.unwrap();
    assert_eq!(mount.make("a", DIRECTORY).await, Err(Errno::EEXIST));
    let paths = async || Vec::from_iter(bucket.mount().await.tree().await.into_keys());
    assert_eq!(paths().await, ["/a", "/a/b", "/a/b/c", "/empty"]);
    assert_eq!(mount.delete("a/b").await, Err(Errno::ENOTEMPTY));
    assert_eq!(mount.mv("a/b", "b").await, Err(Errno::EXDEV));

    mount.delete("a/b/c").await.unwrap();
    mount.delete("empty").await.unwrap();
    assert_eq!(paths().await, ["/a", "/a/b"]);
    mount.delete("a/b").await.unwrap();
    assert_eq!(paths().await, ["/a"]);
}

/// The first page ends with the directory `m`, whose key comes after that of `m.txt`.
async fn a_long_listing_has_each_name_once(bucket: &Bucket<'_>) {
    let mut keys = Vec::from_iter((2..LISTING_ENTRIES).map(|number| format!("{number:03}")));
    keys.extend(["m.txt", "m/inside", "n"].map(String::from));
    let (client, _) = bucket.client("");
    let paths = keys.iter().map(|key| Path::from(format!("{}/{key}", bucket.prefix)));
    let puts = stream::iter(paths).map(async |path| client.put(&path, "x".into()).await);
    puts.buffer_unordered(16).try_collect::<Vec<_>>().await.unwrap();
    let mut names = bucket.mount().await.names(ROOT_INODE).await;
    names.sort();
    assert_eq!(
        (names.len(), &names[names.len() - 3..]),
        (keys.len(), &["m", "m.txt", "n"].map(String::from)[..])
    );
}

async fn a_large_file_is_changed_in_place_with_bounded_memory(bucket: &Bucket<'_>) {
    let staging =
        MemoryVolume { memory: coppice_volume::MemoryPool::new(0), ..MemoryVolume::new() };
    let starved = Bucket { staging, ..*bucket }.mount().await;
    let mut expected = random_bytes(1, 17 * MIB + 5).to_vec();
    let mut file = starved.file("large").await;
    starved.write(&mut file, 0, expected.clone().into()).await.unwrap();
    assert!(starved.session().backend().stats().buffered_bytes < 8 * MIB as u64);
    starved.publish(&file).await.unwrap();

    let mount = bucket.mount().await;
    let mut file = mount.file("large").await;
    mount.write(&mut file, 7 * MIB as u64 + 1, "changed".into()).await.unwrap();
    expected[7 * MIB + 1..][..7].copy_from_slice(b"changed");
    mount.publish(&file).await.unwrap();
    mount.mv("large", "moved").await.unwrap();
    assert!(bucket.get("moved").await.unwrap() == expected);
    assert!(mount.read_all(&file).await.unwrap() == expected);
}

async fn nobody_sees_a_mixture_of_two_writers(bucket: &Bucket<'_>) {
    let (first, second) = (bucket.mount().await, bucket.mount().await);
    first.put("file", "old").await;
    let (reader, mut appender) = (first.file("file").await, first.file("file").await);
    let mut writer = first.file("file").await;
    first.write(&mut appender, 3, "er".into()).await.unwrap();
    first.truncate(&mut writer, 0).await.unwrap();
    first.write(&mut writer, 0, "last".into()).await.unwrap();
    assert_eq!(second.get("file").await, "old");

    second.put("file", "new").await;
    assert_eq!(first.read_all(&reader).await, Err(Errno::ESTALE));
    assert_eq!(first.publish(&appender).await, Err(Errno::ESTALE));
    assert_eq!(first.get("file").await, "new");
    first.publish(&writer).await.unwrap();
    assert_eq!(second.get("file").await, "last");
}

async fn open_files_survive_a_snapshot_and_write_nothing_old_over_something_new(
    bucket: &Bucket<'_>,
) {
    let mount = bucket.mount().await;
    assert_eq!(mount.save().await.handles, SavedSession::default().handles);
    let directory = mount.make("work", DIRECTORY).await.unwrap();
    mount.put("work/log", "one").await;
    let mut file = mount.file("work/log").await;
    mount.write(&mut file, 3, " two".into()).await.unwrap();
    let saved = mount.save().await;
    assert_eq!(mount.save().await.handles, saved.handles);
    drop(mount);
    collect(&bucket.staging, &[], vec![saved.handles.clone()]).await;

    let (resumed, mut own) = (bucket.restore(Some(&saved), Origin::Continued).await, file);
    assert_eq!(resumed.names(directory).await, ["log"]);
    resumed.write(&mut own, 0, "ONE".into()).await.unwrap();
    let snapshot = resumed.save().await;
    let (mut first, second) = (own, own);
    let branches = [
        bucket.restore(Some(&snapshot), Origin::Restored).await,
        bucket.restore(Some(&snapshot), Origin::Restored).await,
    ];
    branches[0].write(&mut first, 7, " three".into()).await.unwrap();
    branches[0].publish(&first).await.unwrap();
    assert_eq!(branches[1].publish(&second).await, Err(Errno::ESTALE));
    assert_eq!(branches[1].read_all(&second).await.unwrap(), "ONE two");
    assert_eq!(bucket.get("work/log").await.unwrap(), "ONE two three");

    let lost = bucket.restore(None, Origin::Lost).await;
    assert_eq!(lost.write(&mut file, 7, "!".into()).await, Err(Errno::ESTALE));
}

async fn an_outage_is_waited_out_and_a_dropped_change_happens_once(bucket: &Bucket<'_>) {
    let (mount, proxy) = (bucket.mount().await, bucket.server.proxy());
    let session = mount.session();
    let create = Create { parent: ROOT_INODE, name: "a".into(), mode: FILE, ..Create::default() };
    proxy.set(ProxyMode::Refuse);
    assert!(session.call(Operation::Create(create.clone()), 1).now_or_never().is_none());
    until("a stall", async || Ok(session.backend().stall().is_some())).await.unwrap();
    assert!(session.backend().stall().unwrap().starts_with("s3://"));

    proxy.set(ProxyMode::Forward);
    until("the file", async || Ok(bucket.get("a").await.is_some())).await.unwrap();
    assert!(session.call(Operation::Create(create.clone()), 1).await.is_ok());
    assert_eq!(session.call(Operation::Create(create), 2).await, Err(Errno::EEXIST));
    assert_eq!(session.backend().stall(), None);
}

async fn a_snapshot_keeps_a_finished_change_and_aborts_a_stuck_one(bucket: &Bucket<'_>) {
    let (mount, proxy) = (bucket.mount().await, bucket.server.proxy());
    let create = |name: &'static str| {
        let name = name.into();
        Operation::Create(Create { parent: ROOT_INODE, name, mode: FILE, ..Create::default() })
    };
    assert!(mount.session().call(create("a"), 1).now_or_never().is_none());
    let mount = bucket.restore(Some(&mount.save().await), Origin::Continued).await;
    assert!(bucket.get("a").await.is_some());
    assert!(mount.session().call(create("a"), 1).await.is_ok());

    proxy.set(ProxyMode::Refuse);
    assert!(mount.session().call(create("b"), 2).now_or_never().is_none());
    until("a stall", async || Ok(mount.session().backend().stall().is_some())).await.unwrap();
    mount.save().await;
    proxy.set(ProxyMode::Forward);
    assert!(mount.session().call(create("b"), 2).await.is_ok());
}

async fn keys_and_address_rules_are_enforced_and_named(bucket: &Bucket<'_>) {
    bucket.put("a", "private").await;
    let assert_denied = async |backend: &Arc<BucketBackend>, cause: &str| {
        let mount = Mount::from(Session::new(backend.clone(), false, Origin::Restored, None));
        assert_eq!(mount.stat("a").await, Err(Errno::EACCES));
        assert!(backend.stall().unwrap().contains(cause), "{:?}", backend.stall());
    };
    let backend = Arc::new(BucketBackend::open(bucket.config(), None).await.unwrap());
    backend.set_secret(Some(&SecretValue { value: "id:wrong".into(), ..bucket.secret() }));
    assert_denied(&backend, "403").await;
    backend.set_secret(Some(&SecretValue { hosts: vec!["s3.test".into()], ..bucket.secret() }));
    assert_denied(&backend, "may not go to").await;
    backend.set_secret(None);
    assert_denied(&backend, "does not exist").await;
    backend.set_secret(Some(&bucket.secret()));
    assert_eq!(
        Mount::from(Session::new(backend, false, Origin::Restored, None)).get("a").await,
        "private"
    );

    let before = bucket.server.proxy().traffic();
    let closed = BucketConfig { http: HttpClient::default(), ..bucket.config() };
    assert_denied(&Arc::new(BucketBackend::open(closed, None).await.unwrap()), "loopback").await;
    assert_eq!(bucket.server.proxy().traffic(), before);
}
