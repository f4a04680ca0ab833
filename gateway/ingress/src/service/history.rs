//! Sandboxes' histories. The worker that holds a sandbox has the latest, and any worker can read the
//! stored one. No call here wakes a sandbox, or counts as use of it.

use std::sync::Arc;

use coppice_mesh::Link;
use coppice_proto::{
    Code, CommandId, Error, Result,
    agent::{self, Exit, FollowRequest, exit::Reason},
    api::{Command, MetricSample, NetworkRecord, Page},
    cluster::{Empty, Sandbox, State, traffic_client::TrafficClient},
    disks::{OpenRequest, Subject, open_request::Purpose},
    history::{Connections, Replay, Whole, history_client::HistoryClient},
};
use tokio::time::{Instant, timeout};
use tonic::{Request, Response, Status};

use super::{
    agents::{
        Agents, unavailable_reason,
        untrusted::{self, Peer},
    },
    backoff::Backoff,
    caller::Caller,
    disks::Disks,
    ids::SandboxRef,
    routes::Routes,
};
use crate::limits::Limits;

/// This is over twice what a worker keeps of any one part of a history.
const REPLY_BYTES: usize = 8 << 20;

pub struct Histories {
    pub(super) routes: Arc<Routes>,
    pub(super) agents: Arc<Agents>,
    pub(super) disks: Arc<Disks>,
    pub(super) limits: Limits,
}

/// A command from a history, with its output.
pub struct ReplayedCommand {
    pub sandbox: Sandbox,
    pub command: Command,
    pub output: Vec<agent::Event>,
}

impl Histories {
    /// Oldest first.
    pub async fn commands(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Page<Command>> {
        let list = self.read(caller, sandbox, Whole {}, |worker, request| async {
            client(worker).list_commands(request).await
        });
        let (sandbox, list) = list.await?;
        let commands = list.items.into_iter().map(|command| checked(command, &sandbox));
        Ok(page(commands.collect::<Result<Vec<_>>>()?, &sandbox))
    }

    pub async fn command(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
    ) -> Result<Command> {
        Ok(self.replay(caller, sandbox, id, u64::MAX).await?.command)
    }

    /// A command with its output after `position`.
    pub(super) async fn replay(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        id: &CommandId,
        position: u64,
    ) -> Result<ReplayedCommand> {
        let request = FollowRequest { id: id.to_string(), position };
        let replay = self.read(caller, sandbox, request, |worker, request| async {
            client(worker).replay_command(request).await
        });
        let (sandbox, Replay { command, output }) = replay.await?;
        let command = command.ok_or_else(|| {
            Code::NotFound.because(format!("the sandbox's history has no command {id}"))
        })?;
        Ok(ReplayedCommand { command: checked(command, &sandbox)?, sandbox, output })
    }

    /// The latest is last.
    pub async fn network_log(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
    ) -> Result<Page<NetworkRecord>> {
        let log = self.read(caller, sandbox, Whole {}, |worker, request| async {
            let metadata = request.metadata().clone();
            match client(worker.clone()).get_network_log(request).await {
                // During an upgrade, an older worker still has the log of the present VM.
                Err(status) if status.code() == tonic::Code::Unimplemented => {
                    let request = Request::from_parts(metadata, Default::default(), Empty {});
                    let log = TrafficClient::new(worker).get_network_log(request).await?;
                    Ok(log.map(|log| Connections { records: log.records }))
                }
                log => log,
            }
        });
        let (sandbox, log) = log.await?;
        Ok(page(log.records, &sandbox))
    }

    /// Oldest first.
    pub async fn metrics(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
    ) -> Result<Page<MetricSample>> {
        let series = self.read(caller, sandbox, Whole {}, |worker, request| async {
            client(worker).get_samples(request).await
        });
        let (sandbox, series) = series.await?;
        Ok(page(MetricSample::series(&series.samples, sandbox.size.unwrap_or_default()), &sandbox))
    }

    /// Makes a call on a sandbox's history, wherever that is, and waits through a move or a restart
    /// of the worker. An older worker keeps no history, and the error is then why the sandbox itself
    /// cannot answer, since an empty reply would say that nothing has happened.
    async fn read<M: Clone, T: Default, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        message: M,
        send: impl Fn(Link, Request<M>) -> F,
    ) -> Result<(Sandbox, T)> {
        let deadline = Instant::now() + self.limits.worker_restart_timeout;
        let (mut backoff, message, send) = (Backoff::new(), &message, &send);
        loop {
            let placement = self.routes.placement(caller, sandbox).await?;
            let record = placement.sandbox.clone();
            caller.check_access(&record)?;
            let explain = |error: Error| match error.code {
                Code::AgentTooOld | Code::NoCompatibleWorker => {
                    unavailable_reason(&record).unwrap_or(error)
                }
                _ => error,
            };
            if is_stored(&record)? {
                let subject = Some(Subject::sandbox(&record.id));
                let purpose = Purpose::History.into();
                let open = OpenRequest { purpose, subject, ..OpenRequest::default() };
                let stored = self.disks.call_if_stored(caller, &open, |reader| async move {
                    reply(send(reader.channel.clone(), reader.request(message.clone())).await)
                });
                return match stored.await.map_err(explain)? {
                    Some(answer) => Ok((record, answer)),
                    None => unavailable_reason(&record).map_or(Ok((record, T::default())), Err),
                };
            }
            let worker = self.agents.connect(caller, placement)?;
            let answer = send(worker.channel.clone(), worker.request(message.clone()));
            let answer = timeout(self.limits.response_timeout, answer).await;
            match reply(answer.map_err(|_| untrusted::unreachable())?) {
                Err(error) if !matches!(error.code, Code::StaleEpoch | Code::WorkerUnreachable) => {
                    return Err(explain(error));
                }
                Err(_) if Instant::now() < deadline => backoff.wait().await,
                Err(_) => return Err(untrusted::unreachable()),
                Ok(answer) => return Ok((record, answer)),
            }
        }
    }
}

/// Whether to read the stored history, as no worker that can be reached holds the sandbox.
fn is_stored(sandbox: &Sandbox) -> Result<bool> {
    match sandbox.state() {
        State::Deleted if sandbox.history_until_unix_ms.is_some() => Ok(true),
        State::Deleted => unavailable_reason(sandbox).map_or(Ok(true), Err),
        State::Suspended | State::Unreachable => Ok(true),
        _ => Ok(sandbox.worker.is_none()),
    }
}

fn page<T>(items: Vec<impl Into<T>>, sandbox: &Sandbox) -> Page<T> {
    let mut page = Page::new(items, None);
    page.partial = sandbox.state() == State::Unreachable;
    page
}

fn client(worker: Link) -> HistoryClient<Link> {
    HistoryClient::new(worker).max_decoding_message_size(REPLY_BYTES)
}

fn reply<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(|status| match status.code() {
        tonic::Code::Unimplemented => too_old(),
        _ => Peer::Reader.error(status),
    })
}

fn too_old() -> Error {
    Code::AgentTooOld.because("the sandbox's worker is from before histories; upgrade the worker")
}

/// A command that the history has as running is lost if its sandbox has failed or was deleted.
fn checked(mut command: agent::Command, sandbox: &Sandbox) -> Result<Command> {
    if matches!(sandbox.state(), State::Failed | State::Deleted) {
        command.exit.get_or_insert(Exit { reason: Reason::Lost.into(), code: None, signal: None });
    }
    untrusted::command(command, None)
}
