//! Finds what garbage collection must keep of volumes, beyond the ledger's roots.
//!
//! A mount registers no upload in the log, and may commit a file that it opened many commits ago. So
//! after it has listed the bucket, a round does this:
//!
//! 1. It begins to note each root that a commit replaces.
//! 2. It asks every worker what its mounts hold: their uploads, open files and cached heads, and
//!    each session that a snapshot has saved, until that snapshot is committed.
//! 3. It reads the ledger's roots.
//!
//! Whatever a mount holds after step 2, it held at its answer, or has uploaded since the listing, or
//! took from a root that was a head after step 1. Each of those is kept. If a worker that may still
//! commit gives no answer, the round deletes no chunk of any volume.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{Empty, PinnedObjects, WorkerInfo, volume_pins_client::VolumePinsClient},
    volumes::UPLOAD_PREFIX,
};
use coppice_storage::{ImageRef, ObjectInfo, ObjectName};
use futures::{StreamExt, stream};
use prost::Message;
use tokio::{sync::mpsc::UnboundedReceiver, time::timeout};

use super::{backups::VolumeBackups, tickets::Tickets};
use crate::{
    leader::{
        context::Context,
        fleet::{Fleet, presence::Liveness},
    },
    ledger::{Ledger, Roots},
    raft::now_ms,
    stored::worker::AdminState,
};

const CONCURRENT_WORKERS: usize = 64;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// A worker that lists more than this counts as silent.
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// A commit that was proposed just in time may be applied this much later.
const COMMIT_MARGIN_MS: u64 = 60_000;

pub struct VolumeCollection {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    tickets: Arc<Tickets>,
    backups: Arc<VolumeBackups>,
}

/// A round between steps 2 and 3.
pub struct PinSurvey {
    replaced_roots: UnboundedReceiver<Bytes>,
    pins: VolumePins,
    /// The workers that gave no answer, each with whether it had a ticket when it was asked.
    silent: Vec<(String, bool)>,
}

#[derive(Default)]
pub struct VolumePins {
    /// Some may be from a mount that has been fenced for long, and be damaged by now.
    pub images: HashSet<ImageRef>,
    uploads: HashSet<String>,
    /// What is needed is not fully known, so every chunk of a volume stays.
    pub is_incomplete: bool,
}

impl VolumePins {
    /// Whether an object must stay, even if no image reaches it.
    pub fn keeps(&self, name: &ObjectName) -> bool {
        is_of_volume(name) && (self.is_incomplete || self.uploads.contains(name.upload_id()))
    }

    fn add_image(&mut self, image: &[u8]) {
        self.images.extend(ImageRef::from_bytes(image).ok().filter(|_| !image.is_empty()));
    }
}

fn is_of_volume(name: &ObjectName) -> bool {
    name.upload_id().starts_with(UPLOAD_PREFIX)
}

impl VolumeCollection {
    pub(super) fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        tickets: &Arc<Tickets>,
        backups: &Arc<VolumeBackups>,
    ) -> Self {
        let (fleet, tickets, backups) = (fleet.clone(), tickets.clone(), backups.clone());
        Self { cx: cx.clone(), fleet, tickets, backups }
    }

    /// Takes steps 1 and 2. No worker is asked if none of the `listed` objects is a volume's.
    pub async fn survey(&self, listed: &[ObjectInfo]) -> PinSurvey {
        let replaced_roots = self.cx.replica.feed.replaced_roots.subscribe();
        let mut survey = PinSurvey { replaced_roots, pins: Default::default(), silent: Vec::new() };
        if !listed.iter().any(|object| is_of_volume(&object.name)) {
            return survey;
        }
        let ask = |worker: WorkerInfo| async move {
            let had_ticket = self.tickets.on_worker(&worker.name);
            let late = || Err(Code::WorkerUnreachable.because("it does not answer"));
            let answer =
                timeout(ANSWER_TIMEOUT, self.ask(&worker)).await.unwrap_or_else(|_| late());
            (worker.name, had_ticket, answer)
        };
        let workers = stream::iter(self.cx.replica.read_local(mounting_workers));
        let mut answers = workers.map(ask).buffer_unordered(CONCURRENT_WORKERS);
        while let Some((worker, had_ticket, answer)) = answers.next().await {
            match answer {
                Ok(PinnedObjects { images, uploads }) => {
                    images.iter().for_each(|image| survey.pins.add_image(image));
                    survey.pins.uploads.extend(uploads);
                }
                Err(error) => {
                    tracing::debug!(worker, %error, "cannot list what a worker's mounts hold");
                    survey.silent.push((worker, had_ticket));
                }
            }
        }
        survey
    }

    /// Ends a survey. `roots` must have been read after it.
    pub async fn finish(&self, survey: PinSurvey, roots: &Roots) -> VolumePins {
        let PinSurvey { mut replaced_roots, mut pins, silent } = survey;
        replaced_roots.close();
        while let Ok(root) = replaced_roots.try_recv() {
            pins.add_image(&root);
        }
        let since_ms = now_ms().saturating_sub(COMMIT_MARGIN_MS);
        for (worker, had_ticket) in silent {
            let has_mount = roots.volume_writers.get(&worker).is_some_and(|ms| *ms > since_ms);
            if has_mount || had_ticket || self.tickets.on_worker(&worker) {
                tracing::warn!(worker, "volumes are not collected: it did not list its mounts");
                pins.is_incomplete = true;
            }
        }
        // The store may be full, and the rest of the round can still free space.
        if let Err(error) = self.backups.reconcile().await {
            tracing::warn!(%error, "volumes are not collected: cannot record their roots");
            pins.is_incomplete = true;
        }
        pins
    }

    async fn ask(&self, worker: &WorkerInfo) -> Result<PinnedObjects> {
        // Every round would wait out its timeout, and backups and verification wait for a round.
        if self.fleet.presence.liveness(&worker.name) == Liveness::Unreachable {
            return Err(Code::WorkerUnreachable.because("it has lost touch with the scheduler"));
        }
        let mut client = VolumePinsClient::new(self.cx.link(worker)?);
        let mut pages = client.list_volume_pins(Empty {}).await?.into_inner();
        let (mut all, mut bytes) = (PinnedObjects::default(), 0);
        while let Some(mut page) = pages.message().await? {
            bytes += page.encoded_len();
            if bytes > MAX_ANSWER_BYTES {
                return Err(Code::LimitExceeded.because("its list is too long"));
            }
            all.images.append(&mut page.images);
            all.uploads.append(&mut page.uploads);
        }
        Ok(all)
    }
}

/// A worker that was declared lost can commit nothing.
fn mounting_workers(ledger: &Ledger) -> Vec<WorkerInfo> {
    let workers = ledger.hosts.values().map(|host| &host.worker);
    let able = workers.filter(|it| it.info.mounts_volumes && it.admin_state() != AdminState::Lost);
    able.map(|worker| worker.info.clone()).collect()
}
