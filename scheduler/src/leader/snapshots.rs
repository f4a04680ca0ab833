//! The calls that take, use, export and delete snapshots.

use std::sync::Arc;

use async_stream::try_stream;
use coppice_proto::{
    Call, Code, Result, SandboxId, SnapshotId,
    cluster::{
        BranchReply, BranchRequest, Class, CreateSnapshotRequest, DiskPiece, KeepSnapshotRequest,
        RollbackRequest, Route, Size, Snapshot, State, disk_piece::Piece,
    },
};
use coppice_storage::ImageRef;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{
    context::Context,
    fleet::{Fleet, placement::Requirements},
    proposer::Proposer,
    sandboxes::Sandboxes,
    uploads::RegisteredUpload,
    validate,
    volumes::mounts,
};
use crate::{
    ledger::{Ledger, Usage},
    storage::store_error,
    stored::{
        Answer, Branch, BranchSnapshot, CaptureIds, Command, Copies, KeepSnapshot, Rollback,
        Sandbox, Settings, TakeSnapshot, Target, open_upload::Parent,
    },
};

const PIECE_BYTES: u64 = 1 << 20;
const PIECES_AHEAD: usize = 4;

pub struct Snapshots {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    sandboxes: Arc<Sandboxes>,
}

impl Snapshots {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        sandboxes: &Arc<Sandboxes>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            proposer: proposer.clone(),
            sandboxes: sandboxes.clone(),
        }
    }

    pub async fn snapshot(&self, call: &Call, request: &CreateSnapshotRequest) -> Result<Snapshot> {
        let options = validate::snapshot_options(request)?;
        let plan = |_: &Ledger, sandbox: Sandbox| {
            let (capture_ids, options) = (CaptureIds::random(), options.clone());
            Ok(Command::TakeSnapshot(TakeSnapshot { sandbox: sandbox.id, capture_ids, options }))
        };
        self.proposer.propose_in_order(call, &request.sandbox, plan).await?.into_snapshot()
    }

    pub async fn keep(&self, call: &Call, request: KeepSnapshotRequest) -> Result<Snapshot> {
        let KeepSnapshotRequest { snapshot: source, name, labels, ttl_s } = request;
        let request = CreateSnapshotRequest { name, labels, ttl_s, ..Default::default() };
        let options = validate::snapshot_options(&request)?;
        let plan = |ledger: &Ledger| {
            let source = ledger.view(call)?.snapshot(&source)?.info.id;
            let (id, options) = (SnapshotId::random().into(), options.clone());
            Ok(Command::KeepSnapshot(KeepSnapshot { source, id, options }))
        };
        self.proposer.propose_now(call, plan).await?.into_snapshot()
    }

    pub async fn delete_snapshot(&self, call: &Call, id_or_name: &str) -> Result<()> {
        let plan = |ledger: &Ledger| {
            Ok(Command::DeleteSnapshot(ledger.view(call)?.snapshot(id_or_name)?.info.id))
        };
        self.proposer.propose_now(call, plan).await.map(drop)
    }

    pub async fn rollback(&self, call: &Call, request: &RollbackRequest) -> Result<Route> {
        let choose = |ledger: &Ledger, sandbox: &Sandbox| -> Result<_> {
            let target = ledger.view(call)?.snapshot(&request.snapshot)?;
            ledger.check_growth(sandbox, target.size())?;
            let requirements = Requirements::of(sandbox, target.size(), target.info.class)
                .restoring(&target.images);
            let requirements = Requirements { cached_on: target.worker.as_deref(), ..requirements };
            let worker = self.fleet.placer(ledger).place(&requirements)?.name.clone();
            // One worker stops the old VM before it starts the new one. Across two workers nothing
            // orders them, so a running sandbox must be paused first.
            let overlaps = sandbox.state() == State::Running && sandbox.worker() != Some(&worker);
            Ok((
                Rollback { sandbox: sandbox.id.clone(), snapshot: target.info.id, worker },
                overlaps,
            ))
        };
        let planned = self
            .cx
            .replica
            .read_local(|it| choose(it, &it.view(call)?.live_sandbox(&request.sandbox)?));
        if let Ok((Rollback { sandbox, .. }, true)) = planned
            && self.cx.replica.find_original_call(call)?.is_none()
        {
            self.sandboxes.pause(&Call { idempotency: None, ..call.clone() }, &sandbox).await?;
        }
        let plan = |ledger: &Ledger, sandbox: Sandbox| match choose(ledger, &sandbox)? {
            (rollback, false) => Ok(Command::Rollback(rollback)),
            (_, true) => Err(Code::NoCapacity.because(format!(
                "the worker of sandbox {} filled up before its rollback; try again",
                sandbox.id
            ))),
        };
        self.proposer.propose_in_order(call, &request.sandbox, plan).await?.into_route()
    }

    pub async fn branch(&self, call: &Call, request: &BranchRequest) -> Result<BranchReply> {
        validate::branch_count(request.count)?;
        let answer = match &request.snapshot {
            Some(snapshot) => self.branch_snapshot(call, request, snapshot).await?,
            None => self.branch_present(call, request).await?,
        };
        Ok(BranchReply { snapshot: answer.snapshot, items: answer.routes })
    }

    async fn branch_present(&self, call: &Call, request: &BranchRequest) -> Result<Answer> {
        let plan = |ledger: &Ledger, source: Sandbox| {
            let machine = (source.size, ledger.live_class(&source)?);
            let copies = self.plan_copies(ledger, call, request, &source, machine)?;
            let capture_ids = CaptureIds::random();
            Ok(Command::Branch(Branch { sandbox: source.id, capture_ids, copies }))
        };
        self.proposer.propose_in_order(call, &request.sandbox, plan).await
    }

    async fn branch_snapshot(
        &self,
        call: &Call,
        request: &BranchRequest,
        id_or_name: &str,
    ) -> Result<Answer> {
        let plan = |ledger: &Ledger| {
            let source = ledger.view(call)?.sandbox_with_history(&request.sandbox)?;
            let snapshot = ledger.view(call)?.snapshot(id_or_name)?;
            let (size, Snapshot { id, sandbox, class, .. }) = (snapshot.size(), snapshot.info);
            if sandbox != source.id {
                let message = format!("snapshot {id} is of sandbox {sandbox}, not {}", source.id);
                return Err(Code::InvalidRequest.because(message));
            }
            let class = class.ok_or_else(|| {
                Code::Conflict.because(format!(
                    "snapshot {id} holds only a disk; create from it with disk_only"
                ))
            })?;
            let copies = self.plan_copies(ledger, call, request, &source, (size, class))?;
            Ok(Command::BranchSnapshot(BranchSnapshot { snapshot: id, copies }))
        };
        self.proposer.propose_now(call, plan).await
    }

    /// Chooses the settings and the workers of a branch's copies of a machine of `source`.
    fn plan_copies(
        &self,
        ledger: &Ledger,
        call: &Call,
        request: &BranchRequest,
        source: &Sandbox,
        (size, class): (Size, Class),
    ) -> Result<Copies> {
        let view = ledger.view(call)?;
        view.check_may_create()?;
        mounts::check_branch(ledger, &view, source, request.count)?;
        let mut settings = Settings {
            created_by: call.key_id(),
            name: None,
            public_ports: Vec::new(),
            token_keys: Vec::new(),
            ..source.settings.clone()
        };
        settings.note_token_key(ledger, &request.token_key);
        settings.exposure.clone_from(&request.exposure);
        ledger.check_lifetime(&source.tenant, request.lifetime)?;
        ledger.check_size(&source.tenant, Size::default(), size)?;
        settings.extend(&request.labels, &request.env, request.lifetime)?;
        if let Some(network) = request.network.clone() {
            view.check_policy(&network, Some(source))?;
            settings.outbound = Some(validate::outbound(ledger, &source.tenant, network)?);
        }
        validate::room_for_history(ledger, &source.tenant, &settings)?;
        let wanted = Usage::running(size, request.count.into());
        ledger.check_quota(&source.tenant, Usage::default(), wanted)?;
        let requirements = Requirements {
            cached_on: source.worker().or(source.last_worker.as_deref()),
            is_new: true,
            ..Requirements::new(size, Some(class), &settings).restoring(&source.head)
        };
        let mut placer = self.fleet.placer(ledger);
        let target = |_| {
            let worker = placer.place(&requirements)?.name.clone();
            Ok(Target { sandbox: SandboxId::random().into(), worker })
        };
        let targets = (0..request.count).map(target).collect::<Result<_>>()?;
        Ok(Copies { settings, targets })
    }

    pub async fn export_disk(
        &self,
        call: &Call,
        id_or_name: &str,
    ) -> Result<impl Stream<Item = Result<DiskPiece>> + use<>> {
        let tenant = &call.tenant;
        let find = |ledger: &Ledger| ledger.view(call)?.snapshot(id_or_name);
        let id = self.cx.replica.read(find).await??.info.id;
        let keyring = self.cx.replica.read_local(|ledger| self.cx.keys.keyring(ledger, tenant))?;
        // An empty upload pins the disk, so that a delete or a compaction cannot free it during the
        // export.
        let pin = RegisteredUpload::open(&self.cx, tenant, Some(Parent::Snapshot(id))).await?;
        let disk = ImageRef::from_bytes(&pin.parent.disk).map_err(store_error)?;
        let disk = self.cx.config.store.image(disk, keyring);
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
