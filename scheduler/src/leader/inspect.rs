//! Reading snapshots back from the bucket: to check them, and to export a disk.

use std::{collections::HashSet, sync::Arc};

use async_stream::try_stream;
use coppice_proto::{
    Call, Code, Result,
    cluster::{DiskPiece, Verification, disk_piece::Piece, verification::Fault},
};
use coppice_storage::{ImageRef, Verified};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{
    Leader,
    uploads::{references, store_error},
};
use crate::{ledger::Holders, stored::open_upload::Parent};

const PIECE_BYTES: u64 = 1 << 20;
const PIECES_AHEAD: usize = 4;

impl Leader {
    pub async fn verify(&self) -> Result<Verification> {
        // Otherwise a snapshot that is deleted meanwhile could be collected, and seem damaged.
        let _collector = self.collector.lock().await;
        let (roots, keyring) = self.roots(Holders::All).await?;
        let (mut verified, mut faults) = (Verified::default(), Vec::new());
        let mut faulty = HashSet::new();
        for (subject, images) in roots.images {
            let check = async {
                for image in references(&images)? {
                    let store = &self.config.store;
                    store.verify(&image, &keyring, &mut verified).await.map_err(store_error)?;
                }
                Result::<()>::Ok(())
            };
            match check.await {
                Err(error) if error.code == Code::StoreUnavailable => return Err(error),
                Err(error) if faulty.insert(subject.clone()) => {
                    faults.push(Fault { subject, message: error.message });
                }
                _ => {}
            }
        }
        Ok(Verification { snapshots: roots.snapshots, faults })
    }

    pub async fn export_disk(
        self: &Arc<Self>,
        call: &Call,
        handle: &str,
    ) -> Result<impl Stream<Item = Result<DiskPiece>> + use<>> {
        let tenant = &call.tenant;
        let id = self.replica.read(|ledger| ledger.snapshot(tenant, handle)).await??.about.id;
        let keyring = self.replica.peek(|ledger| self.keyring(ledger, tenant))?;
        // An upload of nothing, which pins the disk against a delete or a compaction.
        let pin = self.register_upload(tenant, Some(Parent::Snapshot(id))).await?;
        let disk = ImageRef::from_bytes(&pin.parent.disk).map_err(store_error)?;
        let disk = self.config.store.image(disk, keyring);
        let mut ranges = disk.data_ranges().await.map_err(store_error)?;
        ranges.push(disk.len()..disk.len());

        Ok(try_stream! {
            let _pin = pin;
            let mut sent = 0;
            for range in ranges {
                if range.start > sent {
                    yield DiskPiece { piece: Some(Piece::Zeros(range.start - sent)) };
                }
                sent = range.end;
                let offsets = (0..(sent - range.start).div_ceil(PIECE_BYTES))
                    .map(move |piece| range.start + piece * PIECE_BYTES);
                let read = |at| disk.read(at, PIECE_BYTES.min(sent - at));
                let mut reads = stream::iter(offsets).map(read).buffered(PIECES_AHEAD);
                while let Some(data) = reads.try_next().await.map_err(store_error)? {
                    yield DiskPiece { piece: Some(Piece::Data(data)) };
                }
            }
        })
    }
}
