//! One user, who checks that the cluster stays consistent with every answer that it has given.

use std::collections::BTreeMap;

use coppice_proto::{
    Code, Result,
    cluster::{
        ReasonCode, ResumeRequest, Route, Sandbox, SandboxRequest, Snapshot, State,
        scheduler_client::SchedulerClient,
    },
};

use super::{
    api::{Api, rpc},
    expectation::{Bounds, Expectation, Explanation},
};
use crate::{
    history::{CoveragePoint, cover, note, require},
    host::Lines,
    random::{chance, sleep_random},
};

/// The label that holds the key of the call that made something.
pub const MADE_BY: &str = "made-by";
/// The label that updates change.
pub const STAMP: &str = "stamp";

pub struct User {
    pub api: Api,
    pub name: String,
    pub sandboxes: Vec<TrackedSandbox>,
    pub snapshots: Vec<(Snapshot, Bounds)>,
    /// What each key that was answered has made, less what has been deleted since.
    pub made: BTreeMap<String, Vec<String>>,
    /// Lines that a guest may or may not hold: the template's, and writes with no answer.
    uncertain: Lines,
    serial: u32,
}

pub struct TrackedSandbox {
    pub id: String,
    /// The latest route that the cluster returned.
    pub route: Route,
    /// The latest route on which the guest answered, and the previous epoch's route.
    last_served: Option<Route>,
    outdated: Option<Route>,
    pub expected: Expectation,
    /// It has asked for `failover`, at some time.
    pub fails_over: bool,
    /// Absent while an update is in doubt.
    pub stamp: Option<String>,
}

impl TrackedSandbox {
    pub fn new(route: Route, origin: Bounds) -> Self {
        Self {
            id: about(&route).id.clone(),
            expected: Expectation::new(1, origin),
            fails_over: about(&route).lifetime.is_some_and(|it| it.failover),
            route,
            last_served: None,
            outdated: None,
            stamp: None,
        }
    }

    pub fn request(&self) -> SandboxRequest {
        SandboxRequest { sandbox: self.id.clone() }
    }

    pub fn state(&self) -> State {
        about(&self.route).state()
    }

    /// Whether it is still in the generation at which its contents were last seen.
    pub fn is_as_seen(&self) -> bool {
        about(&self.route).generation == self.expected.generation
    }
}

pub fn about(route: &Route) -> &Sandbox {
    route.sandbox.as_ref().expect("a route has a sandbox")
}

impl User {
    pub fn new(api: Api, name: String) -> Self {
        let uncertain = Lines::from([coppice_proto::cluster::BASE_TEMPLATE.into()]);
        let (sandboxes, snapshots, made) = Default::default();
        Self { api, name, sandboxes, snapshots, made, uncertain, serial: 0 }
    }

    /// A key or a line that was never used before.
    pub fn next_name(&mut self) -> String {
        self.serial += 1;
        format!("{}{}", self.name, self.serial)
    }

    pub fn is_uncertain(&self, line: &str) -> bool {
        self.uncertain.contains(line)
    }

    pub fn log_outcome<T>(&self, what: String, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => note!("{}: {what}: done", self.name),
            Err(error) => note!("{}: {what}: {} ({error})", self.name, error.code.name()),
        }
        if outcome.as_ref().is_err_and(|error| error.code == Code::QuotaExceeded) {
            cover(CoveragePoint::QuotaExceeded);
        }
        outcome.ok()
    }

    /// Reads the sandbox's record, which must show all that was acknowledged before.
    pub async fn refresh(&self, it: &mut TrackedSandbox) {
        let (id, found) =
            (&it.id, rpc!(self.api, SchedulerClient::get_sandbox, it.request()).await);
        require!(found.is_ok(), Durable, "{id} is not on record: {found:?}");
        let route = found.unwrap_or_default();
        let (version, known) = (route.version, it.route.version);
        // That state is the leader's opinion, and is not on record.
        let is_current = version >= known || about(&route).state() == State::Unreachable;
        require!(is_current, Durable, "{id} went back from version {known} to {version}");
        let Sandbox { labels, reason, .. } = about(&route);
        let exists = about(&route).state() != State::Deleted;
        require!(exists, Durable, "{id} was deleted, though not by its user: {reason:?}");
        let evictions = [ReasonCode::Shutdown, ReasonCode::MemoryPressure];
        if reason.as_ref().is_some_and(|it| evictions.iter().any(|&code| it.is(code))) {
            cover(CoveragePoint::Evicted);
        }
        if let Some(stamp) = &it.stamp {
            let found = labels.get(STAMP);
            require!(found == Some(stamp), Durable, "{id} has stamp {found:?}, and not {stamp}");
        }
        it.route = route;
    }

    /// Tries once to bring the sandbox to run, and checks what it holds. Returns whether it did.
    pub async fn ensure_running(&mut self, it: &mut TrackedSandbox) -> bool {
        self.refresh(it).await;
        if it.state() != State::Running && chance(30) {
            let outcome = rpc!(self.api, SchedulerClient::wake, it.request()).await;
            self.log_outcome(format!("wake {}", it.id), outcome);
            self.refresh(it).await;
        }
        if matches!(it.state(), State::Paused | State::Suspended | State::Failed) {
            self.resume(it).await;
        }
        it.state() == State::Running && self.call_guest(it, None).await
    }

    async fn resume(&mut self, it: &mut TrackedSandbox) {
        let mut disk_only = it.state() == State::Failed || chance(10);
        loop {
            let (key, id) = (self.next_name(), &it.id);
            let request = ResumeRequest { sandbox: id.clone(), disk_only, ..Default::default() };
            let outcome = rpc!(self.api, SchedulerClient::resume, request, &*key).await;
            let has_no_memory = outcome.as_ref().is_err_and(|error| error.code == Code::Conflict);
            let what = format!("resume {id}{}", if disk_only { " from its disk" } else { "" });
            if let Some(route) = self.log_outcome(what, outcome) {
                if it.last_served.as_ref().is_some_and(|it| it.endpoint != route.endpoint) {
                    cover(CoveragePoint::ResumedElsewhere);
                }
                it.route = route;
            }
            if disk_only || !has_no_memory {
                return;
            }
            disk_only = true;
        }
    }

    /// Writes a few lines, by the route that it has, and stops at the first that fails.
    pub async fn write(&mut self, it: &mut TrackedSandbox) {
        for _ in 0..rand::random_range(1..=3) {
            sleep_random(1..=150).await;
            let line = self.next_name();
            if !self.call_guest(it, Some(line)).await {
                break;
            }
        }
    }

    pub async fn call_guest(&mut self, it: &mut TrackedSandbox, line: Option<String>) -> bool {
        let (id, epoch, generation) = (&it.id, it.route.epoch, about(&it.route).generation);
        self.uncertain.extend(line.clone());
        let outcome = self.api.call_guest(&it.route, line.as_deref()).await;
        let doing = line.as_ref().map_or("read".into(), |line| format!("write {line} to"));
        let Some(found) = self.log_outcome(format!("{doing} {id}-{epoch}"), outcome) else {
            return false;
        };
        let found = &found - &self.uncertain;
        let failover = it.fails_over;
        let explanation = it.expected.observe(
            generation,
            &found,
            failover || self.api.env.hosts.was_on_abandoned_host(id),
        );
        require!(
            explanation.is_some(),
            Durable,
            "{id} holds {found:?} in generation {generation}, against {:?}",
            it.expected
        );
        if explanation == Some(Explanation::Restored) {
            let says_so = about(&it.route).last_recovery.is_some();
            require!(says_so, Durable, "{id} lost work, and its record does not say so");
            cover(if failover { CoveragePoint::FailedOver } else { CoveragePoint::Recovered });
        }
        if let Some(line) = line {
            self.uncertain.remove(&line);
            it.expected.wrote(&line);
        }
        let before = it.last_served.replace(it.route.clone()).filter(|it| it.epoch != epoch);
        it.outdated = before.or(it.outdated.take());
        true
    }

    /// Uses an old route, as a gateway that missed an update would, after a later epoch has served.
    pub async fn use_outdated_route(&self, it: &mut TrackedSandbox) {
        let Some(route) = it.outdated.take() else { return };
        let (id, epoch) = (&it.id, route.epoch);
        let outcome = self.api.call_guest(&route, None).await;
        let excused = self.api.env.hosts.abandoned().iter().any(|it| it == about(&route).worker());
        require!(outcome.is_err() || excused, OneCopy, "{id} still serves as epoch {epoch}");
        if outcome.is_err_and(|error| error.code == Code::StaleEpoch) {
            cover(CoveragePoint::StaleEpochRefused);
        }
    }
}
