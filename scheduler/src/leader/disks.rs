//! Opens a tenant's stored images for reading on a worker, with no VM.
//!
//! The leader finds the images, pins them, and sends them with their keys to one worker, which
//! answers with a ticket for the gateway. That call to the worker lasts as long as the read, and so
//! does the pin. Only the capture of a sandbox that may have changed needs a log entry.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Call, Code, Error, Result,
    cluster::{State, WorkerInfo},
    disks::{
        GrantRequest, Granted, OpenRequest, Opened, Subject, grants_client::GrantsClient,
        open_request::Purpose, subject::Kind,
    },
};
use futures::future::try_join_all;
use tokio::time::timeout;
use tonic::Streaming;

use super::{
    context::Context,
    fleet::{Fleet, presence::Liveness},
    pins::{Holder, ImageSet, Pin},
    proposer::Proposer,
    sandboxes::Sandboxes,
    uploads::UPLOAD_TIMEOUT,
};
use crate::{
    ledger::{Host, Ledger, View, has_all},
    stored::{CaptureIds, Checkpoint, Command, Sandbox, worker::AdminState},
};

/// How many workers are asked in turn, and how long each has to answer.
const WORKERS_TO_TRY: usize = 3;
const GRANT_TIMEOUT: Duration = Duration::from_secs(5);
/// After this wait for a deleted sandbox's last disk, the one before it is read.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Disks {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    sandboxes: Arc<Sandboxes>,
}

impl Disks {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        sandboxes: &Arc<Sandboxes>,
    ) -> Self {
        let (cx, fleet, proposer) = (cx.clone(), fleet.clone(), proposer.clone());
        Self { cx, fleet, proposer, sandboxes: sandboxes.clone() }
    }

    pub async fn open(&self, call: &Call, request: &OpenRequest) -> Result<Opened> {
        let (replica, tenant, purpose) = (&self.cx.replica, &call.tenant, request.purpose());
        let holders = replica.read(|ledger| find_holders(&ledger.view(call)?, request)).await??;
        if request.version.is_empty() {
            try_join_all(holders.iter().map(|holder| self.save(call, holder, purpose))).await?;
        }
        let Some(pin) = replica.read_local(|ledger| self.pin(ledger, tenant, holders, request))?
        else {
            return Ok(Opened::default());
        };

        let keys = replica.read_local(|ledger| self.cx.keys.keys_to_send(ledger, Some(tenant)))?;
        let images = pin.set.images.clone();
        let grant = GrantRequest { tenant: tenant.clone(), purpose: purpose.into(), images, keys };
        let mut failure = None;
        for worker in replica.read_local(|ledger| self.choose_workers(ledger, &pin.set))? {
            match self.grant(call, &worker, grant.clone()).await {
                Ok((ticket, mut until_read)) => {
                    let (version, disk_synced) = (pin.version.clone(), pin.set.disk_synced);
                    self.cx.spawn(async move {
                        _ = timeout(UPLOAD_TIMEOUT, until_read.message()).await;
                        drop(pin);
                    });
                    let WorkerInfo { name: worker, endpoint, .. } = worker;
                    return Ok(Opened { worker, endpoint, ticket, version, disk_synced });
                }
                Err(error) => failure = failure.or(Some(format!("{}: {error}", worker.name))),
            }
        }
        let why = failure.unwrap_or_else(|| "all have lost touch with the scheduler".into());
        Err(Code::WorkerUnreachable.because(format!("no worker can read the disk; {why}")))
    }

    /// Brings a sandbox's stored images up to date.
    async fn save(&self, call: &Call, holder: &Holder, purpose: Purpose) -> Result<()> {
        let Holder::Sandbox(id) = holder else { return Ok(()) };
        let sandbox = self.cx.replica.read_local(|it| it.sandbox_with_history(&call.tenant, id))?;
        if sandbox.state() == State::Deleted {
            _ = timeout(LAST_SAVE_TIMEOUT, self.sandboxes.wait_for_last_disk(&sandbox.id())).await;
            return Ok(());
        }
        if purpose == Purpose::History || sandbox.is_saved() {
            return Ok(());
        }
        let plan = |_: &Ledger, sandbox: Sandbox| {
            let capture_ids = CaptureIds::random();
            Ok(Command::Checkpoint(Checkpoint { sandbox: sandbox.id, capture_ids }))
        };
        let call = Call { idempotency: None, ..call.clone() };
        self.proposer.propose_in_order(&call, id, plan).await.map(drop)
    }

    /// Returns `None` for a history that was never stored.
    fn pin(
        &self,
        ledger: &Ledger,
        tenant: &str,
        holders: Vec<Holder>,
        request: &OpenRequest,
    ) -> Result<Option<Pin>> {
        let (purpose, pins) = (request.purpose(), &self.cx.pins);
        if purpose == Purpose::Diff
            && let Some(pin) = pins.renew(&request.version, &holders)
        {
            return Ok(Some(pin));
        }
        let stored = holders.iter().map(|holder| Stored::of(ledger, tenant, holder));
        let stored = stored.collect::<Result<Vec<_>>>()?;
        let images = match (purpose, &stored[..]) {
            (Purpose::History, [only]) => match &only.history {
                Some(history) => vec![history.clone()],
                None => return Ok(None),
            },
            (Purpose::Diff, [only]) => {
                let base = only.base_disk.clone().ok_or_else(|| has_no_base(&holders[0]))?;
                vec![base, only.disk.clone()]
            }
            _ => stored.iter().map(|it| it.disk.clone()).collect(),
        };
        let disk_synced = stored.iter().all(|it| it.disk_synced);
        // A snapshot's disk is found in the ledger again, but a sandbox's is replaced.
        let may_change = holders.iter().any(|holder| matches!(holder, Holder::Sandbox(_)));
        let set = ImageSet { tenant: tenant.into(), holders, images, disk_synced };
        if !request.version.is_empty() && request.version != set.version() {
            return Err(Code::HistoryChanged.because(
                "the disk that the earlier pages came from is no longer kept; start from the first",
            ));
        }
        Ok(Some(pins.pin(set, purpose == Purpose::Diff && may_change)))
    }

    /// The best workers first. The one that stored the images has their chunks cached. Failing
    /// that, a tenant's reads all go to one worker, so they share a cache and its key goes to few.
    fn choose_workers(&self, ledger: &Ledger, set: &ImageSet) -> Result<Vec<WorkerInfo>> {
        let stored = set.holders.iter().flat_map(|holder| Stored::of(ledger, &set.tenant, holder));
        let stored = Vec::from_iter(stored);
        let cached_on = stored.last().and_then(|subject| subject.worker.as_ref());
        let sources =
            Vec::from_iter(stored.iter().flat_map(|it| ledger.sandboxes.get(&it.sandbox)));
        let has_labels = |worker: &WorkerInfo| {
            sources.iter().all(|source| has_all(&worker.labels, &source.settings.worker_labels))
        };
        let workers = ledger.hosts.iter().map(|(_, Host { worker, .. })| worker);
        let mut workers: Vec<_> = workers
            .filter(|it| it.info.reads_disks && it.admin_state() != AdminState::Lost)
            .filter(|it| has_labels(&it.info))
            .map(|it| (self.fleet.presence.liveness(&it.info.name), it))
            .collect();
        if workers.is_empty() {
            return Err(Code::NoCompatibleWorker
                .because("no worker both has the sandbox's `worker_labels` and is new enough to read its disk"));
        }
        workers.retain(|(liveness, _)| *liveness != Liveness::Unreachable);
        workers.sort_by_cached_key(|(liveness, it)| {
            let name = &it.info.name;
            let lot = *blake3::hash(format!("{}/{name}", set.tenant).as_bytes()).as_bytes();
            let is_serving = it.admin_state() == AdminState::Serving;
            Reverse((*liveness, cached_on == Some(name), is_serving, lot))
        });
        Ok(workers.iter().take(WORKERS_TO_TRY).map(|(_, it)| it.info.clone()).collect())
    }

    /// Returns the ticket, and a stream that ends with the ticket's call.
    async fn grant(
        &self,
        call: &Call,
        worker: &WorkerInfo,
        request: GrantRequest,
    ) -> Result<(String, Streaming<Granted>)> {
        let mut client = GrantsClient::new(self.cx.shared_link(worker)?);
        let granted = async {
            let mut stream = client.grant(call.request(request)).await?.into_inner();
            Result::<_>::Ok(stream.message().await?.map(|granted| (granted.ticket, stream)))
        };
        let granted = timeout(GRANT_TIMEOUT, granted).await.unwrap_or(Ok(None))?;
        granted.ok_or_else(|| Code::WorkerUnreachable.because("it does not answer"))
    }
}

/// What a holder has to read.
struct Stored {
    /// The sandbox that wrote it.
    sandbox: String,
    disk: Bytes,
    disk_synced: bool,
    base_disk: Option<Bytes>,
    history: Option<Bytes>,
    /// Where its chunks may be cached.
    worker: Option<String>,
}

impl Stored {
    fn of(ledger: &Ledger, tenant: &str, holder: &Holder) -> Result<Self> {
        Ok(match holder {
            Holder::Snapshot(id) => {
                let snapshot = ledger.snapshot(tenant, id)?;
                Self {
                    sandbox: snapshot.info.sandbox,
                    disk: snapshot.images.disk,
                    disk_synced: snapshot.info.disk_synced,
                    base_disk: snapshot.base_disk,
                    history: None,
                    worker: snapshot.worker,
                }
            }
            Holder::Sandbox(id) => {
                let sandbox = ledger.sandbox_with_history(tenant, id)?;
                let worker = sandbox.worker().map(str::to_owned).or(sandbox.last_worker.clone());
                let branched_from =
                    || Some(ledger.snapshots.get(sandbox.branched_from.as_ref()?)?.images.disk);
                Self {
                    sandbox: id.clone(),
                    disk: sandbox.head.disk.clone(),
                    disk_synced: sandbox.disk_synced && !sandbox.is_saving_last_disk(),
                    base_disk: sandbox.base_disk.clone().or_else(branched_from),
                    history: sandbox.history.clone(),
                    worker,
                }
            }
        })
    }
}

/// The rows that a request names, with its subject last.
fn find_holders(view: &View, request: &OpenRequest) -> Result<Vec<Holder>> {
    let no_subject = Subject::default();
    let from = request.from.iter().filter(|_| request.purpose() == Purpose::Diff);
    let subjects = from.chain([request.subject.as_ref().unwrap_or(&no_subject)]);
    subjects.map(|subject| find_holder(view, subject)).collect()
}

fn find_holder(view: &View, subject: &Subject) -> Result<Holder> {
    let snapshot = |name: &str| Ok(Holder::Snapshot(view.snapshot(name)?.info.id));
    let sandbox = |name: &str| Ok(Holder::Sandbox(view.sandbox_with_history(name)?.id));
    match &subject.kind {
        Some(Kind::Snapshot(name)) => snapshot(name),
        Some(Kind::Sandbox(name)) => sandbox(name),
        Some(Kind::Either(id)) if view.snapshot(id).is_ok_and(|it| it.info.id == *id) => {
            snapshot(id)
        }
        Some(Kind::Either(name)) if view.sandbox(name).is_ok() => sandbox(name),
        Some(Kind::Either(name)) => snapshot(name).map_err(|_| {
            Code::NotFound.because(format!("there is no snapshot or sandbox {name:.80}"))
        }),
        None => Err(Code::InvalidRequest.because("name a snapshot or a sandbox")),
    }
}

fn has_no_base(holder: &Holder) -> Error {
    Code::InvalidRequest.because(format!(
        "{} is from a release that did not record what a sandbox was created from; give `from`",
        holder.id()
    ))
}
