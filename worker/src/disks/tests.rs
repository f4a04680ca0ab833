//! The worker's side, with shell scripts in place of reader processes.

use std::{sync::Arc, time::Duration};

use coppice_disk::server::wire::{MAX_FRAME_BYTES, MAX_READ_BYTES, ReadRequest, Tag};
use coppice_mesh::Link;
use coppice_proto::{
    Call, Code, Error,
    agent::{Entry, PathRequest},
    disks::{
        GrantRequest, Granted, disk_reader_client::DiskReaderClient, grants_server::Grants,
        open_request::Purpose,
    },
};
use coppice_storage::{ImageRef, Store, StoreConfig};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use prost::Message;
use tempfile::TempDir;
use tonic::{Request, Status};
use tower::ServiceExt;

use super::*;

struct Fixture {
    service: DiskReaderService,
    dir: TempDir,
}

impl Fixture {
    /// Each reader sends `frames`, whatever it is asked, and then waits.
    fn new(frames: &[u8]) -> Self {
        Self::on_host(frames, false)
    }

    fn on_host(frames: &[u8], is_short_of_memory: bool) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("frames"), frames).unwrap();
        let script = r#"echo >> "$0/../started"; /bin/cat "$0/../frames" >&0; exec /bin/cat"#;
        let arguments = vec!["-c".into(), script.into()];
        let command = ReaderCommand { program: "/bin/sh".into(), arguments };
        let pool = Arc::new(
            ReaderPool::new(command, dir.path(), 1, 0, move || is_short_of_memory).unwrap(),
        );
        let store = Store::open(StoreConfig::new(format!("file://{}/store", dir.path().display())));
        let tickets = Arc::new(Tickets::new(store.unwrap()));
        Self { service: DiskReaderService { tickets, pool }, dir }
    }

    async fn grant(
        &self,
        tenant: &str,
        len: u64,
    ) -> (Call, BoxStream<'static, Result<Granted, Status>>) {
        let images = vec![ImageRef::zeros(len).to_bytes().into()];
        let request = GrantRequest { tenant: tenant.into(), images, ..GrantRequest::default() };
        let granted = self.service.tickets.grant(Request::new(request)).await;
        let mut granted = granted.unwrap().into_inner();
        let Granted { ticket } = granted.next().await.unwrap().unwrap();
        (Call { tenant: tenant.into(), ticket, ..Call::default() }, granted)
    }

    async fn stat(&self, tenant: &str, len: u64) -> Result<Entry, Error> {
        let (call, mut granted) = self.grant(tenant, len).await;
        let link = Link::new(self.service.clone().map_err(|never| match never {}));
        let entry = DiskReaderClient::new(link).stat(call.request(PathRequest::default())).await;
        assert!(granted.next().await.is_none());
        Ok(entry?.into_inner())
    }

    async fn take(&self, tenant: &str) -> Result<pool::Lease, Error> {
        let (call, _granted) = self.grant(tenant, 4096).await;
        self.service.pool.take(&self.service.tickets.redeem(&call, Purpose::Files)?).await
    }

    fn readers_started(&self) -> usize {
        std::fs::read(self.dir.path().join("started")).unwrap().len()
    }
}

fn frame(tag: Tag, payload: &[u8]) -> Vec<u8> {
    [&tag.header(payload.len())[..], payload].concat()
}

fn read(image: u8, offset: u64, len: u32) -> Vec<u8> {
    frame(Tag::Read, &ReadRequest { image, offset, len }.encode())
}

#[tokio::test]
async fn a_reader_is_used_again_only_for_the_same_tenant_and_image() {
    let entry = Entry { size: 7, ..Entry::default() };
    let message = frame(Tag::Message, &entry.encode_to_vec());
    let answer = [read(0, u64::MAX, 4096), message, frame(Tag::Done, b"")].concat();
    let fixture = Fixture::new(&answer.repeat(2));
    for (tenant, len, started) in [("a", 4096, 1), ("a", 4096, 1), ("b", 4096, 2), ("a", 8192, 3)] {
        assert_eq!(fixture.stat(tenant, len).await, Ok(entry.clone()));
        assert_eq!(fixture.readers_started(), started);
    }
}

#[tokio::test]
async fn a_reader_that_breaks_the_protocol_is_replaced() {
    for frames in [
        vec![200; 5],
        Tag::Message.header(MAX_FRAME_BYTES + 1).to_vec(),
        frame(Tag::Bytes, b""),
        frame(Tag::Compare, b""),
        read(1, 0, 4096),
        read(0, 0, MAX_READ_BYTES + 1),
    ] {
        let fixture = Fixture::new(&frames);
        for started in 1..=2 {
            let error = fixture.stat("a", 4096).await.unwrap_err();
            assert_eq!(error.code, Code::DiskUnreadable, "{frames:?}: {error}");
            assert_eq!(fixture.readers_started(), started);
        }
    }
}

#[tokio::test]
async fn a_reader_cannot_pose_as_the_platform() {
    for (said, code) in [("not_found", Code::NotFound), ("stale_epoch", Code::DiskUnreadable)] {
        let fixture = Fixture::new(&frame(Tag::Failed, format!("{said}\nwhy").as_bytes()));
        assert_eq!(fixture.stat("a", 4096).await, Err(code.because("why")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_reader_runs_out_of_time() {
    let fixture = Fixture::new(b"");
    let error = fixture.take("a").await.unwrap().reader.next(&[]).await.err().unwrap();
    assert!(error.message.contains("took over 180 s"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_with_stuck_readers_leaves_room_for_another() {
    let fixture = Fixture::new(b"");
    let take = |tenant| fixture.take(tenant);
    let _stuck = [take("a").await.unwrap(), take("a").await.unwrap()];
    assert_eq!(take("a").await.err().unwrap().code, Code::LimitExceeded);
    assert!(take("b").await.is_ok());
}

#[tokio::test]
async fn a_host_that_is_short_of_memory_runs_one_reader() {
    let fixture = Fixture::on_host(b"", true);
    let only = fixture.take("a").await.unwrap();
    assert_eq!(fixture.take("b").await.err().unwrap().code, Code::NoCapacity);
    fixture.service.pool.give_back(only);
    assert!(fixture.take("b").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_ticket_is_for_one_prompt_call_and_the_scheduler_hears_of_its_end() {
    let fixture = Fixture::new(b"");
    let is_valid = |call: &Call, purpose| fixture.service.tickets.redeem(call, purpose).is_ok();

    let (call, mut granted) = fixture.grant("a", 0).await;
    let grant = fixture.service.tickets.redeem(&call, Purpose::Files).unwrap();
    assert!(!is_valid(&call, Purpose::Files));
    assert!(tokio::time::timeout(Duration::from_secs(3600), granted.next()).await.is_err());
    drop(grant);
    assert!(matches!(granted.next().now_or_never(), Some(None)));

    let (call, _granted) = fixture.grant("a", 0).await;
    assert!(!is_valid(&Call { tenant: "b".into(), ..call }, Purpose::Files));
    let (call, _granted) = fixture.grant("a", 0).await;
    assert!(!is_valid(&call, Purpose::History));
    let (call, mut granted) = fixture.grant("a", 0).await;
    assert!(granted.next().await.is_none());
    assert!(!is_valid(&call, Purpose::Files));
    let (call, granted) = fixture.grant("a", 0).await;
    drop(granted);
    assert!(!is_valid(&call, Purpose::Files));
}
