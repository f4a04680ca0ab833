//! A sandbox's steps, and undoing them.
//!
//! The leader knows the steps that are committed, and the sandbox's worker knows the rest. A step
//! only ever passes from the worker to the leader, so asking them in that order misses none. If
//! just one of the two answers, its steps are listed and the page says that it is partial.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{
    Code, Result,
    api::{Page, Step, TimelineOptions},
    cluster::{
        self, Empty, ListStepsRequest, PendingStep, Sandbox, StepPage, UndoRequest,
        timeline_client::TimelineClient,
    },
    limits::TIMELINE,
};
use futures::{StreamExt, stream};
use tokio::time::timeout;

use super::{
    agents::{Agents, untrusted},
    caller::Caller,
    check,
    diffs::Diffs,
    ids::SandboxRef,
    leader::{Leader, RetryPolicy, call},
    paging::Paging,
    routes::{Placement, Routes},
    streams::StreamLimit,
};
use crate::limits::{CONCURRENT_COUNTS, COUNTED_STEPS, Limits};

pub struct Timelines {
    pub(super) leader: Leader,
    pub(super) routes: Arc<Routes>,
    pub(super) agents: Arc<Agents>,
    pub(super) diffs: Arc<Diffs>,
    pub(super) streams: StreamLimit,
    pub(super) limits: Limits,
}

impl Timelines {
    /// Listing does not count as activity, and does not wake the sandbox. A cursor is the number of
    /// the page's first step.
    pub async fn list(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        options: TimelineOptions,
        paging: Paging,
    ) -> Result<Page<Step>> {
        let counting = options.files_changed == Some(true);
        let limit = paging.checked_limit()?.min(if counting { COUNTED_STEPS } else { u32::MAX });
        let first = paging.cursor.as_deref().map_or(Ok(0), parse_cursor)?;
        let _permit = counting.then(|| self.streams.acquire()).transpose()?;

        let placement = match self.routes.cached(caller, sandbox) {
            Some(known) => known,
            None => self.routes.fetch(caller, sandbox).await?,
        };
        let sandbox = SandboxRef::from(&placement.sandbox);
        let is_placed = !placement.endpoint.is_empty();
        let pending = match self.pending(caller, placement).await {
            Err(error) if error.code == Code::StaleEpoch => self.moved(caller, &sandbox).await,
            pending => pending,
        };
        let request =
            ListStepsRequest { sandbox: sandbox.to_string(), limit, cursor: paging.cursor };
        let listed =
            call!(self.leader.scheduler().list_steps, caller, RetryPolicy::Always, request);
        let committed = match listed.await {
            Err(error) if error.code.retryable() && is_placed && pending.is_ok() => None,
            page => Some(page?),
        };

        let (has_leader, has_worker) = (committed.is_some(), pending.is_ok());
        let (committed, pending) = (committed.unwrap_or_default(), pending.unwrap_or_default());
        let mut page = merge(committed, pending, first, limit)?;
        page.partial = !(has_leader && has_worker);
        if counting && has_leader {
            self.count_files(caller, &mut page.items).await;
        }
        Ok(page)
    }

    pub async fn undo(&self, caller: &Caller, sandbox: &SandboxRef, steps: u32) -> Result<Sandbox> {
        let steps = check::within("steps", steps, TIMELINE)?;
        let request = UndoRequest { sandbox: sandbox.to_string(), steps };
        let undone =
            call!(self.leader.scheduler().undo, caller, RetryPolicy::WithGeneratedKey, request);
        Ok(self.routes.cache_route(undone.await?).sandbox.clone())
    }

    /// The steps that the sandbox's worker has not committed in full.
    async fn pending(
        &self,
        caller: &Caller,
        placement: Arc<Placement>,
    ) -> Result<Vec<PendingStep>> {
        if placement.endpoint.is_empty() {
            return Ok(Vec::new());
        }
        let worker = self.agents.connect(caller, placement)?;
        let mut client = TimelineClient::new(worker.channel.clone());
        let reply = client.list_pending_steps(worker.request(Empty {}));
        let reply = timeout(self.limits.pending_steps_timeout, reply).await;
        match untrusted::reply(reply.map_err(|_| untrusted::unreachable())?) {
            // A worker that lacks the call records no steps.
            Err(error) if error.code == Code::AgentTooOld => Ok(Vec::new()),
            reply => Ok(reply?.items),
        }
    }

    /// The pending steps of a sandbox whose cached route was out of date.
    async fn moved(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Vec<PendingStep>> {
        self.pending(caller, self.routes.fetch(caller, sandbox).await?).await
    }

    /// Counts the newest steps first, for as long as time allows. A step whose count fails keeps
    /// none, since one unreadable disk must not hide the timeline.
    async fn count_files(&self, caller: &Caller, steps: &mut [Step]) {
        let counts = Vec::from_iter(steps.iter_mut().rev().map(|step| self.count(caller, step)));
        let all = stream::iter(counts).buffer_unordered(CONCURRENT_COUNTS).count();
        if timeout(self.limits.count_timeout, all).await.is_err() {
            tracing::info!("time ran out for counting the files that steps changed");
        }
    }

    async fn count(&self, caller: &Caller, step: &mut Step) {
        let (Some(before), Some(after)) = (&step.before, &step.snapshot) else { return };
        match self.diffs.count(caller, before, after).await {
            Ok(files) => step.files_changed = Some(files),
            Err(error) => tracing::info!(step.number, %error, "cannot count a step's files"),
        }
    }
}

/// One page of both lists together, from the step numbered `first`.
fn merge(
    committed: StepPage,
    pending: Vec<PendingStep>,
    first: u64,
    limit: u32,
) -> Result<Page<Step>> {
    let next_committed = committed.next_cursor.as_deref().map(parse_cursor).transpose()?;
    let in_page = |number| number >= first && next_committed.is_none_or(|next| number < next);
    let mut steps =
        BTreeMap::from_iter(committed.items.into_iter().map(|step| (step.number, (step, false))));
    for PendingStep { step, saving } in pending {
        let Some(step) = step.filter(|step| in_page(step.number)) else { continue };
        let step = match steps.remove(&step.number) {
            Some((known, _)) => cluster::Step {
                end: known.end.or(step.end),
                before: known.before.or(step.before),
                after: known.after.or(step.after),
                ..known
            },
            None => step,
        };
        steps.insert(step.number, (step, saving));
    }
    let next = steps.keys().nth(limit as usize).copied().or(next_committed);
    let items = steps.into_values().take(limit as usize);
    let items = items.map(|(step, saving)| Step::new(step, saving));
    Ok(Page::new(items, next.map(|number| number.to_string())))
}

fn parse_cursor(cursor: &str) -> Result<u64> {
    cursor.parse().map_err(|_| check::foreign_cursor())
}
