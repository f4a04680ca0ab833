//! Calls on stored images, with no VM. The leader opens the images on a worker and gives a ticket,
//! which is good for one call to that worker. A gateway sees neither an image nor a key.

use std::sync::Arc;

use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Call, Code, Result,
    disks::{
        MAY_BE_BEHIND, OpenRequest, Opened, disk_reader_client::DiskReaderClient,
        open_request::Purpose,
    },
    limits::AGENT_MESSAGE_BYTES,
};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::{
    agents::{
        Agents,
        untrusted::{self, Peer, Reply},
    },
    backoff::Backoff,
    caller::Caller,
    leader::{Leader, RetryPolicy, call},
};
use crate::limits::Limits;

/// Each attempt opens the images again, and the leader may then choose another worker.
const ATTEMPTS: u32 = 3;

pub struct Disks {
    pub(super) leader: Leader,
    pub(super) agents: Arc<Agents>,
    pub(super) limits: Limits,
}

/// Images that are open on a worker, ready for one call.
pub struct ReaderConnection {
    pub channel: Link,
    /// Opens these same images again, in an [`OpenRequest`].
    pub version: Bytes,
    disk_synced: bool,
    call: Call,
}

impl ReaderConnection {
    pub fn client(&self) -> DiskReaderClient<Link> {
        DiskReaderClient::new(self.channel.clone()).max_decoding_message_size(AGENT_MESSAGE_BYTES)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }

    /// A disk may be behind if its guest had not flushed it, which the leader knows, or if its
    /// journal cannot be replayed whole, which the reader knows.
    pub fn reply<T>(&self, response: Result<Response<T>, Status>) -> Result<Reply<T>> {
        let response = response.map_err(|status| Peer::Reader.error(status))?;
        let may_be_behind = !self.disk_synced || response.metadata().contains_key(MAY_BE_BEHIND);
        Ok(Reply { message: response.into_inner(), peer: Peer::Reader, may_be_behind })
    }
}

impl Disks {
    /// Opens the images and makes one call on them. `attempt` runs again if it did not reach them.
    pub(super) async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        request: &OpenRequest,
        attempt: impl Fn(ReaderConnection) -> F,
    ) -> Result<T> {
        let reply = self.call_if_stored(caller, request, attempt).await?;
        reply.ok_or_else(|| Code::Internal.because("the scheduler opened no disk"))
    }

    /// Like [`Self::call`], for an image that a sandbox may not have stored yet.
    pub(super) async fn call_if_stored<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        request: &OpenRequest,
        attempt: impl Fn(ReaderConnection) -> F,
    ) -> Result<Option<T>> {
        let (mut backoff, mut attempts) = (Backoff::new(), 0);
        loop {
            let Some(reader) = self.open(caller, request).await? else { return Ok(None) };
            let is_unsynced = !reader.disk_synced && request.purpose() != Purpose::History;
            let reply = timeout(self.limits.response_timeout, attempt(reader)).await;
            attempts += 1;
            match reply.map_err(|_| Peer::Reader.stalled(self.limits.response_timeout))? {
                Err(error) if error.code == Code::NotFound && is_unsynced => {
                    let note = "the disk was not synced, and may lack its guest's last writes";
                    return Err(Code::NotFound.because(format!("{error}; {note}")));
                }
                Err(error) if !is_worth_reopening(error.code) => return Err(error),
                Err(_) if attempts < ATTEMPTS => backoff.wait().await,
                Err(_) => return Err(untrusted::reader_unreachable()),
                Ok(reply) => return Ok(Some(reply)),
            }
        }
    }

    async fn open(
        &self,
        caller: &Caller,
        request: &OpenRequest,
    ) -> Result<Option<ReaderConnection>> {
        let Opened { worker, endpoint, ticket, version, disk_synced } =
            call!(self.leader.disks().open, caller, RetryPolicy::Always, request.clone()).await?;
        if ticket.is_empty() {
            return Ok(None);
        }
        let channel = self.agents.link(&worker, &endpoint)?;
        let call = Call { ticket, ..caller.call.clone() };
        Ok(Some(ReaderConnection { channel, version, disk_synced, call }))
    }
}

/// A ticket that has expired, or whose worker has restarted, is refused with `stale_epoch`.
fn is_worth_reopening(code: Code) -> bool {
    matches!(code, Code::StaleEpoch | Code::WorkerUnreachable | untrusted::NOT_SENT)
}
