//! Calls on a volume's files, with no VM. As for a stored disk, the leader checks the key's grant,
//! chooses a worker, and gives a ticket that is good for one call to that worker.

use coppice_mesh::Link;
use coppice_proto::{
    Call, Code, Result,
    agent::{Entry, Folder},
    cluster::{
        MakeFolderRequest, OpenVolumeRequest, SetMetadataRequest, VolumeTicket,
        volume_files_client::VolumeFilesClient,
    },
    limits::AGENT_MESSAGE_BYTES,
};
use tokio::time::timeout;
use tonic::Request;

use super::Files;
use crate::service::{
    agents::untrusted::{self, Peer},
    backoff::Backoff,
    caller::Caller,
    check,
    ids::VolumeRef,
    leader::{RetryPolicy, call},
};

/// Each attempt gets a new ticket, and the leader may then choose another worker.
const ATTEMPTS: u32 = 3;

/// A volume that is open on a worker, ready for one call.
pub struct VolumeConnection {
    channel: Link,
    call: Call,
}

#[derive(Clone, Copy, PartialEq)]
pub enum VolumeAccess {
    Read,
    Write,
}

impl VolumeConnection {
    pub fn client(&self) -> VolumeFilesClient<Link> {
        VolumeFilesClient::new(self.channel.clone()).max_decoding_message_size(AGENT_MESSAGE_BYTES)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }
}

impl Files {
    /// Like [`Self::make_dir`], with a mode for every directory that it makes.
    pub async fn make_volume_dir(
        &self,
        caller: &Caller,
        volume: &VolumeRef,
        request: &MakeFolderRequest,
    ) -> Result<(Entry, bool)> {
        check::path("path", request.path.clone())?;
        let folder = self.call_volume(caller, volume, VolumeAccess::Write, |server| async move {
            Peer::Volume.reply(server.client().make_folder(server.request(request.clone())).await)
        });
        let Folder { entry, made } = folder.await?;
        Ok((entry.ok_or_else(|| Peer::Volume.protocol_violation("a folder with no entry"))?, made))
    }

    pub async fn set_volume_metadata(
        &self,
        caller: &Caller,
        volume: &VolumeRef,
        request: &SetMetadataRequest,
    ) -> Result<Entry> {
        check::path("path", request.path.clone())?;
        let entry = self.call_volume(caller, volume, VolumeAccess::Write, |server| async move {
            Peer::Volume.reply(server.client().set_metadata(server.request(request.clone())).await)
        });
        entry.await
    }

    /// Opens the volume and makes one call on it. A change is tried again only if it had no effect.
    pub(super) async fn call_volume<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        volume: &VolumeRef,
        access: VolumeAccess,
        attempt: impl Fn(VolumeConnection) -> F,
    ) -> Result<T> {
        let (mut backoff, limit) = (Backoff::new(), self.limits.response_timeout);
        for _ in 0..ATTEMPTS {
            let server = self.open_volume(caller, volume, access).await?;
            let reply = timeout(limit, attempt(server)).await;
            match reply.map_err(|_| Peer::Volume.stalled(limit))? {
                Err(error) if may_repeat(error.code, access) => backoff.wait().await,
                reply => return reply,
            }
        }
        Err(untrusted::volume_unreachable())
    }

    async fn open_volume(
        &self,
        caller: &Caller,
        volume: &VolumeRef,
        access: VolumeAccess,
    ) -> Result<VolumeConnection> {
        let caller = &caller.without_idempotency();
        let request =
            OpenVolumeRequest { volume: volume.0.clone(), write: access == VolumeAccess::Write };
        let VolumeTicket { worker, endpoint, ticket, .. } =
            call!(self.leader.volumes().open_volume, caller, RetryPolicy::Always, request).await?;
        let channel = self.agents.link(&worker, &endpoint)?;
        Ok(VolumeConnection { channel, call: Call { ticket, ..caller.call.clone() } })
    }
}

/// A ticket that has expired, or whose worker has restarted, is refused with `stale_epoch`.
fn may_repeat(code: Code, access: VolumeAccess) -> bool {
    matches!(code, Code::StaleEpoch | untrusted::NOT_SENT)
        || (code == Code::WorkerUnreachable && access == VolumeAccess::Read)
}
