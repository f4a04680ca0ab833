//! Snapshots.

use async_stream::try_stream;
use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    api::{Lineage, Map, Page},
    cluster::{
        CreateSnapshotRequest, KeepSnapshotRequest, LineageRequest, ListSnapshotsRequest, Snapshot,
        SnapshotRequest, disk_piece::Piece, lineage_request::Subject,
    },
    limits::CHUNK_BYTES,
};
use futures::StreamExt;

use super::{
    caller::Caller,
    ids::SnapshotRef,
    leader::{Leader, RetryPolicy, call, scheduler_error},
    streams::{ByteStream, StreamLimit},
};

/// The label by which E2B's clients find a snapshot, as they would a template.
pub const E2B_NAME_LABEL: &str = "e2b.name";

static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];

pub struct Snapshots {
    pub(super) leader: Leader,
    pub(super) streams: StreamLimit,
}

impl Snapshots {
    pub async fn create(
        &self,
        caller: &Caller,
        request: CreateSnapshotRequest,
    ) -> Result<Snapshot> {
        check_labels(caller, &request.labels)?;
        call!(
            self.leader.scheduler().create_snapshot,
            caller,
            RetryPolicy::WithGeneratedKey,
            request
        )
        .await
    }

    pub async fn keep(&self, caller: &Caller, request: KeepSnapshotRequest) -> Result<Snapshot> {
        check_labels(caller, &request.labels)?;
        call!(self.leader.scheduler().keep_snapshot, caller, RetryPolicy::WithGeneratedKey, request)
            .await
    }

    pub async fn get(&self, caller: &Caller, snapshot: SnapshotRef) -> Result<Snapshot> {
        let request = SnapshotRequest { snapshot: snapshot.0 };
        call!(self.leader.scheduler().get_snapshot, caller, RetryPolicy::Always, request).await
    }

    pub async fn list(
        &self,
        caller: &Caller,
        request: ListSnapshotsRequest,
    ) -> Result<Page<Snapshot>> {
        let page =
            call!(self.leader.scheduler().list_snapshots, caller, RetryPolicy::Always, request)
                .await?;
        Ok(Page::new(page.items, page.next_cursor))
    }

    pub async fn lineage(&self, caller: &Caller, subject: Subject) -> Result<Lineage> {
        let request = LineageRequest { subject: Some(subject) };
        let found =
            call!(self.leader.scheduler().get_lineage, caller, RetryPolicy::Always, request);
        Ok(found.await?.into())
    }

    pub async fn delete(&self, caller: &Caller, snapshot: SnapshotRef) -> Result<()> {
        let request = SnapshotRequest { snapshot: snapshot.0 };
        call!(self.leader.scheduler().delete_snapshot, caller, RetryPolicy::IfKeyed, request)
            .await
            .map(drop)
    }

    /// Returns the size of a snapshot's disk, and a stream of exactly that many bytes or else an
    /// error.
    pub async fn export_disk(
        &self,
        caller: &Caller,
        snapshot: SnapshotRef,
    ) -> Result<(u64, ByteStream)> {
        let permit = self.streams.acquire()?;
        let record = self.get(caller, snapshot).await?;
        let size = record.size.unwrap_or_default().disk_bytes();
        // The export goes by id, since the name could move to another snapshot between the two
        // calls.
        let request = SnapshotRequest { snapshot: record.id };
        let mut chunks =
            call!(self.leader.scheduler().export_disk, caller, RetryPolicy::Always, request)
                .await?;
        let mut next = chunks.message().await.map_err(scheduler_error)?;

        let wrong_size = || Code::Internal.because("the disk is not of its recorded size");
        let disk = try_stream! {
            let _permit = permit;
            let mut left = size;
            while let Some(chunk) = next.and_then(|next| next.piece) {
                match chunk {
                    Piece::Data(data) => {
                        left = left.checked_sub(data.len() as u64).ok_or_else(wrong_size)?;
                        yield data;
                    }
                    Piece::Zeros(count) => {
                        left = left.checked_sub(count).ok_or_else(wrong_size)?;
                        for run in zeros(count) {
                            yield run;
                        }
                    }
                }
                next = chunks.message().await.map_err(scheduler_error)?;
            }
            (left == 0).then_some(()).ok_or_else(wrong_size)?;
        };
        Ok((size, disk.boxed()))
    }
}

/// The newest snapshot with a name is the one that counts, so a limited key that could set one would
/// choose what other keys' sandboxes start from.
fn check_labels(caller: &Caller, labels: &Map) -> Result<()> {
    if !labels.contains_key(E2B_NAME_LABEL) {
        return Ok(());
    }
    caller.grant().require_whole_tenant("give a snapshot a name for E2B's clients")
}

fn zeros(count: u64) -> impl Iterator<Item = Bytes> {
    (0..count).step_by(ZEROS.len()).map(move |sent| {
        let left = usize::try_from(count - sent).unwrap_or(usize::MAX);
        Bytes::from_static(&ZEROS[..left.min(ZEROS.len())])
    })
}
