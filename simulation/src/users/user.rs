//! One user, who holds the cluster to every answer that it has given.

use std::collections::BTreeMap;

use coppice_proto::{
    Code, Result,
    cluster::{
        ResumeRequest, Route, Sandbox, SandboxRequest, Snapshot, State,
        scheduler_client::SchedulerClient,
    },
};

use super::{
    api::{Api, ask},
    expectation::{Bounds, Course, Expectation},
};
use crate::{
    dice::{chance, dawdle},
    history::{Mark, note, reach, require},
    host::Lines,
};

/// The label that holds the key of the call that made something.
pub const MADE_BY: &str = "made-by";
/// The label that updates change.
pub const STAMP: &str = "stamp";

pub struct User {
    pub api: Api,
    pub name: String,
    pub sandboxes: Vec<Owned>,
    pub snapshots: Vec<(Snapshot, Bounds)>,
    /// What each key that was answered has made, less what has been deleted since.
    pub made: BTreeMap<String, Vec<String>>,
    /// Lines that a guest may or may not hold: the template's, and writes with no answer.
    unsure: Lines,
    serial: u32,
}

pub struct Owned {
    pub id: String,
    /// The latest that it has been told.
    pub route: Route,
    /// The latest at which the guest answered, and the one of the epoch before.
    visited: Option<Route>,
    outdated: Option<Route>,
    pub expected: Expectation,
    /// It has asked for `failover`, at some time.
    pub fails_over: bool,
    /// Absent while an update is in doubt.
    pub stamp: Option<String>,
}

impl Owned {
    pub fn new(route: Route, origin: Bounds) -> Self {
        Self {
            id: about(&route).id.clone(),
            expected: Expectation::new(1, origin),
            fails_over: about(&route).lifetime.is_some_and(|it| it.failover),
            route,
            visited: None,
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
        let unsure = Lines::from([coppice_proto::cluster::BASE_TEMPLATE.into()]);
        let (sandboxes, snapshots, made) = Default::default();
        Self { api, name, sandboxes, snapshots, made, unsure, serial: 0 }
    }

    /// A key or a line that was never used before.
    pub fn fresh(&mut self) -> String {
        self.serial += 1;
        format!("{}{}", self.name, self.serial)
    }

    pub fn told<T>(&self, what: String, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => note!("{}: {what}: done", self.name),
            Err(error) => note!("{}: {what}: {} ({error})", self.name, error.code.name()),
        }
        if outcome.as_ref().is_err_and(|error| error.code == Code::QuotaExceeded) {
            reach(Mark::QuotaExceeded);
        }
        outcome.ok()
    }

    /// Reads the sandbox's record, which must show all that was acknowledged before.
    pub async fn refresh(&self, it: &mut Owned) {
        let (id, found) =
            (&it.id, ask!(self.api, SchedulerClient::get_sandbox, it.request()).await);
        require!(found.is_ok(), Durable, "{id} is not on record: {found:?}");
        let route = found.unwrap_or_default();
        let (version, known) = (route.version, it.route.version);
        // That state is the leader's opinion, and is not on record.
        let is_current = version >= known || about(&route).state() == State::Unreachable;
        require!(is_current, Durable, "{id} went back from version {known} to {version}");
        let Sandbox { labels, reason, .. } = about(&route);
        let exists = about(&route).state() != State::Deleted;
        require!(exists, Durable, "{id} was deleted, though not by its user: {reason:?}");
        if reason.as_ref().is_some_and(|it| ["shutdown", "memory_pressure"].contains(&&*it.code)) {
            reach(Mark::Evicted);
        }
        if let Some(stamp) = &it.stamp {
            let found = labels.get(STAMP);
            require!(found == Some(stamp), Durable, "{id} has stamp {found:?}, and not {stamp}");
        }
        it.route = route;
    }

    /// Tries once to bring the sandbox to run, and checks what it holds. Returns whether it did.
    pub async fn reach(&mut self, it: &mut Owned) -> bool {
        self.refresh(it).await;
        if it.state() != State::Running && chance(30) {
            let outcome = ask!(self.api, SchedulerClient::wake, it.request()).await;
            self.told(format!("wake {}", it.id), outcome);
            self.refresh(it).await;
        }
        if matches!(it.state(), State::Paused | State::Suspended | State::Failed) {
            self.resume(it).await;
        }
        it.state() == State::Running && self.visit(it, None).await
    }

    async fn resume(&mut self, it: &mut Owned) {
        let mut disk_only = it.state() == State::Failed || chance(10);
        loop {
            let (key, id) = (self.fresh(), &it.id);
            let request = ResumeRequest { sandbox: id.clone(), disk_only, ..Default::default() };
            let outcome = ask!(self.api, SchedulerClient::resume, request, &*key).await;
            let has_no_memory = outcome.as_ref().is_err_and(|error| error.code == Code::Conflict);
            let what = format!("resume {id}{}", if disk_only { " from its disk" } else { "" });
            if let Some(route) = self.told(what, outcome) {
                if it.visited.as_ref().is_some_and(|it| it.endpoint != route.endpoint) {
                    reach(Mark::ResumedElsewhere);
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
    pub async fn write(&mut self, it: &mut Owned) {
        for _ in 0..rand::random_range(1..=3) {
            dawdle(1..=150).await;
            let line = self.fresh();
            if !self.visit(it, Some(line)).await {
                break;
            }
        }
    }

    async fn visit(&mut self, it: &mut Owned, line: Option<String>) -> bool {
        let (id, epoch, generation) = (&it.id, it.route.epoch, about(&it.route).generation);
        self.unsure.extend(line.clone());
        let outcome = self.api.visit(&it.route, line.as_deref()).await;
        let doing = line.as_ref().map_or("read".into(), |line| format!("write {line} to"));
        let Some(found) = self.told(format!("{doing} {id}-{epoch}"), outcome) else {
            return false;
        };
        let found = &found - &self.unsure;
        let failover = it.fails_over;
        let course =
            it.expected.observe(generation, &found, failover || self.api.site.hall.is_forfeit(id));
        require!(
            course.is_some(),
            Durable,
            "{id} holds {found:?} in generation {generation}, against {:?}",
            it.expected
        );
        if course == Some(Course::Restored) {
            let says_so = about(&it.route).last_recovery.is_some();
            require!(says_so, Durable, "{id} lost work, and its record does not say so");
            reach(if failover { Mark::FailedOver } else { Mark::Recovered });
        }
        if let Some(line) = line {
            self.unsure.remove(&line);
            it.expected.wrote(&line);
        }
        let before = it.visited.replace(it.route.clone()).filter(|it| it.epoch != epoch);
        it.outdated = before.or(it.outdated.take());
        true
    }

    /// Does as a gateway that missed a change, after a later epoch has been seen to serve.
    pub async fn use_outdated_route(&self, it: &mut Owned) {
        let Some(route) = it.outdated.take() else { return };
        let (id, epoch) = (&it.id, route.epoch);
        let outcome = self.api.visit(&route, None).await;
        let excused = self.api.site.hall.condemned().iter().any(|it| it == about(&route).worker());
        require!(outcome.is_err() || excused, OneCopy, "{id} still serves as epoch {epoch}");
        if outcome.is_err_and(|error| error.code == Code::StaleEpoch) {
            reach(Mark::StaleEpochRefused);
        }
    }
}
