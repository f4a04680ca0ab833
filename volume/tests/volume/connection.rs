//! The protocol on a guest's connection.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use coppice_proto::volumes::{
    Create, Hello, ROOT_INODE, Read, Reply, Request, put_frame, reply::Outcome, request::Operation,
    take_frame,
};
use coppice_volume::{Errno, Origin, Session, testing::MemoryVolume};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::{task::JoinHandle, time::timeout};

use crate::fixture::{FILE, MIB, Mount, random_bytes};

struct Guest {
    stream: DuplexStream,
    received: BytesMut,
    origin: Origin,
    server: JoinHandle<std::io::Result<()>>,
}

impl Guest {
    async fn connect(session: &Arc<Session>) -> Self {
        let ((stream, host), session) = (tokio::io::duplex(4096), session.clone());
        let server = tokio::spawn(async move { session.serve(host, "/data").await });
        let mut guest = Self { stream, received: BytesMut::new(), origin: Origin::Lost, server };
        guest.origin = guest.receive::<Hello>().await.origin();
        guest
    }

    async fn send(&mut self, id: u64, operation: Option<Operation>) {
        let mut frame = BytesMut::new();
        put_frame(&mut frame, &Request { id, now: 0, operation });
        self.stream.write_all(&frame).await.unwrap();
    }

    async fn receive<M: Message + Default>(&mut self) -> M {
        loop {
            if let Some(message) = take_frame(&mut self.received).unwrap() {
                return message;
            }
            assert_ne!(self.stream.read_buf(&mut self.received).await.unwrap(), 0);
        }
    }

    async fn create(&mut self, id: u64) -> Option<Outcome> {
        let create =
            Create { parent: ROOT_INODE, name: "f".into(), mode: FILE, ..Create::default() };
        self.send(id, Some(Operation::Create(create))).await;
        self.receive::<Reply>().await.outcome
    }
}

#[tokio::test]
async fn a_repeated_change_runs_once_on_a_new_connection_and_after_a_restore() {
    let volume = MemoryVolume::new();
    let session = volume.session().await;
    let mut first = Guest::connect(&session).await;
    let created = first.create(1).await;
    assert!(matches!(created, Some(Outcome::Attributes(_))));
    assert_eq!(Guest::connect(&session).await.create(1).await, created);
    first.server.await.unwrap().unwrap();

    let saved = session.freeze().await.save().await.unwrap();
    let mut guest = Guest::connect(&volume.restore(Some(&saved), Origin::Restored).await).await;
    assert_eq!(guest.create(1).await, created);
    assert_eq!(guest.create(2).await, Some(Outcome::Errno(Errno::EEXIST as i32)));
}

#[tokio::test]
async fn a_loss_is_told_until_the_guest_has_heard_it() {
    let volume = MemoryVolume::new();
    let session = volume.restore(None, Origin::Lost).await;
    assert_eq!(Guest::connect(&session).await.origin, Origin::Lost);
    let saved = session.freeze().await.save().await.unwrap();

    let session = volume.restore(Some(&saved), Origin::Continued).await;
    let mut guest = Guest::connect(&session).await;
    assert_eq!(guest.origin, Origin::Lost);
    guest.send(1, None).await;
    assert_eq!(guest.receive::<Reply>().await.outcome, Some(Outcome::Errno(Errno::ENOSYS as i32)));
    assert_eq!(Guest::connect(&session).await.origin, Origin::Continued);
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_reads_no_reply_is_no_longer_read_and_holds_up_nothing() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    mount.put("f", random_bytes(1, MIB)).await;
    let read = Read { file: Some(mount.file("f").await), offset: 0, length: 1 << 20 };
    let mut guest = Guest::connect(mount.session()).await;
    let flood = async {
        for id in 1..1000 {
            guest.send(id, Some(Operation::Read(read))).await;
        }
    };
    assert!(timeout(Duration::from_secs(60), flood).await.is_err());
    mount.put("g", "data").await;
    mount.save().await;
}

#[tokio::test]
async fn an_oversized_or_broken_message_ends_the_connection() {
    let session = MemoryVolume::new().session().await;
    for bytes in [&[0xff; 4][..], &[0, 0, 0, 1, 0xff]] {
        let mut guest = Guest::connect(&session).await;
        guest.stream.write_all(bytes).await.unwrap();
        assert_eq!(
            guest.server.await.unwrap().unwrap_err().kind(),
            std::io::ErrorKind::InvalidData
        );
    }
}
