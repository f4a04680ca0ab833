//! Snapshots.

use async_stream::try_stream;
use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    api::{CreateSnapshot, Page, Snapshot, SnapshotFilter},
    cluster::{
        self, CreateSnapshotRequest, ListSnapshotsRequest, SnapshotRequest, disk_piece::Piece,
    },
    limits::CHUNK_BYTES,
};
use futures::StreamExt;

use super::{Caller, Download, Operations, Paging, Repeat, call, scheduler_error};

static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];

impl Operations {
    pub async fn create_snapshot(
        &self,
        caller: &Caller,
        sandbox: String,
        CreateSnapshot { name, labels, ttl_s, .. }: CreateSnapshot,
    ) -> Result<Snapshot> {
        let request = CreateSnapshotRequest { sandbox, name, labels, ttl_s, ..Default::default() };
        self.snapshot_as(caller, request).await
    }

    pub async fn snapshot(&self, caller: &Caller, snapshot: String) -> Result<Snapshot> {
        Ok(self.snapshot_record(caller, snapshot).await?.into())
    }

    pub async fn snapshots(
        &self,
        caller: &Caller,
        filter: SnapshotFilter,
        paging: Paging,
    ) -> Result<Page<Snapshot>> {
        let request = ListSnapshotsRequest {
            sandbox: filter.sandbox,
            labels: filter.labels,
            limit: paging.checked_limit()?,
            cursor: paging.cursor,
            ..ListSnapshotsRequest::default()
        };
        self.snapshots_as(caller, request).await
    }

    pub async fn delete_snapshot(&self, caller: &Caller, snapshot: String) -> Result<()> {
        let request = SnapshotRequest { snapshot };
        call!(self.scheduler().delete_snapshot, caller, Repeat::IfKeyed, request).await.map(drop)
    }

    /// The size of a snapshot's disk, and exactly that many bytes or else an error.
    pub async fn export_disk(&self, caller: &Caller, snapshot: String) -> Result<(u64, Download)> {
        let place = self.open_stream()?;
        let record = self.snapshot_record(caller, snapshot).await?;
        let size = record.size.unwrap_or_default().disk_bytes();
        // By id, since the name could pass to another snapshot in between.
        let request = SnapshotRequest { snapshot: record.id };
        let mut pieces = call!(self.scheduler().export_disk, caller, Repeat::Safe, request).await?;
        let mut next = pieces.message().await.map_err(scheduler_error)?;

        let wrong_size = || Code::Internal.because("the disk is not of its recorded size");
        let disk = try_stream! {
            let _place = place;
            let mut left = size;
            while let Some(piece) = next.and_then(|next| next.piece) {
                match piece {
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
                next = pieces.message().await.map_err(scheduler_error)?;
            }
            (left == 0).then_some(()).ok_or_else(wrong_size)?;
        };
        Ok((size, disk.boxed()))
    }

    async fn snapshot_record(
        &self,
        caller: &Caller,
        snapshot: String,
    ) -> Result<cluster::Snapshot> {
        call!(self.scheduler().get_snapshot, caller, Repeat::Safe, SnapshotRequest { snapshot })
            .await
    }
}

fn zeros(count: u64) -> impl Iterator<Item = Bytes> {
    (0..count).step_by(ZEROS.len()).map(move |sent| {
        let left = usize::try_from(count - sent).unwrap_or(usize::MAX);
        Bytes::from_static(&ZEROS[..left.min(ZEROS.len())])
    })
}
