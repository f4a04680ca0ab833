//! A store that does not serve gives a retry, or a transient error that says why.

use std::{fs, io::ErrorKind, sync::Arc, time::Duration};

use coppice_storage::{Credentials, Error, Keyring, Outage, Store, StoreConfig, Timeouts};
use futures::future::{join_all, try_join_all};
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

use crate::fixture::{Fixture, random_bytes, s3_config};
use crate::spy::Fault;

const SHORT_TIMEOUTS: Timeouts = Timeouts {
    first_read: Duration::from_secs(1),
    give_up: Duration::from_secs(1),
    per_written_mib: Duration::ZERO,
};

on_each_backend!(a_transient_failure_is_retried, a_read_that_hangs_is_tried_again);

async fn a_transient_failure_is_retried(fixture: Fixture) {
    let (store, spy) = fixture.open_spied();
    spy.inject(Fault::Fail(ErrorKind::ConnectionReset), 3);
    let image = fixture.put_in(&store, b"patience").await.unwrap();
    spy.inject(Fault::Fail(ErrorKind::ConnectionReset), 3);
    assert_eq!(store.image(image, fixture.keyring()).read_all().await.unwrap(), "patience");
    assert_eq!(spy.counts().faults, 6);
}

async fn a_read_that_hangs_is_tried_again(mut fixture: Fixture) {
    let image = fixture.put(b"patience").await;
    fixture.config.timeouts.first_read = Duration::from_millis(50);
    let (store, spy) = fixture.open_spied();
    spy.inject(Fault::Hold, 1);
    assert_eq!(store.image(image, fixture.keyring()).read_all().await.unwrap(), "patience");
}

#[tokio::test]
async fn a_read_that_hangs_among_quick_ones_does_not_wait_for_its_timeout() {
    let mut fixture = Fixture::local_dir();
    let forever = Duration::from_secs(3600);
    fixture.config.timeouts = Timeouts { first_read: forever, give_up: forever, ..SHORT_TIMEOUTS };
    fixture.config.memory_cache_bytes = 0;
    let (store, spy) = fixture.open_spied();
    let image = store.image(fixture.put(b"hedged").await, fixture.keyring());
    for _ in 0..16 {
        image.read_all().await.unwrap();
    }
    spy.inject(Fault::Hold, 1);
    assert_eq!(image.read_all().await.unwrap(), "hedged");
}

#[tokio::test]
async fn a_failed_read_is_not_remembered() {
    let fixture = Fixture::local_dir();
    let (store, spy) = fixture.open_spied();
    let image = store.image(fixture.put(b"back").await, fixture.keyring());
    spy.inject(Fault::Fail(ErrorKind::PermissionDenied), 1);
    assert_outage(image.read_all().await.unwrap_err(), Outage::Denied);
    assert_eq!(image.read_all().await.unwrap(), "back");
}

#[tokio::test]
async fn an_upload_that_lost_a_chunk_never_finishes() {
    let fixture = Fixture::local_dir();
    let (store, spy) = fixture.open_spied();
    let upload = store.upload("up", fixture.key.clone(), Keyring::default());
    let image = upload.write_bytes(b"lost").await.unwrap();
    spy.inject(Fault::Fail(ErrorKind::StorageFull), 1);
    assert_outage(upload.compact(&image).await.unwrap_err(), Outage::Full);
    assert_outage(upload.finish().await.unwrap_err(), Outage::Full);
}

#[tokio::test]
async fn uploads_queued_behind_a_dead_store_give_up_together() {
    let mut fixture = Fixture::local_dir();
    fixture.config.timeouts = SHORT_TIMEOUTS;
    let (store, spy) = fixture.open_spied();
    spy.inject(Fault::Hold, u64::MAX);
    // Taking turns to time out would need 25 times the limit.
    let uploads = join_all((0..200).map(|_| fixture.put_in(&store, b"doomed")));
    for outcome in tokio::time::timeout(SHORT_TIMEOUTS.give_up * 15, uploads).await.unwrap() {
        assert_outage(outcome.unwrap_err(), Outage::Slow);
    }
}

#[tokio::test]
async fn uploads_queue_for_as_long_as_a_slow_store_makes_progress() {
    let mut fixture = Fixture::local_dir();
    fixture.config.timeouts.give_up = Duration::from_secs(2);
    // Eight at a time, these take half as long again as the limit.
    let slow =
        ThrottleConfig { wait_put_per_call: Duration::from_millis(100), ..Default::default() };
    let objects = Arc::new(ThrottledStore::new(InMemory::new(), slow));
    let store = Store::with_object_store(objects, fixture.config.clone());
    try_join_all((0..240).map(|_| fixture.put_in(&store, b"queued"))).await.unwrap();
    assert_eq!(store.objects().await.unwrap().len(), 240);
}

#[tokio::test]
async fn a_missing_directory_is_an_outage_and_is_not_recreated() {
    let fixture = Fixture::local_dir();
    let store = fixture.open();
    let image = store.image(fixture.put(b"safe").await, fixture.keyring());
    fs::rename(fixture.path("store"), fixture.path("away")).unwrap();
    assert_outage(image.read_all().await.unwrap_err(), Outage::NoBucket);
    assert_outage(fixture.put_in(&store, b"new").await.unwrap_err(), Outage::NoBucket);
    fs::rename(fixture.path("away"), fixture.path("store")).unwrap();
    assert_eq!(image.read_all().await.unwrap(), "safe");
}

#[tokio::test]
async fn minio_refusing_is_named() {
    let config = Fixture::minio().config;
    assert_every_call_fails_with(with_wrong_secret(config.clone()), Outage::Denied).await;
    let no_bucket = StoreConfig { url: "s3://absent/prefix".into(), ..config };
    assert_every_call_fails_with(no_bucket, Outage::NoBucket).await;
}

#[tokio::test]
async fn seaweedfs_refusing_is_named() {
    let config = Fixture::seaweedfs().config;
    assert_every_call_fails_with(with_wrong_secret(config.clone()), Outage::Denied).await;
    // A write would create the bucket, so this only reads.
    let store = Store::open(StoreConfig { url: "s3://absent/prefix".into(), ..config }).unwrap();
    assert_outage(store.object_dir("backups").get("any").await.unwrap_err(), Outage::NoBucket);
}

fn with_wrong_secret(mut config: StoreConfig) -> StoreConfig {
    config.s3.credentials = Some(Credentials::Keys {
        access_key_id: crate::servers::ACCESS_KEY.into(),
        secret_access_key: "wrong".into(),
        session_token: None,
    });
    config
}

#[tokio::test]
async fn an_s3_service_in_trouble_is_named() {
    let answering = |status, code, outage| async move {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = with_short_timeouts(listener.local_addr().unwrap());
        tokio::spawn(answer_always(listener, status, code));
        assert_every_call_fails_with(config, outage).await;
    };
    // The first holds its port but does not listen, and the second never accepts.
    let down = TcpSocket::new_v4().unwrap();
    down.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    tokio::join!(
        assert_every_call_fails_with(
            with_short_timeouts(down.local_addr().unwrap()),
            Outage::Unavailable
        ),
        assert_every_call_fails_with(
            with_short_timeouts(silent.local_addr().unwrap()),
            Outage::Slow
        ),
        answering(500, "InternalError", Outage::Unavailable),
        answering(503, "SlowDown", Outage::Throttling),
        answering(429, "TooManyRequests", Outage::Throttling),
        answering(507, "XMinioStorageFull", Outage::Full),
    );
}

fn with_short_timeouts(address: std::net::SocketAddr) -> StoreConfig {
    StoreConfig { timeouts: SHORT_TIMEOUTS, ..s3_config(&format!("http://{address}"), "prefix") }
}

async fn answer_always(listener: TcpListener, status: u16, code: &str) {
    let body = format!("<Error><Code>{code}</Code></Error>");
    let head =
        format!("HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {}", body.len());
    while let Ok((mut stream, _)) = listener.accept().await {
        let answer = format!("{head}\r\n\r\n{body}");
        tokio::spawn(async move {
            stream.read_u8().await?;
            stream.write_all(answer.as_bytes()).await?;
            stream.read_to_end(&mut Vec::new()).await
        });
    }
}

async fn assert_every_call_fails_with(config: StoreConfig, outage: Outage) {
    let elsewhere = Fixture::local_dir();
    let image = elsewhere.put(b"elsewhere").await;
    let chunks = elsewhere.chunks().await;
    // Loading the host's CAs is slow, and must not use up the timeouts of the calls on this thread.
    let store = tokio::task::spawn_blocking(|| Store::open(config)).await.unwrap().unwrap();
    let (image, blob) = (store.image(image, elsewhere.keyring()), random_bytes(0, 100));
    let (claim, write, read, list, delete) = tokio::join!(
        store.claim("oak"),
        elsewhere.put_in(&store, &blob),
        image.read_all(),
        store.objects(),
        store.delete(&chunks),
    );
    for error in [claim.err(), write.err(), read.err(), list.err(), delete.err()] {
        assert_outage(error.expect("the call should have failed"), outage);
    }
}

#[track_caller]
fn assert_outage(error: Error, expected: Outage) {
    assert!(matches!(error, Error::Store { outage, .. } if outage == expected), "{error}");
    assert!(error.is_transient() && error.to_string().contains(&expected.to_string()), "{error}");
}
