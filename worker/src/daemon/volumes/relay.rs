//! What the worker does on the volume server's behalf: it reads and writes the chunks of volumes,
//! and asks the schedulers for heads and commits. The server gets nothing else of either.

use std::{
    fs::{self, File, Permissions},
    os::{
        fd::AsRawFd,
        unix::fs::{PermissionsExt, lchown},
    },
    path::{Path, PathBuf},
};

use anyhow::Result;
use coppice_mesh::{Listener, Schedulers};
use coppice_proto::{
    Code, Error,
    cluster::{
        CommitReply, Empty, Heads, PollHeadsRequest, ReadChunkReply, ReadChunkRequest,
        VolumeCommit, WriteChunkRequest,
        read_chunk_reply::Outcome,
        volume_chunks_server::{VolumeChunks, VolumeChunksServer},
        volume_heads_client::VolumeHeadsClient,
        volume_heads_server::{VolumeHeads, VolumeHeadsServer},
    },
    volumes::UPLOAD_PREFIX,
};
use coppice_storage::{Damage, Error as StoreError, ObjectName, Store};
use tokio::net::UnixListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Request, Response, Status, service::Routes};

use super::{MESSAGE_BYTES, RELAY_SOCKET, UID};

/// The longest read that the store makes is of a whole chunk.
const READ_BYTES: u64 = 4 << 20;

#[derive(Clone)]
struct Relay {
    worker: String,
    heads: VolumeHeadsClient<Schedulers>,
    store: Store,
}

/// Serves the relay in `dir`, which the server can enter but not change.
pub fn start(
    dir: &Path,
    worker: String,
    schedulers: Schedulers,
    store: Store,
) -> Result<AbortOnDropHandle<()>> {
    fs::create_dir_all(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o711))?;
    // The directory's own path may be too long for a socket.
    let dir = File::open(dir)?;
    let socket = PathBuf::from(format!("/proc/self/fd/{}/{RELAY_SOCKET}", dir.as_raw_fd()));
    let listener = UnixListener::from_std(coppice_egress::daemon::listen(&socket)?)?;
    lchown(&socket, Some(UID), Some(UID))?;

    let relay = Relay { worker, heads: VolumeHeadsClient::new(schedulers), store };
    let chunks = VolumeChunksServer::new(relay.clone()).max_decoding_message_size(MESSAGE_BYTES);
    let routes = Routes::new(chunks).add_service(VolumeHeadsServer::new(relay));
    let serve = Listener::from(listener).serve(routes, CancellationToken::new());
    Ok(AbortOnDropHandle::new(tokio::spawn(serve)))
}

#[tonic::async_trait]
impl VolumeChunks for Relay {
    async fn read_chunk(
        &self,
        request: Request<ReadChunkRequest>,
    ) -> Result<Response<ReadChunkReply>, Status> {
        let ReadChunkRequest { chunk, start, end } = request.into_inner();
        if !(1..=READ_BYTES).contains(&end.saturating_sub(start)) {
            return Err(Code::InvalidRequest.because("the range is empty or too long").into());
        }
        let outcome = match self.store.chunks().read_chunk(&volume_chunk(&chunk)?, start..end).await
        {
            Ok(data) => Outcome::Data(data),
            Err(StoreError::Damaged { damage: Damage::Missing, .. }) => Outcome::Missing(Empty {}),
            Err(StoreError::Damaged { .. }) => Outcome::Short(Empty {}),
            Err(error) => return Err(unavailable(error)),
        };
        Ok(Response::new(ReadChunkReply { outcome: Some(outcome) }))
    }

    async fn write_chunk(
        &self,
        request: Request<WriteChunkRequest>,
    ) -> Result<Response<Empty>, Status> {
        let WriteChunkRequest { chunk, pieces } = request.into_inner();
        self.store
            .chunks()
            .write_chunk(&volume_chunk(&chunk)?, pieces)
            .await
            .map_err(unavailable)?;
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl VolumeHeads for Relay {
    async fn poll_heads(
        &self,
        request: Request<PollHeadsRequest>,
    ) -> Result<Response<Heads>, Status> {
        let request = PollHeadsRequest { worker: self.worker.clone(), ..request.into_inner() };
        Ok(Response::new(
            self.heads.clone().poll_heads(request).await.map_err(Error::from)?.into_inner(),
        ))
    }

    async fn commit(
        &self,
        request: Request<VolumeCommit>,
    ) -> Result<Response<CommitReply>, Status> {
        let request = VolumeCommit { worker: self.worker.clone(), ..request.into_inner() };
        Ok(Response::new(
            self.heads.clone().commit(request).await.map_err(Error::from)?.into_inner(),
        ))
    }
}

fn volume_chunk(name: &str) -> Result<ObjectName, Error> {
    let name =
        name.parse().ok().filter(|it: &ObjectName| it.upload_id().starts_with(UPLOAD_PREFIX));
    name.ok_or_else(|| Code::Forbidden.because("that is not a chunk of a volume"))
}

fn unavailable(error: StoreError) -> Status {
    Code::StoreUnavailable.because(error.to_string()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_reaches_only_the_chunks_of_volumes() {
        let series = "ab".repeat(16);
        assert!(volume_chunk(&format!("{UPLOAD_PREFIX}1/{series}-0")).is_ok());
        for other in [format!("up1/{series}-0"), format!("{UPLOAD_PREFIX}1/../../cluster")] {
            assert_eq!(volume_chunk(&other).unwrap_err().code, Code::Forbidden);
        }
    }
}
