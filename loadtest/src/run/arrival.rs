//! One arrival, from its create to its delete, with the steps that make more sandboxes.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use coppice_client::api::{BranchSandbox, CreateSnapshot, Sandbox, Snapshot};
use futures::future::join_all;
use tokio::time::Instant;

use super::{
    RUN_LABEL,
    calls::{Failure, Result},
    stage::Load,
};
use crate::scenario::{Action, Step, operation::*};

/// Reading a guest's memory use takes a fifth of a second, so only one guest in this many is asked.
const MEMORY_SAMPLE_ONE_IN: u64 = 16;

/// A sandbox, and all that has been acknowledged of it.
pub struct Guest<'a> {
    pub load: &'a Load,
    pub id: String,
    pub generation: u32,
    arrival: u64,
    /// The copy's number in a branch, from 1. It is 0 for the source.
    pub copy: u32,
    pub expected: ExpectedState,
    /// The mark of its last acknowledged save. Going back further than this is a loss.
    pub saved_mark: u32,
    pub snapshots: Vec<(Snapshot, ExpectedState)>,
    /// What its last suspend changed.
    pub changed_bytes: u64,
    /// When its next step is due.
    pub due: Instant,
    pub has_vm_since: Option<Instant>,
}

/// What a sandbox must have in it.
#[derive(Clone, Default)]
pub struct ExpectedState {
    pub token: String,
    /// A counter that is incremented before each save.
    pub mark: u32,
    /// The files that were written, by path: the seed of the content, and its size in KiB.
    pub files: BTreeMap<String, (u64, u32)>,
    pub commands: Vec<String>,
}

/// How a sandbox ended. An arrival with several sandboxes takes the worst outcome.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ArrivalOutcome {
    Completed,
    Stopped,
    Failed,
}

pub async fn arrive(load: Arc<Load>, due: Instant) {
    load.stats.lock().late(due);
    let arrival = load.run.serial.fetch_add(1, Ordering::Relaxed);
    load.run.open.lock().insert(arrival);
    let request = &load.run.request(arrival);
    let made =
        load.timed(CREATE, due, |api| async move { api.create_sandbox(request).await }).await;
    let end = match made {
        Ok(sandbox) => {
            let token = format!("{:016x}", rand::random::<u64>());
            let expected = ExpectedState { token, ..ExpectedState::default() };
            Guest::new(&load, sandbox, arrival, expected, due).run_steps(due).await
        }
        Err(failure) => {
            // A refused create leaves no sandbox, and a full fleet may refuse millions, so they are
            // not tracked.
            if failure.is_refusal() {
                load.run.open.lock().remove(&arrival);
            }
            if let [Step { action: Action::Command(_), .. }, ..] = &load.run.scenario.steps[..] {
                _ = load.ended::<()>(FIRST_OUTPUT, due, Err(failure.clone()));
            }
            load.record_failure(&failure)
        }
    };
    match end {
        ArrivalOutcome::Completed => {
            load.run.open.lock().remove(&arrival);
            load.stats.lock().stage.completed += 1;
        }
        ArrivalOutcome::Failed => load.stats.lock().stage.failed += 1,
        ArrivalOutcome::Stopped => {}
    }
}

impl Load {
    fn record_failure(&self, failure: &Failure) -> ArrivalOutcome {
        if failure.is_stop() {
            return ArrivalOutcome::Stopped;
        }
        self.stats.lock().error(failure);
        ArrivalOutcome::Failed
    }
}

impl Failure {
    fn is_refusal(&self) -> bool {
        use coppice_client::Code::*;
        [NoCapacity, QuotaExceeded].iter().any(|code| code.name() == self.cause)
    }
}

impl<'a> Guest<'a> {
    fn new(
        load: &'a Load,
        made: Sandbox,
        arrival: u64,
        expected: ExpectedState,
        asked: Instant,
    ) -> Self {
        let mut stats = load.stats.lock();
        stats.stage.usage.sandboxes += 1;
        stats.vmms.extend(made.vmm);
        Self {
            load,
            id: made.id,
            generation: made.generation,
            arrival,
            copy: 0,
            saved_mark: expected.mark,
            expected,
            snapshots: Vec::new(),
            changed_bytes: 0,
            due: Instant::now(),
            has_vm_since: Some(asked),
        }
    }

    async fn run_steps(mut self, arrived: Instant) -> ArrivalOutcome {
        let scenario = &self.load.run.scenario;
        let mut steps = &scenario.steps[..];
        let mut end = ArrivalOutcome::Completed;
        let outcome = async {
            if let Some((first @ Step { action: Action::Command(_), .. }, rest)) =
                steps.split_first()
            {
                let output = self.take(first).await;
                // If the command failed, the error is reported under the command's name.
                _ = self.load.ended(FIRST_OUTPUT, arrived, output.clone());
                output?;
                end = end.max(self.repeat(first, first.repeat - 1).await?);
                steps = rest;
            }
            let branch = steps.iter().enumerate().find_map(|(at, step)| match step.action {
                Action::Branch(count) => Some((at, count)),
                _ => None,
            });
            if let Some((at, count)) = branch {
                end = end.max(self.follow(&steps[..at]).await?);
                end = end.max(self.branch(&steps[at].name, count, &steps[at + 1..]).await?);
                // No copy may have written to its source.
                return self.check().await;
            }
            for _ in 0..scenario.rounds {
                end = end.max(self.follow(steps).await?);
                steps = &scenario.steps;
            }
            Ok(())
        };
        let outcome = outcome.await;
        end.max(self.finish(outcome).await)
    }

    /// Returns how the sandboxes that it restored ended.
    async fn follow(&mut self, steps: &[Step]) -> Result<ArrivalOutcome> {
        let mut end = ArrivalOutcome::Completed;
        for step in steps {
            end = end.max(self.repeat(step, step.repeat).await?);
        }
        Ok(end)
    }

    async fn repeat(&mut self, step: &Step, times: u32) -> Result<ArrivalOutcome> {
        let mut end = ArrivalOutcome::Completed;
        for _ in 0..times {
            match step.action {
                Action::Snapshot => self.snapshot(&step.name).await?,
                Action::Restore => end = end.max(self.restore(&step.name).await?),
                _ => self.take(step).await?,
            }
            self.due = self.due.max(Instant::now());
        }
        Ok(end)
    }

    async fn snapshot(&mut self, name: &str) -> Result<()> {
        self.mark().await?;
        let (load, id) = (self.load, &self.id);
        let request =
            &CreateSnapshot::default().label(RUN_LABEL, &load.run.id).ttl_s(load.run.ttl_s());
        let take =
            |api: coppice_client::Client| async move { api.create_snapshot(id, request).await };
        let snapshot = load.timed(name, self.due, take).await?;
        self.snapshots.push((snapshot.clone(), self.expected.clone()));
        self.note_save(name, &snapshot, None).await
    }

    async fn restore(&mut self, name: &str) -> Result<ArrivalOutcome> {
        let (load, asked) = (self.load, self.due);
        let (snapshot, expected) = self.snapshots.last().expect("a scenario restores what it took");
        let mut request = load.run.request(self.arrival).snapshot(&snapshot.id);
        (request.template, request.vcpus, request.memory_mib, request.disk_mib) =
            Default::default();
        let request = &request;
        let made = load.timed(name, asked, |api| async move { api.create_sandbox(request).await });
        let mut copy = Self::new(load, made.await?, self.arrival, expected.clone(), asked);
        load.stats.lock().stage.usage.restored_bytes += snapshot.changed_bytes;
        let outcome = copy.check().await;
        Ok(copy.finish(outcome).await)
    }

    async fn branch(&mut self, name: &str, count: u32, steps: &[Step]) -> Result<ArrivalOutcome> {
        self.mark().await?;
        let (load, id, asked) = (self.load, &self.id, self.due);
        let request = &BranchSandbox::default().count(count);
        let made =
            load.timed(name, asked, |api| async move { api.branch(id, request).await }).await?;
        // Copies on one worker share what they fetch.
        load.stats.lock().stage.usage.restored_bytes += made.snapshot.changed_bytes;
        let made_count = made.items.len();
        let copies = Vec::from_iter(made.items.into_iter().zip(1..).map(|(sandbox, copy)| Self {
            copy,
            ..Self::new(load, sandbox, self.arrival, self.expected.clone(), asked)
        }));
        // On a failure here the sweep removes the copies.
        self.note_save(name, &made.snapshot, None).await?;
        let why = || format!("a branch of {count} made {made_count}");
        let is_whole = made_count as u64 == u64::from(count);
        load.check(is_whole, crate::report::cause::WRONG, why).map_err(|it| it.during(name))?;
        let ends = join_all(copies.into_iter().map(|copy| copy.run_as_copy(steps))).await;
        self.due = Instant::now();
        Ok(ends.into_iter().max().unwrap_or(ArrivalOutcome::Completed))
    }

    async fn run_as_copy(mut self, steps: &[Step]) -> ArrivalOutcome {
        let outcome = match self.check().await {
            Ok(()) => self.follow(steps).await,
            Err(failure) => Err(failure),
        };
        let end = outcome.as_ref().map_or(ArrivalOutcome::Completed, |end| *end);
        end.max(self.finish(outcome.map(drop)).await)
    }

    async fn finish(mut self, outcome: Result<()>) -> ArrivalOutcome {
        let load = self.load;
        let end = match outcome {
            Ok(()) => ArrivalOutcome::Completed,
            Err(failure) => load.record_failure(&self.audit(failure).await),
        };
        let removed = load.unless_stopped(self.remove(end == ArrivalOutcome::Completed)).await;
        self.record_vm_time();
        match removed {
            Err(failure) if end == ArrivalOutcome::Completed => load.record_failure(&failure),
            _ => end,
        }
    }

    async fn remove(&self, succeeded: bool) -> Result<()> {
        let (load, id) = (self.load, &self.id);
        let is_asked = load.stats.lock().should_sample(MEMORY_SAMPLE_ONE_IN);
        if succeeded && is_asked && self.has_vm_since.is_some() {
            let asking =
                tokio::time::timeout(load.run.scenario.timeout, load.run.client.metrics(id));
            if let Ok(Ok(metrics)) = asking.await {
                load.stats.lock().guest_used(metrics.memory_used_bytes);
            }
        }
        load.timed(DELETE, Instant::now(), |api| async move { api.delete_sandbox(id).await })
            .await?;
        for (Snapshot { id, .. }, _) in &self.snapshots {
            let (due, tries) = (Instant::now(), &std::sync::atomic::AtomicU32::new(0));
            let deleted = load.timed(DELETE_SNAPSHOT, due, |api| async move {
                // An earlier try may have had its effect.
                let is_repeat = tries.fetch_add(1, Ordering::Relaxed) > 0;
                match api.delete_snapshot(id).await {
                    Err(error) if is_repeat && error.status() == Some(404) => Ok(()),
                    result => result,
                }
            });
            deleted.await.map_err(|failure| failure.lost_if_not_found(id))?;
        }
        Ok(())
    }

    pub fn record_vm_time(&mut self) {
        let held = self.has_vm_since.take().map(|since| since.elapsed()).unwrap_or_default();
        self.load.stats.lock().stage.usage.vm_s += held.as_secs_f64();
    }
}
