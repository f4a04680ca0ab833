//! The steps that act on one sandbox, each with the check of its result.

use bytes::Bytes;
use coppice_client::{
    Code,
    api::{CommandResult, CommandState, ExitReason, RunCommand, Sandbox, Snapshot},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep_until};

use super::{
    arrival::Guest,
    calls::{Failure, Result},
};
use crate::{
    report::cause::{LOST, ROLLED_BACK, WRONG},
    scenario::{
        Action, Script, Step,
        operation::{CHECK, MARK},
    },
};

const MEMORY_MARK: &str = "/dev/shm/coppice-loadtest";
pub const DISK_MARK: &str = "/var/tmp/coppice-loadtest";
/// The cause when a sandbox died, or went back, under a command.
pub const COMMAND_LOST: &str = "command_lost";

impl Guest<'_> {
    /// Any step that makes nothing new, and so can be dropped when the run stops.
    pub async fn take(&mut self, Step { name, action, .. }: &Step) -> Result<()> {
        let (load, due) = (self.load, self.due);
        let step = async {
            let result = match action {
                Action::Command(script) => self.command(name, script).await,
                Action::Start(script) => self.start(name, script).await,
                Action::Write { path, kib } => self.write(name, path, *kib).await,
                Action::Read { path } => self.read(name, path).await,
                Action::Suspend => return self.suspend(name).await,
                Action::Resume => return self.resume(name).await,
                Action::Idle(time) => {
                    sleep_until(due + *time).await;
                    if self.has_vm_since.is_some() {
                        load.stats.lock().stage.usage.idle_s += time.as_secs_f64();
                    }
                    return Ok(());
                }
                Action::Snapshot | Action::Restore | Action::Branch(_) => {
                    unreachable!("the arrival takes these itself")
                }
            };
            load.ended(name, due, result)
        };
        let result = load.unless_stopped(step).await;
        self.due = Instant::now();
        result
    }

    async fn command(&self, name: &str, script: &Script) -> Result<()> {
        let (id, request) = (&self.id, &RunCommand::shell(self.fill(&script.run)));
        let result = self.load.call(name, |api| async move { api.run(id, request).await }).await?;
        if result.reason == Some(ExitReason::Lost) {
            return Err(Failure::new(COMMAND_LOST, format!("{id} ended under a command")));
        }
        let fault = self.fault_in(&result, script);
        if fault.is_some() && result.truncated && result.exit_code == Some(script.exit_code) {
            let why = format!("{} printed more than the API returns", excerpt(&script.run));
            return Err(Failure::new("output_too_long", why));
        }
        self.load.check(fault.is_none(), WRONG, || {
            let (run, fault) = (excerpt(&script.run), fault.unwrap_or_default());
            format!("in {id}, {run} {fault}")
        })
    }

    fn fault_in(&self, result: &CommandResult, script: &Script) -> Option<String> {
        let output = result.stdout.trim_end();
        if result.exit_code != Some(script.exit_code) {
            let reason = result.reason.map_or("still running", ExitReason::name);
            let end = result.exit_code.map_or(reason.into(), |code| format!("status {code}"));
            let said = excerpt(&result.stderr);
            return Some(format!(
                "ended with {end}, not status {}; it said {said}",
                script.exit_code
            ));
        }
        let [all, part] =
            [&script.expect, &script.contains].map(|it| Some(self.fill(it.as_ref()?)));
        if let Some(all) = all.filter(|all| all.trim_end() != output) {
            return Some(format!("printed {}, not {}", excerpt(output), excerpt(&all)));
        }
        let part = part.filter(|part| !result.stdout.contains(part))?;
        Some(format!("printed {}, without {}", excerpt(output), excerpt(&part)))
    }

    async fn start(&mut self, name: &str, script: &str) -> Result<()> {
        let (id, request) = (&self.id, &RunCommand::shell(self.fill(script)));
        let command =
            self.load.call(name, |api| async move { api.start(id, request).await }).await?;
        self.expected.commands.push(command.id);
        Ok(())
    }

    async fn write(&mut self, name: &str, path: &str, kib: u32) -> Result<()> {
        let seed = rand::random();
        self.put(name, path, random_bytes(seed, kib)).await?;
        self.expected.files.insert(path.into(), (seed, kib));
        Ok(())
    }

    async fn read(&self, name: &str, path: &str) -> Result<()> {
        let (found, (seed, kib)) = (self.get(name, path).await?, self.expected.files[path]);
        self.load.check(found.as_deref() == Some(&*random_bytes(seed, kib)), WRONG, || {
            let fault = if found.is_some() { "is not what was written" } else { "is missing" };
            format!("in {}, {path} {fault}", self.id)
        })
    }

    async fn suspend(&mut self, name: &str) -> Result<()> {
        self.mark().await?;
        let (load, id) = (self.load, &self.id);
        let record = load.timed(name, self.due, |api| async move { api.suspend(id).await }).await?;
        self.record_vm_time();
        let missing = || Failure::new(LOST, format!("{} has no snapshot", record.id));
        let id = record.parent_snapshot.as_ref().ok_or_else(|| missing().during(name))?;
        let snapshot = load.call(name, |api| async move { api.snapshot(id).await }).await;
        let snapshot = snapshot.map_err(|failure| failure.lost_if_not_found(id))?;
        self.changed_bytes = snapshot.changed_bytes;
        self.note_save(name, &snapshot, Some(&record)).await
    }

    async fn resume(&mut self, name: &str) -> Result<()> {
        let (load, id) = (self.load, &self.id);
        load.timed(name, self.due, |api| async move { api.resume(id).await }).await?;
        load.stats.lock().stage.usage.restored_bytes += self.changed_bytes;
        self.has_vm_since = Some(self.due);
        self.due = Instant::now();
        self.check().await
    }

    /// Writes a unique mark to memory and disk, which no other save of any sandbox has.
    pub async fn mark(&mut self) -> Result<()> {
        self.expected.mark += 1;
        let writing = async {
            self.put(MARK, MEMORY_MARK, self.mark_text().into()).await?;
            self.put(MARK, DISK_MARK, self.mark_text().into()).await
        };
        let written = self.load.unless_stopped(writing).await;
        self.load.ended(MARK, self.due, written)?;
        self.due = Instant::now();
        Ok(())
    }

    /// Checks that memory, disk and processes are as they were saved.
    pub async fn check(&mut self) -> Result<()> {
        let (load, id) = (self.load, &self.id);
        let checking = async {
            for (place, path) in [("memory", MEMORY_MARK), ("disk", DISK_MARK)] {
                let (found, saved) = (self.get(CHECK, path).await?, self.mark_text());
                let found = String::from_utf8_lossy(found.as_deref().unwrap_or_default());
                load.check(found == saved, LOST, || {
                    format!("the {place} of {id} has the mark {}, not {saved:?}", excerpt(&found))
                })?;
            }
            for command in &self.expected.commands {
                let found = load.call(CHECK, |api| async move { api.command(id, command).await });
                let state = found.await.map_err(|it| it.lost_if_not_found(command))?.state;
                let why = || format!("in {id}, a command that a `start` step began has ended");
                load.check(state == CommandState::Running, WRONG, why)?;
            }
            Ok(())
        };
        let checked = load.unless_stopped(checking).await;
        load.ended(CHECK, self.due, checked)?;
        self.due = Instant::now();
        Ok(())
    }

    /// A save has been acknowledged. It holds the mark unless the VM died between the two.
    pub async fn note_save(
        &mut self,
        name: &str,
        snapshot: &Snapshot,
        record: Option<&Sandbox>,
    ) -> Result<()> {
        let (load, id) = (self.load, &self.id);
        load.stats.lock().saved(name, snapshot);
        if snapshot.class.is_none() {
            let why = format!("the VM of {id} had died, so only its disk was saved");
            return Err(Failure::new(Code::SandboxFailed.name(), why).during(name));
        }
        let generation = match record {
            Some(record) => record.generation,
            None => load.call(name, |api| async move { api.sandbox(id).await }).await?.generation,
        };
        if generation != self.generation {
            return Err(Failure::new(ROLLED_BACK, format!("{id} went back")).during(name));
        }
        self.saved_mark = self.expected.mark;
        Ok(())
    }

    async fn put(&self, name: &str, path: &str, content: Bytes) -> Result<()> {
        let (id, content) = (&self.id, &content);
        self.load
            .call(name, |api| async move { api.write_file(id, path, content.clone()).await })
            .await
    }

    /// Returns `None` if the file or the sandbox is missing. The audit finds out which.
    pub async fn get(&self, name: &str, path: &str) -> Result<Option<Vec<u8>>> {
        let id = &self.id;
        match self
            .load
            .call(name, |api| async move { api.read_file(id, path).await?.bytes().await })
            .await
        {
            Err(failure) if failure.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    fn mark_text(&self) -> String {
        format!("{} {}", self.expected.token, self.expected.mark)
    }

    fn fill(&self, text: &str) -> String {
        text.replace("{{token}}", &self.expected.token).replace("{{copy}}", &self.copy.to_string())
    }
}

/// Bytes that do not compress, so a snapshot has to upload them.
fn random_bytes(seed: u64, kib: u32) -> Bytes {
    let mut bytes = vec![0; kib as usize * 1024];
    SmallRng::seed_from_u64(seed).fill(&mut bytes[..]);
    bytes.into()
}

fn excerpt(text: &str) -> String {
    let start = String::from_iter(text.trim_end().chars().take(80));
    format!("{start:?}{}", if start.len() < text.trim_end().len() { "…" } else { "" })
}
