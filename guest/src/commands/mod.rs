//! The sandbox's commands: which exist, and that each request takes effect once.
//!
//! `launch` turns a request into what `spawn` starts, inside a `cgroup` and with its `stdio`.
//! From there a `command` is fed by `input`, and its `output` goes to a `log` that streams follow.

mod budget;
mod cgroup;
mod command;
mod input;
mod keys;
mod launch;
mod log;
mod output;
mod reaper;
mod spawn;
mod stdio;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io,
    sync::Arc,
    time::Instant,
};

pub use budget::{Budget, number_in};
pub use cgroup::{COMMANDS_CGROUP, Cgroups};
use coppice_proto::{
    Code, Idempotency, Result,
    agent::{self, RunRequest, SignalRequest, StdinRequest},
    limits::{ENDED_COMMANDS, RUNNING_COMMANDS},
};
pub use launch::prefetch;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::{command::Command, keys::IdempotencyKeys, log::Logs};
use crate::failure::quoted;

/// The limit on idempotency keys of input and signals. One comes with every keystroke, so the
/// oldest are evicted.
const INPUT_KEYS: usize = 8192;

pub struct Commands {
    table: Mutex<Table>,
    input_keys: Mutex<IdempotencyKeys<()>>,
    shared: Shared,
}

/// The resources that all commands share.
struct Shared {
    /// Absent only in tests, which leave the machine's cgroups alone.
    cgroups: Option<Cgroups>,
    logs: Logs,
    input_capacity: Arc<Semaphore>,
    /// `/dev/null` is opened at boot, before a user can remove it.
    null: File,
}

/// Counts commands in the order of their start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Serial(u64);

struct Table {
    known: HashMap<String, Arc<Command>>,
    /// The ids of the known commands that have ended, in that order.
    ended: VecDeque<String>,
    last: Serial,
    keys: IdempotencyKeys<Serial>,
    activity: Activity,
}

/// The state of the commands that keep the sandbox awake.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub awake: u32,
    pub last_ended: Option<Instant>,
}

impl Commands {
    pub fn new(budget: &Budget, cgroups: Option<Cgroups>) -> io::Result<Arc<Self>> {
        reaper::start()?;
        Ok(Arc::new(Self {
            table: Mutex::new(Table {
                known: HashMap::new(),
                ended: VecDeque::new(),
                last: Serial::default(),
                keys: IdempotencyKeys::new(budget.command_keys),
                activity: Activity::default(),
            }),
            input_keys: Mutex::new(IdempotencyKeys::new(INPUT_KEYS)),
            shared: Shared {
                cgroups,
                logs: Logs::new(budget.command_log_bytes, budget.sandbox_log_bytes),
                input_capacity: Arc::new(Semaphore::new(budget.input_bytes)),
                null: File::open("/dev/null")?,
            },
        }))
    }

    /// Starts a command, or finds the one that the same request started before.
    pub fn run(
        self: &Arc<Self>,
        request: &RunRequest,
        key: Option<&Idempotency>,
    ) -> Result<Arc<Command>> {
        let mut table = self.table.lock();
        if let Some(duplicate) = table.find_duplicate(&request.id, key)? {
            return Ok(duplicate);
        }
        table.check_limits(key.is_some())?;
        table.last.0 += 1;
        let serial = table.last;
        let (command, mut process) = Command::start(serial, request, &self.shared)?;
        table.known.insert(request.id.clone(), command.clone());
        table.keys.record(key, serial, Instant::now());
        table.activity.awake += u32::from(request.keep_awake);

        let (commands, id) = (self.clone(), request.id.clone());
        let RunRequest { keep_awake, transient, .. } = *request;
        tokio::spawn(async move {
            process.run().await;
            commands.table.lock().mark_ended(id, keep_awake, transient);
            process.clean_up(commands.shared.cgroups.as_ref()).await;
        });
        Ok(command)
    }

    pub fn find(&self, id: &str) -> Result<Arc<Command>> {
        self.table.lock().known.get(id).cloned().ok_or_else(|| {
            Code::NotFound.because(format!(
                "there is no command {}; a sandbox remembers the last {ENDED_COMMANDS} that ended",
                quoted(id)
            ))
        })
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<agent::Command> {
        let mut commands: Vec<_> = self.table.lock().known.values().cloned().collect();
        commands.sort_by_key(|command| command.serial);
        commands.iter().map(|command| command.describe()).collect()
    }

    /// Lists the running commands with their notes, oldest first. With `pid`, lists only that one.
    pub fn running(&self, pid: Option<u32>) -> Vec<agent::Command> {
        let table = self.table.lock();
        let running = table.known.values().filter(|command| command.runs_as(pid));
        let mut commands: Vec<_> = running.collect();
        commands.sort_by_key(|command| command.serial);
        commands.iter().map(|command| command.describe_with_note()).collect()
    }

    pub fn cgroups(&self) -> Option<&Cgroups> {
        self.shared.cgroups.as_ref()
    }

    /// How many commands have ever been started.
    pub fn started(&self) -> u64 {
        self.table.lock().last.0
    }

    pub fn activity(&self) -> Activity {
        self.table.lock().activity
    }

    pub async fn write_stdin(
        &self,
        request: &StdinRequest,
        key: Option<&Idempotency>,
    ) -> Result<()> {
        if self.input_keys.lock().find(key, Instant::now())?.is_some() {
            return Ok(());
        }
        let command = self.find(&request.id)?;
        let piece = command.input.reserve(&request.data).await;
        // A retry with the same key may have taken effect during that wait.
        self.once(key, || command.input.send(piece?, request.close))
    }

    pub fn signal(&self, request: &SignalRequest, key: Option<&Idempotency>) -> Result<()> {
        self.once(key, || self.find(&request.id)?.signal(request.signal))
    }

    fn once(&self, key: Option<&Idempotency>, effect: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut keys, now) = (self.input_keys.lock(), Instant::now());
        if keys.find(key, now)?.is_none() {
            effect()?;
            keys.record(key, (), now);
        }
        Ok(())
    }
}

impl Table {
    fn find_duplicate(
        &mut self,
        id: &str,
        key: Option<&Idempotency>,
    ) -> Result<Option<Arc<Command>>> {
        let Some(serial) = self.keys.find(key, Instant::now())? else {
            return Ok(self.known.get(id).cloned());
        };
        match self.known.values().find(|command| command.serial == serial) {
            Some(command) => Ok(Some(command.clone())),
            None => Err(Code::Conflict.because(
                "the command with this idempotency key has run, and its result is no longer kept",
            )),
        }
    }

    fn check_limits(&self, keyed: bool) -> Result<()> {
        if self.known.len() - self.ended.len() >= RUNNING_COMMANDS {
            return Err(Code::LimitExceeded.because(format!(
                "the sandbox is running {RUNNING_COMMANDS} commands; wait for one, or end one"
            )));
        }
        // Refuse instead of evicting a key, which could let its command run twice.
        if keyed && self.keys.is_full() {
            return Err(Code::LimitExceeded.because(
                "the sandbox holds as many idempotency keys as it can; \
                 send the command without one, or wait for the oldest to expire",
            ));
        }
        Ok(())
    }

    fn mark_ended(&mut self, id: String, kept_awake: bool, transient: bool) {
        if kept_awake {
            self.activity.awake -= 1;
            self.activity.last_ended = Some(Instant::now());
        }
        if transient {
            self.known.remove(&id);
            return;
        }
        self.ended.push_back(id);
        if self.ended.len() > ENDED_COMMANDS
            && let Some(oldest) = self.ended.pop_front()
        {
            self.known.remove(&oldest);
        }
    }
}
