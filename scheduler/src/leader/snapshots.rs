//! Plans for the calls that make, use and delete snapshots.

use coppice_proto::{
    Call, Result, SandboxId,
    cluster::{
        BranchReply, BranchRequest, CreateSnapshotRequest, RollbackRequest, Route, Snapshot,
    },
};

use super::{Leader, access, placement::Need, validate};
use crate::{
    ledger::Ledger,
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
        let plan = |ledger: &Ledger, sandbox: Sandbox| {
            let target = ledger.snapshot(&call.tenant, &request.snapshot)?;
            let (size, class) = (target.size(), target.about.class);
            let need = Need { size, class, leaving: sandbox.placement() };
            let (worker, snapshot) = (self.place(ledger, &need)?.name, target.about.id);
            Ok(Command::Rollback(Rollback { sandbox: sandbox.id, snapshot, worker }))
        };
        self.in_turn(call, &request.sandbox, plan).await?.into_route()
    }

    pub async fn branch(&self, call: &Call, request: &BranchRequest) -> Result<BranchReply> {
        validate::branch_count(request.count)?;
        let plan = |ledger: &Ledger, source: Sandbox| {
            let class = Some(ledger.live_class(&source)?);
            let mut settings = Settings { name: None, ..source.settings };
            settings.extend(&request.labels, &request.env, request.lifetime)?;
            if let Some(network) = request.network.clone() {
                settings.outbound = Some(access::outbound(ledger, &call.tenant, network)?);
            }
            let need = Need { size: source.size, class, leaving: None };
            let seat = |worker| Seat { sandbox: SandboxId::random().into(), worker };
            let workers = self.place_many(ledger, &need, request.count)?;
            let copies = Copies { settings, seats: workers.into_iter().map(seat).collect() };
            Ok(Command::Branch(Branch { sandbox: source.id, mint: Mint::random(), copies }))
        };
        let answer = self.in_turn(call, &request.sandbox, plan).await?;
        Ok(BranchReply { snapshot: answer.snapshot, items: answer.routes })
    }
}
