//! Plans for the calls that make, use and delete snapshots.

use coppice_proto::{
    Call, Code, Result, SandboxId,
    cluster::{
        BranchReply, BranchRequest, CreateSnapshotRequest, RollbackRequest, Route, Snapshot, State,
    },
};

use super::{Leader, access, placement::Need, validate};
use crate::{
    ledger::{Ledger, Usage},
    stored::{Branch, Command, Copies, Mint, Rollback, Sandbox, Seat, Settings, TakeSnapshot},
};

impl Leader {
    pub async fn snapshot(&self, call: &Call, request: &CreateSnapshotRequest) -> Result<Snapshot> {
        let keep = validate::keep(request)?;
        let plan = |_: &Ledger, sandbox: Sandbox| {
            let (mint, keep) = (Mint::random(), keep.clone());
            Ok(Command::TakeSnapshot(TakeSnapshot { sandbox: sandbox.id, mint, keep }))
        };
        self.in_turn(call, &request.sandbox, plan).await?.into_snapshot()
    }

    pub async fn delete_snapshot(&self, call: &Call, handle: &str) -> Result<()> {
        let plan = |ledger: &Ledger| {
            Ok(Command::DeleteSnapshot(ledger.snapshot(&call.tenant, handle)?.about.id))
        };
        self.at_once(call, plan).await.map(drop)
    }

    pub async fn rollback(&self, call: &Call, request: &RollbackRequest) -> Result<Route> {
        let choose = |ledger: &Ledger, sandbox: &Sandbox| -> Result<_> {
            let target = ledger.snapshot(&call.tenant, &request.snapshot)?;
            ledger.check_growth(sandbox, target.size())?;
            let need = Need::of(sandbox, target.size(), target.about.class);
            let need = Need { near: target.worker.as_deref(), ..need };
            let worker = self.placer(ledger).place(&need)?.name.clone();
            // A worker ends the old VM before it starts the new. Two workers keep no such order.
            let overlaps = sandbox.state() == State::Running && sandbox.worker() != Some(&worker);
            Ok((
                Rollback { sandbox: sandbox.id.clone(), snapshot: target.about.id, worker },
                overlaps,
            ))
        };
        let foreseen =
            self.replica.peek(|it| choose(it, &it.live_sandbox(&call.tenant, &request.sandbox)?));
        if let Ok((Rollback { sandbox, .. }, true)) = foreseen
            && self.replica.recall(call)?.is_none()
        {
            self.pause(&Call { idempotency: None, ..call.clone() }, &sandbox).await?;
        }
        let plan = |ledger: &Ledger, sandbox: Sandbox| match choose(ledger, &sandbox)? {
            (rollback, false) => Ok(Command::Rollback(rollback)),
            (_, true) => Err(Code::NoCapacity.because(format!(
                "the worker of sandbox {} filled up before its rollback; try again",
                sandbox.id
            ))),
        };
        self.in_turn(call, &request.sandbox, plan).await?.into_route()
    }

    pub async fn branch(&self, call: &Call, request: &BranchRequest) -> Result<BranchReply> {
        validate::branch_count(request.count)?;
        let plan = |ledger: &Ledger, source: Sandbox| {
            let class = Some(ledger.live_class(&source)?);
            let mut settings = Settings {
                name: None,
                public_ports: Vec::new(),
                token_keys: Vec::new(),
                ..source.settings.clone()
            };
            settings.note_token_key(ledger, &request.token_key);
            settings.exposure.clone_from(&request.exposure);
            settings.extend(&request.labels, &request.env, request.lifetime)?;
            if let Some(network) = request.network.clone() {
                settings.outbound = Some(access::outbound(ledger, &call.tenant, network)?);
            }
            let wanted = Usage::running(source.size, request.count.into());
            ledger.check_quota(&call.tenant, Usage::default(), wanted)?;
            let near = source.worker().or(source.last_worker.as_deref());
            let (need, mut placer) = (
                Need { near, fresh: true, ..Need::new(source.size, class, &settings) },
                self.placer(ledger),
            );
            let seat = |_| {
                Ok(Seat {
                    sandbox: SandboxId::random().into(),
                    worker: placer.place(&need)?.name.clone(),
                })
            };
            let seats = (0..request.count).map(seat).collect::<Result<_>>()?;
            let copies = Copies { settings, seats };
            Ok(Command::Branch(Branch { sandbox: source.id, mint: Mint::random(), copies }))
        };
        let answer = self.in_turn(call, &request.sandbox, plan).await?;
        Ok(BranchReply { snapshot: answer.snapshot, items: answer.routes })
    }
}
