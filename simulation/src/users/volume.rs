//! The users who share a volume, each from a sandbox of their own.

use std::time::Duration;

use coppice_proto::{
    Code, Result,
    cluster::{
        CreateRequest, CreateVolumeRequest, Empty, LifetimeChange, Mount, ResumeRequest, Route,
        SandboxRequest, State, SuspendRequest, VolumeRequest, scheduler_client::SchedulerClient,
        volumes_client::VolumesClient,
    },
};
use futures::future::join_all;
use tokio::{join, time::Instant};

use super::{
    api::{Api, rpc},
    user::about,
};
use crate::{
    history::{note, require},
    random::{chance, one_of, sleep_random, weighted},
    volumes::{FILES, OPEN_FILE_LOST, OPERATION, Operation},
};

pub const WRITERS: [&str; 2] = ["dee", "eve"];
const VOLUME: &str = "shared";
/// Longer than an edit keeps its file open.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(15);
const AUDIT_TIMEOUT: Duration = Duration::from_secs(40);

struct Writer {
    api: Api,
    name: &'static str,
    sandbox: Option<String>,
    serial: u32,
}

/// Writes until the faults have ended.
pub async fn work(api: &Api) {
    let request = CreateVolumeRequest { name: VOLUME.into(), source: None };
    let made = rpc!(api, VolumesClient::create_volume, request, VOLUME).await;
    // With the bug that ignores idempotency keys planted, a retry finds its own volume.
    let exists = made.as_ref().map_or_else(|error| error.code == Code::NameTaken, |_| true);
    require!(exists, Recovers, "the volume cannot be made: {made:?}");

    let ended = &api.env.faults_ended;
    let mut writers = WRITERS.map(|name| Writer::new(api, name));
    while !ended.is_cancelled() && !writers[0].attempt(Operation::SetUp).await {
        sleep_random(100..=600).await;
    }
    let write = writers.iter_mut().map(async |writer| {
        while !ended.is_cancelled() {
            writer.step().await;
            sleep_random(1..=400).await;
        }
    });
    let collect_often = async {
        while !ended.is_cancelled() {
            sleep_random(500..=2500).await;
            _ = rpc!(api, SchedulerClient::collect, Empty {}).await;
            verify(api).await;
        }
    };
    join!(join_all(write), collect_often);
}

/// Checks from a new sandbox that the volume holds every synced write.
pub async fn read_back(api: &Api) {
    verify(api).await;
    let (mut reader, deadline) = (Writer::new(api, "reader"), Instant::now() + AUDIT_TIMEOUT);
    while !reader.attempt(Operation::Read).await {
        require!(Instant::now() < deadline, VolumeIntact, "the volume cannot be read");
        sleep_random(500..=500).await;
    }
}

/// Checks that collection has taken nothing of the volume's latest commit.
async fn verify(api: &Api) {
    let faults = rpc!(api, SchedulerClient::verify, Empty {}).await.unwrap_or_default().faults;
    let fault = faults.iter().find(|fault| fault.subject.starts_with("volume"));
    require!(fault.is_none(), VolumeIntact, "{fault:?}");
}

/// Call this once every sandbox is deleted.
pub async fn delete(api: &Api) {
    let request = VolumeRequest { volume: VOLUME.into() };
    let outcome = rpc!(api, VolumesClient::delete_volume, request).await;
    // A retry finds the volume gone.
    let is_gone = outcome.as_ref().map_or_else(|error| error.code == Code::NotFound, |_| true);
    require!(is_gone, NoLeaks, "the volume cannot be deleted: {outcome:?}");
}

impl Writer {
    fn new(api: &Api, name: &'static str) -> Self {
        Self { api: api.clone(), name, sandbox: None, serial: 0 }
    }

    async fn step(&mut self) {
        let shared = || one_of(FILES).unwrap_or_default().to_owned();
        let operation = match weighted(&[(5, 0), (2, 1), (3, 2), (2, 3)]) {
            0 => Operation::Write(shared()),
            1 => Operation::Write(self.next_id()),
            // The other writer keeps replacing the file meanwhile.
            2 if self.name == WRITERS[0] => Operation::Edit(shared()),
            _ => Operation::Read,
        };
        // A suspend ends the placement under an operation, whose commit must then be refused.
        let (api, sandbox) = (self.api.clone(), self.sandbox.clone().filter(|_| chance(10)));
        let suspend = async {
            let Some(sandbox) = sandbox else { return };
            sleep_random(1..=500).await;
            let request = SuspendRequest { sandbox, ..Default::default() };
            _ = rpc!(api, SchedulerClient::suspend, request).await;
        };
        join!(self.attempt(operation), suspend);
    }

    /// Returns whether the operation was answered.
    async fn attempt(&mut self, operation: Operation) -> bool {
        let request = format!("{} {operation}", self.next_id());
        let outcome = async {
            let route = self.running_sandbox().await?;
            let headers = [(OPERATION, request.as_str())];
            let answer = self.api.call_worker(&route, &headers, OPERATION_TIMEOUT).await;
            if let Some(error) =
                answer.as_ref().err().filter(|it| it.message.contains(OPEN_FILE_LOST))
            {
                require!(self.has_ended(&route).await, VolumeIntact, "{request}: {error}");
            }
            answer
        };
        let outcome = outcome.await.map(drop);
        note!("{}: {request}: {outcome:?}", self.name);
        outcome.is_ok()
    }

    /// Collection need not keep what a placement holds once it has ended.
    async fn has_ended(&self, placement: &Route) -> bool {
        let request = SandboxRequest { sandbox: about(placement).id.clone() };
        let now = rpc!(self.api, SchedulerClient::get_sandbox, request).await;
        !now.is_ok_and(|now| now.epoch == placement.epoch && about(&now).worker.is_some())
    }

    async fn running_sandbox(&mut self) -> Result<Route> {
        let Some(sandbox) = self.sandbox.clone() else { return self.create().await };
        let request = SandboxRequest { sandbox: sandbox.clone() };
        let route = rpc!(self.api, SchedulerClient::get_sandbox, request).await?;
        let state = about(&route).state();
        if !matches!(state, State::Paused | State::Suspended | State::Failed) {
            return Ok(route);
        }
        let disk_only = state == State::Failed || chance(30);
        let request = ResumeRequest { sandbox, disk_only, ..Default::default() };
        rpc!(self.api, SchedulerClient::resume, request).await
    }

    async fn create(&mut self) -> Result<Route> {
        let mount = Mount { volume: VOLUME.into(), path: "/data".into(), ..Mount::default() };
        let lifetime = Some(LifetimeChange { failover: Some(chance(60)), ..Default::default() });
        let request = CreateRequest { volumes: vec![mount], lifetime, ..Default::default() };
        let key = self.next_id();
        let route = rpc!(self.api, SchedulerClient::create_sandbox, request, &*key).await?;
        self.sandbox = Some(about(&route).id.clone());
        Ok(route)
    }

    fn next_id(&mut self) -> String {
        self.serial += 1;
        format!("{}{}", self.name, self.serial)
    }
}
