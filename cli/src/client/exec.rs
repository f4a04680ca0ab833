//! `run`, `exec` and `shell`.

use std::{
    io::{self, IsTerminal},
    pin::pin,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use coppice_client::{
    Client, Code, Error,
    api::{CreateSandbox, RunCommand, Sandbox, SandboxFilter},
};

use super::{
    attach::{SIGNAL_TIMEOUT, attach, signaled},
    create::{SandboxOptions, create},
    options::{Env, Recording},
    terminal::{self, Interrupts},
};
use crate::{output, progress, units};

/// Finds a `run`'s sandbox when the answer with its id never came.
const RUN_LABEL: &str = "coppice-run";
/// A sandbox whose `run` was killed outright is suspended after this long, and deleted after as
/// long again. Unlike a ttl this cuts no command short: a running one keeps its sandbox awake.
const ABANDONED_S: u32 = 600;

/// Who runs a command, and where.
#[derive(Args)]
struct ProcessOptions {
    /// The guest user: a name or uid, with an optional :group
    #[arg(short, long)]
    user: Option<String>,
    /// The working directory
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    #[command(flatten)]
    env: Env,
}

impl ProcessOptions {
    fn apply(self, mut request: RunCommand, tty: bool) -> RunCommand {
        (request.user, request.cwd, request.env) = (self.user, self.cwd, self.env.into_map());
        if tty {
            request.pty = Some(terminal::size());
            let term = std::env::var("TERM").unwrap_or_else(|_| "xterm".into());
            request.env.entry("TERM".into()).or_insert(term);
        }
        request
    }
}

#[derive(Args)]
struct Invocation {
    /// Forward stdin even if it is a terminal. Piped stdin is always forwarded
    #[arg(short, long)]
    interactive: bool,
    /// Run the command on a pseudo-terminal; implies -i
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    options: ProcessOptions,
    /// Kill the command after this long, such as 90 or 5m
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    timeout: Option<u32>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    argv: Vec<String>,
}

impl From<Invocation> for RunCommand {
    fn from(flags: Invocation) -> Self {
        let mut request = flags.options.apply(Self::argv(flags.argv), flags.tty);
        request.timeout_s = flags.timeout;
        request.stdin_open(flags.interactive || flags.tty || !io::stdin().is_terminal())
    }
}

#[derive(Args)]
pub struct Exec {
    /// The sandbox's id or name
    sandbox: String,
    /// Start the command in the background and print its id
    #[arg(short, long, conflicts_with = "interactive")]
    detach: bool,
    #[command(flatten)]
    invocation: Invocation,
}

impl Exec {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let request = RunCommand::from(self.invocation);
        if self.detach {
            output::line(client.start(&self.sandbox, &request.stdin_open(false)).await?.id)?;
            return Ok(ExitCode::SUCCESS);
        }
        Ok(attach(client, &self.sandbox, &request, &mut Interrupts::catch()?).await?.into())
    }
}

#[derive(Args)]
pub struct Shell {
    /// The sandbox's id or name
    sandbox: String,
    #[command(flatten)]
    options: ProcessOptions,
}

impl Shell {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let shell = RunCommand::shell("command -v bash >/dev/null && exec bash -l; exec sh -l");
        let request = self.options.apply(shell, io::stdin().is_terminal()).stdin_open(true);
        Ok(attach(client, &self.sandbox, &request, &mut Interrupts::catch()?).await?.into())
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    recording: Recording,
    #[command(flatten)]
    invocation: Invocation,
}

impl Run {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let mut request = self.sandbox.into_request(client).await?;
        request.timeline = self.recording.timeline.map(|limit| limit.0);
        request.history_s = self.recording.history.map(|limit| limit.0);
        let mut interrupts = Interrupts::catch()?;
        let mark = format!("{:016x}", rand::random::<u64>());
        let request =
            request.label(RUN_LABEL, &mark).idle_suspend_s(ABANDONED_S).retain_s(ABANDONED_S);
        let marked = SandboxFilter::default().label(RUN_LABEL, mark);

        let mut creating = pin!(create_within_maxima(client, &request));
        let sandbox = match interrupts.race(&mut creating).await {
            Ok(Ok(sandbox)) => sandbox,
            Ok(Err(error @ (Error::Connect(_) | Error::Invalid(_)))) => return Err(error.into()),
            Ok(Err(error)) => {
                // The create's failure is the one to report.
                let _ = interrupts.race(client.delete_sandboxes(&marked)).await;
                return Err(error.into());
            }
            Err(signal) => {
                // Until the create answers there may be nothing to delete yet.
                output::note("deleting the sandbox once it exists; Ctrl-C again not to wait");
                let _ = interrupts.race(creating).await;
                clean_up(client.delete_sandboxes(&marked), &mut interrupts).await;
                return Ok(signaled(signal).into());
            }
        };
        let status = attach(client, &sandbox.id, &self.invocation.into(), &mut interrupts).await;
        clean_up(client.delete_sandbox(&sandbox.id), &mut interrupts).await;
        if let Sandbox { id, history_s: Some(seconds), .. } = sandbox {
            let time = humantime::format_duration(Duration::from_secs(seconds.into()));
            output::note(format_args!("its history and disk are kept for {time}, as {id}"));
        }
        Ok(status?.into())
    }
}

/// The user did not choose `retain_s`, so a tenant's maximum below it must not fail the `run`. A
/// request that leaves it out gets that maximum, and one with any other fault is refused again.
async fn create_within_maxima(client: &Client, request: &CreateSandbox) -> Result<Sandbox, Error> {
    match create(client, request).await {
        Err(error) if error.code() == Some(Code::InvalidRequest) => {
            let mut request = request.clone();
            request.retain_s = None;
            create(client, &request).await
        }
        created => created,
    }
}

/// Only warns of a failure, so that the command's own status still comes through.
async fn clean_up<T>(delete: impl Future<Output = Result<T, Error>>, interrupts: &mut Interrupts) {
    let deleted = progress::during("deleting the sandbox", async {
        let mut delete = pin!(delete);
        match interrupts.race(&mut delete).await {
            Ok(deleted) => Ok(deleted),
            // One more Ctrl-C than the command needed must not leave a sandbox behind.
            Err(_) => tokio::time::timeout(SIGNAL_TIMEOUT, delete).await,
        }
    });
    let error = match deleted.await.context("interrupted") {
        Ok(Err(error)) if error.code() != Some(Code::NotFound) => anyhow!(error),
        Ok(_) => return,
        Err(error) => error,
    };
    output::note(format_args!("warning: the sandbox may remain (see `coppice ls`): {error:#}"));
}
