//! A store that does not serve gives a retry, or a transient error that says why.

use std::{fs, io::ErrorKind, sync::Arc, time::Duration};

use coppice_storage::{Credentials, Error, Keyring, Outage, Store, StoreConfig, Timeouts};
use futures::future::{join_all, try_join_all};
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

use crate::bed::{Bed, noise, s3_config};
use crate::spy::Fault;

const IMPATIENT: Timeouts = Timeouts {
    first_read: Duration::from_secs(1),
    give_up: Duration::from_secs(1),
    per_written_mib: Duration::ZERO,
};

on_each_backend!(
    a_passing_failure_is_retried,
    a_read_that_hangs_is_tried_again,
    a_probe_leaves_nothing_behind
);

async fn a_probe_leaves_nothing_behind(bed: Bed) {
    let (store, _) = bed.open_spied();
    store.probe().await.unwrap();
    assert_eq!(store.shelf("probes").names().await.unwrap(), [""; 0]);
    assert_eq!(store.shelf("probes").get("none").await.unwrap(), None);
}

async fn a_passing_failure_is_retried(bed: Bed) {
    let (store, spy) = bed.open_spied();
    spy.inject(Fault::Fail(ErrorKind::ConnectionReset), 3);
    let image = bed.put_in(&store, b"patience").await.unwrap();
    spy.inject(Fault::Fail(ErrorKind::ConnectionReset), 3);
    assert_eq!(store.image(image, bed.keyring()).read_all().await.unwrap(), "patience");
    assert_eq!(spy.counts().faults, 6);
}

async fn a_read_that_hangs_is_tried_again(mut bed: Bed) {
    let image = bed.put(b"patience").await;
    bed.config.timeouts.first_read = Duration::from_millis(50);
    let (store, spy) = bed.open_spied();
    spy.inject(Fault::Hold, 1);
    assert_eq!(store.image(image, bed.keyring()).read_all().await.unwrap(), "patience");
}

#[tokio::test]
async fn a_failed_read_is_not_remembered() {
    let bed = Bed::folder();
    let (store, spy) = bed.open_spied();
    let image = store.image(bed.put(b"back").await, bed.keyring());
    spy.inject(Fault::Fail(ErrorKind::PermissionDenied), 1);
    assert_outage(image.read_all().await.unwrap_err(), Outage::Denied);
    assert_eq!(image.read_all().await.unwrap(), "back");
}

#[tokio::test]
async fn an_upload_that_lost_a_chunk_never_finishes() {
    let bed = Bed::folder();
    let (store, spy) = bed.open_spied();
    let upload = store.upload("up", bed.key.clone(), Keyring::default());
    let image = upload.write_bytes(b"lost").await.unwrap();
    spy.inject(Fault::Fail(ErrorKind::StorageFull), 1);
    assert_outage(upload.compact(&image).await.unwrap_err(), Outage::Full);
    assert_outage(upload.finish().await.unwrap_err(), Outage::Full);
}

#[tokio::test]
async fn uploads_queued_behind_a_dead_store_give_up_together() {
    let mut bed = Bed::folder();
    bed.config.timeouts = IMPATIENT;
    let (store, spy) = bed.open_spied();
    spy.inject(Fault::Hold, u64::MAX);
    // Taking turns to time out would need 25 times the limit.
    let uploads = join_all((0..200).map(|_| bed.put_in(&store, b"doomed")));
    for outcome in tokio::time::timeout(IMPATIENT.give_up * 15, uploads).await.unwrap() {
        assert_outage(outcome.unwrap_err(), Outage::Slow);
    }
}

#[tokio::test]
async fn uploads_queue_for_as_long_as_a_slow_store_makes_progress() {
    let mut bed = Bed::folder();
    bed.config.timeouts.give_up = Duration::from_secs(2);
    // Eight at a time, these take half as long again as the limit.
    let slow =
        ThrottleConfig { wait_put_per_call: Duration::from_millis(100), ..Default::default() };
    let objects = Arc::new(ThrottledStore::new(InMemory::new(), slow));
    let store = Store::with_object_store(objects, bed.config.clone());
    try_join_all((0..240).map(|_| bed.put_in(&store, b"queued"))).await.unwrap();
    assert_eq!(store.objects().await.unwrap().len(), 240);
}

#[tokio::test]
async fn a_folder_that_is_away_is_an_outage_and_is_not_made_anew() {
    let bed = Bed::folder();
    let store = bed.open();
    let image = store.image(bed.put(b"safe").await, bed.keyring());
    fs::rename(bed.path("store"), bed.path("away")).unwrap();
    assert_outage(image.read_all().await.unwrap_err(), Outage::NoBucket);
    assert_outage(bed.put_in(&store, b"new").await.unwrap_err(), Outage::NoBucket);
    fs::rename(bed.path("away"), bed.path("store")).unwrap();
    assert_eq!(image.read_all().await.unwrap(), "safe");
}

#[tokio::test]
async fn minio_refusing_is_named() {
    let mut wrong_secret = Bed::minio().config;
    wrong_secret.s3.credentials = Some(Credentials::Keys {
        access_key_id: crate::minio::ACCESS_KEY.into(),
        secret_access_key: "wrong".into(),
        session_token: None,
    });
    assert_every_call_meets(wrong_secret, Outage::Denied).await;
    let no_bucket = StoreConfig { url: "s3://absent/prefix".into(), ..Bed::minio().config };
    assert_every_call_meets(no_bucket, Outage::NoBucket).await;
}

#[tokio::test]
async fn an_s3_service_in_trouble_is_named() {
    let answering = |status, code, outage| async move {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = impatient(listener.local_addr().unwrap());
        tokio::spawn(answer_always(listener, status, code));
        assert_every_call_meets(config, outage).await;
    };
    // The first holds its port but does not listen, and the second never accepts.
    let down = TcpSocket::new_v4().unwrap();
    down.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    tokio::join!(
        assert_every_call_meets(impatient(down.local_addr().unwrap()), Outage::Unavailable),
        assert_every_call_meets(impatient(silent.local_addr().unwrap()), Outage::Slow),
        answering(500, "InternalError", Outage::Unavailable),
        answering(503, "SlowDown", Outage::Throttling),
        answering(429, "TooManyRequests", Outage::Throttling),
        answering(507, "XMinioStorageFull", Outage::Full),
    );
}

fn impatient(address: std::net::SocketAddr) -> StoreConfig {
    StoreConfig { timeouts: IMPATIENT, ..s3_config(&format!("http://{address}"), "prefix") }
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

async fn assert_every_call_meets(config: StoreConfig, outage: Outage) {
    let elsewhere = Bed::folder();
    let image = elsewhere.put(b"elsewhere").await;
    let chunks = elsewhere.chunks().await;
    // Loading the host's authorities must not use up the patience of calls on this same thread.
    let store = tokio::task::spawn_blocking(|| Store::open(config)).await.unwrap().unwrap();
    let (image, blob) = (store.image(image, elsewhere.keyring()), noise(0, 100));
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
