//! Transfers: whole or visibly broken, and never faster than their reader.

use std::io;

use bytes::Bytes;
use coppice_client::Upload as Content;
use coppice_proto::{
    Code,
    agent::{
        CommandList, Data, Done, PathRequest, Upload,
        upload::{Part, Target},
    },
    api::GuestPath,
    cluster::{self, DiskPiece, Size, SnapshotRequest, State, disk_piece::Piece},
    limits::CHUNK_BYTES,
};
use futures::{future::join_all, stream};
use tokio::{io::AsyncReadExt, join, time::timeout};
use tonic::Streaming;

use super::{
    harness::*,
    mock_server::{ReplyStream, TEST_TIMEOUT},
};
use crate::limits::Limits;

static CHUNK: [u8; CHUNK_BYTES] = [7; CHUNK_BYTES];

fn data(bytes: &'static [u8]) -> Data {
    Data { bytes: Bytes::from_static(bytes), mode: None, extent: None }
}

async fn opens(harness: &Harness, method: &str) -> (ReplyStream<Done>, Streaming<Upload>) {
    let (answers, parts) = harness.worker.expect(method).await.accept();
    answers.send(Done {}).await;
    (answers, parts)
}

/// The bytes of an upload, and whether it had an `end`.
async fn receive(mut parts: Streaming<Upload>) -> (Vec<u8>, bool) {
    let mut all = Vec::new();
    while let Ok(Some(Upload { part })) = parts.message().await {
        match part.unwrap() {
            Part::Data(bytes) if bytes.len() <= CHUNK_BYTES => all.extend(bytes),
            Part::End(_) => return (all, true),
            other => panic!("unexpected {other:?}"),
        }
    }
    (all, false)
}

#[tokio::test]
async fn an_upload_arrives_whole_even_if_its_sandbox_must_be_woken() {
    let harness = Harness::new().await;
    let content: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    let at = GuestPath::new("a b/ü+&.sh").user("user").mode(0o755);
    let (written, received) = join!(harness.client.write_file(ID, at, content.clone()), async {
        let first = harness.worker.expect::<Upload>("WriteFile").await;
        let target = Target { path: "a b/ü+&.sh".into(), user: "user".into(), mode: Some(0o755) };
        assert_eq!(first.request.part, Some(Part::Target(target)));
        first.refuse(Code::SandboxSuspended, "asleep");
        harness.expect_wake(harness.route(State::Running, 2)).await;
        let (answers, parts) = opens(&harness, "WriteFile").await;
        let received = receive(parts).await;
        answers.send(Done {}).await;
        received
    });
    written.unwrap();
    assert!(received == (content, true));
}

#[tokio::test]
async fn an_upload_that_is_cut_short_has_no_end() {
    let harness = Harness::new().await;
    let head =
        format!("PUT /v1/sandboxes/web/archive?path=a HTTP/1.1\r\nAuthorization: Bearer {KEY}");
    for rest in ["Content-Length: 9\r\n\r\nabc", "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n"] {
        let socket = harness.raw(&format!("{head}\r\n{rest}")).await;
        let (_answers, mut parts) = opens(&harness, "WriteArchive").await;
        assert_eq!(parts.message().await.unwrap().unwrap().part, Some(Part::Data("abc".into())));
        drop(socket);
        assert_eq!(receive(parts).await, (vec![], false));
    }
}

#[tokio::test]
async fn a_full_disk_is_reported_to_a_client_that_is_still_sending() {
    let harness = Harness::new().await;
    let endless = stream::repeat_with(|| io::Result::Ok(Bytes::from_static(&CHUNK)));
    let (written, _parts) =
        join!(harness.client.write_file(ID, "a", Content::from_stream(endless)), async {
            let (answers, mut parts) = opens(&harness, "WriteFile").await;
            parts.message().await.unwrap();
            answers.fail(Code::DiskFull).await;
            parts
        });
    assert_eq!(written.unwrap_err().code(), Some(Code::DiskFull));
}

#[tokio::test]
async fn an_upload_succeeds_only_if_the_agent_says_so() {
    let harness = Harness::new().await;
    let (written, ()) = join!(harness.client.write_file(ID, "a", "abc"), async {
        let (_answers, parts) = opens(&harness, "WriteFile").await;
        receive(parts).await;
    });
    assert_eq!(written.unwrap_err().code(), Some(Code::AgentUnresponsive));
}

#[tokio::test]
async fn a_download_is_its_pieces_in_order_and_may_have_none() {
    let harness = Harness::new().await;
    for (pieces, whole) in [(vec![], ""), (vec![data(b"ab"), data(b""), data(b"c")], "abc")] {
        let (tar, (_, request)) = join!(harness.client.read_archive(ID, "~/src"), async {
            harness.worker.expect::<PathRequest>("ReadArchive").await.reply_all(pieces)
        });
        assert_eq!(request.path, "~/src");
        assert_eq!(tar.unwrap().bytes().await.unwrap(), whole.as_bytes());
    }
}

#[tokio::test]
async fn a_download_that_fails_before_its_first_byte_gets_a_status() {
    let harness = Harness::new().await;
    let (file, ()) = join!(harness.client.read_file(ID, "a"), async {
        harness.worker.expect::<()>("ReadFile").await.accept::<Data>().0.fail(Code::NotFound).await;
    });
    assert_eq!(file.unwrap_err().status(), Some(404));
}

#[tokio::test]
async fn a_download_that_fails_midway_never_ends_cleanly() {
    let harness = Harness::new().await;
    let begins = async || {
        let (pieces, _) = harness.worker.expect::<()>("ReadFile").await.accept();
        pieces.send(data(b"abc")).await;
        pieces
    };
    let (file, pieces) = join!(harness.client.read_file(ID, "a"), begins());
    pieces.fail(Code::SandboxFailed).await;
    assert!(file.unwrap().bytes().await.is_err());

    // In HTTP/1.0 the end of the connection is the end of the body.
    let line = "GET /v1/sandboxes/web/files?path=a HTTP/1.0";
    let mut socket = harness.raw(&format!("{line}\r\nAuthorization: Bearer {KEY}\r\n\r\n")).await;
    let pieces = begins().await;
    socket.read_u8().await.unwrap();
    pieces.fail(Code::SandboxFailed).await;
    assert!(socket.read_to_end(&mut Vec::new()).await.is_err());
}

#[tokio::test]
async fn stalled_downloads_hold_little_and_block_nothing_else() {
    let harness = Harness::new().await;
    let stall = async || {
        let (pieces, _) = harness.worker.expect::<()>("ReadFile").await.accept();
        pieces.send(data(&CHUNK)).await;
        pieces
    };
    let mut stalled = Vec::new();
    // Enough to use up the window that a connection has by default.
    for _ in 0..24 {
        stalled.push(join!(harness.client.read_file(ID, "a"), stall()));
    }
    let fills = stalled.iter().map(|(_, pieces)| async {
        let mut taken = 0;
        while timeout(SHORT, pieces.send(data(&CHUNK))).await.is_ok() {
            taken += CHUNK_BYTES;
            // Most of this is in the kernel's socket buffers.
            assert!(taken < 64 << 20, "the ingress reads on without a reader");
        }
    });
    join_all(fills).await;

    let (listed, _) = join!(timeout(TEST_TIMEOUT, harness.client.commands(ID)), async {
        let list = CommandList { items: vec![command("cm1")] };
        harness.worker.expect::<()>("ListCommands").await.reply(list)
    });
    assert_eq!(listed.unwrap().unwrap().len(), 1);
}

#[tokio::test]
async fn a_disk_has_its_recorded_size_with_holes_as_zeros_or_else_fails() {
    const MIB: u64 = 1 << 20;
    let harness = Harness::new().await;
    let export = async |zeros| {
        let download = async {
            let disk = harness.client.export_disk("nightly").await?;
            assert_eq!(disk.size(), Some(MIB));
            disk.bytes().await
        };
        let scheduler = async {
            let size = Some(Size { disk_mib: 1, ..Size::DEFAULT });
            let record = cluster::Snapshot { id: "sn1".into(), size, ..Default::default() };
            harness.scheduler.expect::<()>("GetSnapshot").await.reply(record);
            let pieces = [Piece::Data("ab".into()), Piece::Zeros(zeros), Piece::Data("c".into())];
            let pieces = pieces.map(|piece| DiskPiece { piece: Some(piece) }).to_vec();
            let export = harness.scheduler.expect::<SnapshotRequest>("ExportDisk").await;
            assert_eq!(export.reply_all(pieces).1.snapshot, "sn1");
        };
        join!(download, scheduler).0
    };
    let expected = [&b"ab"[..], &vec![0; (1 << 20) - 3], b"c"].concat();
    assert!(export(MIB - 3).await.unwrap() == expected);
    assert!(export(MIB - 4).await.is_err());
    assert!(export(MIB).await.is_err());
}

#[tokio::test]
async fn an_agent_that_never_finishes_an_upload_does_not_hang_it() {
    let harness = Harness::with_limits(Limits { response_timeout: SHORT, ..Limits::DEFAULT }).await;
    let (written, _held) =
        join!(harness.client.write_file(ID, "a", vec![1]), opens(&harness, "WriteFile"));
    assert_eq!(written.unwrap_err().code(), Some(Code::AgentUnresponsive));
}
