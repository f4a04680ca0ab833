//! The undo call. `ledger::undo` applies it, and explains why the leader does not choose its target.

use std::sync::Arc;

use coppice_proto::{
    Call, Code, Result,
    cluster::{Route, UndoRequest},
    limits,
};
use coppice_telemetry::{Counter, Scrape};

use super::{
    context::Context,
    fleet::{Fleet, placement::Requirements},
    proposer::Proposer,
    validate,
};
use crate::{
    ledger::Ledger,
    stored::{Answer, CaptureIds, Command, Sandbox, Undo, UndoOptions},
};

static UNDOS: Counter<1> = Counter::new("coppice_undos", "Calls to undo steps", ["outcome"]);

pub struct Timelines {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
}

impl Timelines {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>, proposer: &Arc<Proposer>) -> Self {
        Self { cx: cx.clone(), fleet: fleet.clone(), proposer: proposer.clone() }
    }

    pub async fn undo(&self, call: &Call, request: &UndoRequest) -> Result<Route> {
        let steps = validate::within("steps", request.steps, limits::TIMELINE)?;
        let plan = |ledger: &Ledger, sandbox| self.plan_undo(ledger, sandbox, steps);
        let answer = self.proposer.propose_in_order(call, &request.sandbox, plan).await;
        let outcome = match &answer {
            Ok(_) => "ok",
            Err(error) if error.code.http_status() < 500 => "refused",
            Err(_) => "failed",
        };
        UNDOS.add([outcome], 1);
        answer.and_then(Answer::into_route)
    }

    fn plan_undo(&self, ledger: &Ledger, sandbox: Sandbox, steps: u32) -> Result<Command> {
        let id = &sandbox.id;
        let kept = sandbox.settings.lifetime.timeline.ok_or_else(|| {
            Code::Conflict.because(format!(
                "sandbox {id} has no timeline; set timeline to the number of steps to keep"
            ))
        })?;
        if steps > kept {
            let message = format!("steps is {steps}, and sandbox {id} keeps only {kept}");
            return Err(Code::Conflict.because(message));
        }
        self.fleet.check_reclaims_done(ledger, &sandbox)?;
        let worker = ledger.undo_target(&sandbox, steps).and_then(|target| {
            let (size, snapshot) = (target.snapshot.size(), target.snapshot);
            ledger.check_growth(&sandbox, size)?;
            let requirements = Requirements {
                cached_on: snapshot.worker.as_deref(),
                ..Requirements::of(&sandbox, size, snapshot.info.class)
            };
            Ok(self.fleet.placer(ledger).place(&requirements)?.name.clone())
        });
        // Its worker may have more steps, so for a placed sandbox that target is only a guess.
        let worker = if sandbox.placement().is_some() { worker.ok() } else { Some(worker?) };
        let (capture_ids, options) = (CaptureIds::random(), UndoOptions { steps, worker });
        Ok(Command::Undo(Undo { sandbox: sandbox.id, capture_ids, options }))
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        ["ok", "refused", "failed"].into_iter().for_each(|outcome| UNDOS.add([outcome], 0));
        let count = |ledger: &Ledger| {
            let histories = ledger.tenants.all().map(|it| ledger.kept_histories(&it.id) as u64);
            (ledger.steps.len() as u64, histories.sum::<u64>())
        };
        let (steps, histories) = self.cx.replica.read_local(count);
        scrape.gauge("coppice_timeline_steps", "Steps that sandboxes' timelines keep", steps);
        scrape.gauge(
            "coppice_histories_kept",
            "Deleted sandboxes whose history_s has not yet passed",
            histories,
        );
    }
}
