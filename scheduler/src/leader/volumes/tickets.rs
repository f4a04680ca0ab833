//! Has a worker serve one call on a volume's files, with no sandbox.
//!
//! As for a stored disk, the leader sends the worker the root and the keys, and its call to the
//! worker lasts as long as the ticket's. A call that writes also gets a token for its commits. Tokens
//! are only in this leader's memory, so a write that an election interrupts fails.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    cluster::{
        IssueTicketRequest, OpenVolumeRequest, Scope, VolumeCommit, VolumeHead, VolumeTicket,
        WorkerInfo, issue_ticket_request::Content, volume_tickets_client::VolumeTicketsClient,
    },
};
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::Streaming;

use super::mounts::bucket_access;
use crate::{
    leader::{
        context::Context,
        fleet::{Fleet, presence::Liveness},
        pins::{ImageSet, Pin},
        uploads::UPLOAD_TIMEOUT,
        validate::invalid,
    },
    ledger::Ledger,
    stored::worker::AdminState,
};

/// How many workers are asked in turn, and how long each has to answer.
const WORKERS_TO_TRY: usize = 3;
const ISSUE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Tickets {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    /// By token. A call that only reads has one too, which no worker is told.
    open: Mutex<HashMap<String, OpenCall>>,
}

#[derive(Clone)]
pub(super) struct OpenCall {
    /// Its commits are made with its API key, so they end when that does.
    pub call: Call,
    pub last_commit: Option<u64>,
    worker: String,
    volume: String,
}

/// Keeps a call on record until it is dropped.
struct Registration {
    tickets: Arc<Tickets>,
    token: String,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.tickets.open.lock().remove(&self.token);
    }
}

impl Tickets {
    pub(super) fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>) -> Self {
        Self { cx: cx.clone(), fleet: fleet.clone(), open: Mutex::default() }
    }

    /// Whether a worker may be serving a ticket's call.
    pub fn on_worker(&self, worker: &str) -> bool {
        self.open.lock().values().any(|open| open.worker == worker)
    }

    pub async fn issue(
        self: &Arc<Self>,
        call: &Call,
        request: &OpenVolumeRequest,
    ) -> Result<VolumeTicket> {
        let replica = &self.cx.replica;
        let (issue, pin) = replica.read(|ledger| self.plan(ledger, call, request)).await??;
        let mut failure = None;
        for worker in replica.read_local(|ledger| self.choose_workers(ledger, &issue.volume))? {
            let registration = self.register(call, &worker.name, &issue.volume);
            let write_token = request.write.then(|| registration.token.clone());
            match self
                .send(call, &worker, IssueTicketRequest { write_token, ..issue.clone() })
                .await
            {
                Ok((ticket, mut until_done)) => {
                    self.cx.spawn(async move {
                        _ = timeout(UPLOAD_TIMEOUT, until_done.message()).await;
                        drop((registration, pin));
                    });
                    let WorkerInfo { name: worker, endpoint, .. } = worker;
                    return Ok(VolumeTicket { worker, endpoint, ticket, volume: issue.volume });
                }
                Err(error) => failure = failure.or(Some(format!("{}: {error}", worker.name))),
            }
        }
        let why = failure.unwrap_or_else(|| "all have lost touch with the scheduler".into());
        Err(Code::WorkerUnreachable.because(format!("no worker can open the volume; {why}")))
    }

    /// The call that a commit's token was issued for.
    pub(super) fn writer(&self, token: &str, commit: &VolumeCommit) -> Result<OpenCall> {
        let open = self.open.lock().get(token).cloned();
        let open = open.filter(|it| it.worker == commit.worker && it.volume == commit.volume);
        open.ok_or_else(|| Code::StaleEpoch.because("the write's ticket has ended; try it again"))
    }

    pub(super) fn note_commit(&self, token: &str, id: u64) {
        if let Some(open) = self.open.lock().get_mut(token) {
            open.last_commit = Some(id);
        }
    }

    fn plan(
        &self,
        ledger: &Ledger,
        call: &Call,
        request: &OpenVolumeRequest,
    ) -> Result<(IssueTicketRequest, Pin)> {
        let (view, tenant) = (ledger.view(call)?, &call.tenant);
        let (volume, version) = view.volume_reference(&request.volume)?;
        if request.write {
            view.grant.require_scope(Scope::Use)?;
            view.writable_volume(&volume.info.id)?;
            if let Some(version) = &version {
                return Err(invalid(format!(
                    "version {version} never changes, so it cannot be written"
                )));
            }
        }
        let (id, root) = (volume.info.id.clone(), ledger.volume_root(&volume, version.as_deref())?);
        let set = ImageSet {
            tenant: tenant.clone(),
            holders: Vec::new(),
            images: vec![root.tree.clone()],
            disk_synced: true,
        };
        let content = match volume.info.bucket.clone() {
            Some(bucket) => Content::Bucket(bucket_access(ledger, &self.cx.keys, tenant, bucket)?),
            None if version.is_some() => {
                Content::Head(VolumeHead { root: Some(root), ..Default::default() })
            }
            None => Content::Head(ledger.volume_head(&volume)),
        };
        let issue = IssueTicketRequest {
            tenant: tenant.clone(),
            volume: id,
            keys: self.cx.keys.keys_to_send(ledger, Some(tenant))?,
            content: Some(content),
            write_token: None,
        };
        Ok((issue, self.cx.pins.pin(set, false)))
    }

    /// The best workers first. A volume's calls all go to one, so that they share a cache.
    fn choose_workers(&self, ledger: &Ledger, volume: &str) -> Result<Vec<WorkerInfo>> {
        let workers = ledger.hosts.values().map(|host| &host.worker);
        let mut workers: Vec<_> = workers
            .filter(|it| it.info.mounts_volumes && it.admin_state() != AdminState::Lost)
            .map(|it| (self.fleet.presence.liveness(&it.info.name), it))
            .collect();
        if workers.is_empty() {
            return Err(
                Code::NoCompatibleWorker.because("no worker is new enough to open a volume")
            );
        }
        workers.retain(|(liveness, _)| *liveness != Liveness::Unreachable);
        workers.sort_by_cached_key(|(liveness, it)| {
            let lot = *blake3::hash(format!("{volume}/{}", it.info.name).as_bytes()).as_bytes();
            Reverse((*liveness, it.admin_state() == AdminState::Serving, lot))
        });
        Ok(workers.iter().take(WORKERS_TO_TRY).map(|(_, it)| it.info.clone()).collect())
    }

    fn register(self: &Arc<Self>, call: &Call, worker: &str, volume: &str) -> Registration {
        let token = format!("{:032x}", rand::random::<u128>());
        let (call, worker, volume) =
            (Call { idempotency: None, ..call.clone() }, worker.into(), volume.into());
        self.open
            .lock()
            .insert(token.clone(), OpenCall { call, last_commit: None, worker, volume });
        Registration { tickets: self.clone(), token }
    }

    /// Returns the ticket, and a stream that ends with the ticket's call.
    async fn send(
        &self,
        call: &Call,
        worker: &WorkerInfo,
        request: IssueTicketRequest,
    ) -> Result<(String, Streaming<VolumeTicket>)> {
        let mut client = VolumeTicketsClient::new(self.cx.shared_link(worker)?);
        let issued = async {
            let mut stream = client.issue(call.request(request)).await?.into_inner();
            Result::<_>::Ok(stream.message().await?.map(|issued| (issued.ticket, stream)))
        };
        let issued = timeout(ISSUE_TIMEOUT, issued).await.unwrap_or(Ok(None))?;
        issued.ok_or_else(|| Code::WorkerUnreachable.because("it does not answer"))
    }
}
