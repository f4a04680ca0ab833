//! Runs a guest's command as if it were this process: its input, output, signals and status.

use std::{
    future::pending,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use coppice_client::{
    Client, Code, EventKind, Events,
    api::{Exit, ExitReason, RunCommand, SandboxState},
};
use futures::TryStreamExt;
use nix::libc::{SIGINT, SIGKILL, SIGPIPE};
use tokio::{
    io::{self, AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::io::ReaderStream;

use super::terminal::{self, Interrupts, RawMode};
use crate::output::{self, ClosedPipe};

const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const NO_SUCH_PROGRAM: u8 = 127;

/// A second Ctrl-C within this time kills the command.
const FORCE_KILL_WINDOW: Duration = Duration::from_secs(2);
/// How long a signal may take to send, so that a silent server cannot hold the user.
pub const SIGNAL_TIMEOUT: Duration = Duration::from_secs(5);
const INPUT_BYTES: usize = 256 << 10;
const INPUT_RETRY: Duration = Duration::from_millis(100);

/// Returns the status to exit with.
pub async fn attach(
    client: &Client,
    sandbox: &str,
    request: &RunCommand,
    interrupts: &mut Interrupts,
) -> Result<u8> {
    let mut starting = pin!(client.stream(sandbox, request));
    let (started, early_signal) = match interrupts.race(&mut starting).await {
        Ok(started) => (started, None),
        // The command may be starting all the same, and only its id lets us stop it.
        Err(signal) => match timeout(SIGNAL_TIMEOUT, starting).await {
            Ok(started) => (started, Some(signal)),
            Err(_) => return Ok(signaled(signal)),
        },
    };
    let events = match started {
        Err(error) if error.code() == Some(Code::ProgramNotFound) => {
            output::note(error);
            return Ok(NO_SUCH_PROGRAM);
        }
        other => other?,
    };
    let process = Process { client, sandbox, id: events.command().id.clone() };
    if let Some(signal) = early_signal {
        process.signal(signal).await;
        return Ok(signaled(signal));
    }

    let raw_mode = if request.pty.is_some() { RawMode::enter()? } else { None };
    let ended = tokio::select! {
        biased;
        signal = process.forward_signals(interrupts) => return Ok(signaled(signal)),
        ended = relay(events) => ended,
        Err(error) = process.forward_input(), if request.stdin_open == Some(true) => Err(error),
        Err(error) = process.forward_sizes(), if request.pty.is_some() => Err(error),
    };
    drop(raw_mode);
    if ended.as_ref().is_err_and(|error| error.is::<ClosedPipe>()) {
        process.signal(SIGPIPE).await;
    }
    let exit = ended?;
    match exit.reason {
        ExitReason::Timeout => output::note("the command timed out"),
        ExitReason::Oom => output::note("the command was killed: its sandbox ran out of memory"),
        ExitReason::Lost => {
            bail!("the command is lost: its sandbox died, was deleted or rolled back")
        }
        _ => {}
    }
    Ok(status(exit.reason, exit.exit_code, exit.signal))
}

struct Process<'a> {
    client: &'a Client,
    sandbox: &'a str,
    id: String,
}

impl Process<'_> {
    /// A failure goes unreported, since the usual one is that the command has just ended.
    async fn signal(&self, number: i32) {
        let _ = timeout(SIGNAL_TIMEOUT, self.client.signal(self.sandbox, &self.id, number)).await;
    }

    /// Returns with the signal that means this process should wait no longer.
    async fn forward_signals(&self, interrupts: &mut Interrupts) -> i32 {
        let mut sent: Option<Instant> = None;
        loop {
            let number = interrupts.next().await;
            let force = number == SIGINT && sent.is_some_and(|at| at.elapsed() < FORCE_KILL_WINDOW);
            self.signal(if force { SIGKILL } else { number }).await;
            if force || number != SIGINT {
                return number;
            }
            sent = Some(Instant::now());
        }
    }

    async fn forward_input(&self) -> Result<()> {
        let mut input = ReaderStream::with_capacity(io::stdin(), INPUT_BYTES);
        let sent = loop {
            let Some(chunk) = input.try_next().await.context("cannot read the input")? else {
                break self.client.close_stdin(self.sandbox, &self.id).await;
            };
            if let Err(error) = self.send_input(chunk).await {
                break Err(error);
            }
        };
        let Err(error) = sent else { return Ok(()) };
        // A refusal from a running sandbox means that the command wants no more, as with `head`.
        if matches!(error.status(), Some(400 | 404 | 409))
            && self.client.sandbox(self.sandbox).await?.state == SandboxState::Running
        {
            return Ok(());
        }
        Err(error).context("cannot send the command its input")
    }

    /// A sandbox refuses a whole chunk while the command is behind with its reading, so the chunk
    /// is retried.
    async fn send_input(&self, chunk: Bytes) -> coppice_client::Result<()> {
        loop {
            match self.client.write_stdin(self.sandbox, &self.id, chunk.clone()).await {
                Err(error) if error.code() == Some(Code::LimitExceeded) => sleep(INPUT_RETRY).await,
                other => return other,
            }
        }
    }

    async fn forward_sizes(&self) -> Result<()> {
        let mut changes = signal(SignalKind::window_change())?;
        while changes.recv().await.is_some() {
            // A stale size is no reason to end a session.
            let _ = self.client.resize(self.sandbox, &self.id, terminal::size()).await;
        }
        pending().await
    }
}

/// Prints a command's output until it ends.
pub async fn relay(mut events: Events) -> Result<Exit> {
    while let Some(event) = events.try_next().await? {
        if let Some(exit) = print(event.kind).await? {
            return Ok(exit);
        }
    }
    bail!("the command's output ended without its status")
}

pub async fn print(event: EventKind) -> Result<Option<Exit>> {
    match event {
        EventKind::Stdout(bytes) => write(io::stdout(), &bytes).await?,
        EventKind::Stderr(bytes) => write(io::stderr(), &bytes).await?,
        EventKind::Gap(bytes) => {
            output::note(format_args!("warning: {bytes} bytes of output were dropped unread"));
        }
        EventKind::Exit(exit) => return Ok(Some(exit)),
        _ => {}
    }
    Ok(None)
}

/// Writes off the runtime's thread, so that a stalled reader does not hold up Ctrl-C.
async fn write(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> Result<()> {
    to.write_all(bytes).await.map_err(output::write_failed)?;
    to.flush().await.map_err(output::write_failed)
}

pub fn signaled(signal: i32) -> u8 {
    u8::try_from(signal).ok().and_then(|signal| signal.checked_add(128)).unwrap_or(OWN_FAILURE)
}

fn status(reason: ExitReason, code: Option<i32>, signal: Option<i32>) -> u8 {
    match (reason, code, signal) {
        (ExitReason::Timeout, ..) => TIMED_OUT,
        (_, _, Some(signal)) => signaled(signal),
        (_, Some(code), None) => code.try_into().unwrap_or(OWN_FAILURE),
        (ExitReason::Oom, None, None) => signaled(SIGKILL),
        (_, None, None) => OWN_FAILURE,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_follow_the_shells_conventions() {
        assert_eq!(status(ExitReason::Exited, Some(3), None), 3);
        assert_eq!(status(ExitReason::Signaled, None, Some(15)), 143);
        assert_eq!(status(ExitReason::Timeout, None, Some(9)), 124);
    }

    #[test]
    fn an_impossible_status_never_reads_as_success() {
        assert_eq!(status(ExitReason::Exited, Some(256), None), 125);
        assert_eq!(status(ExitReason::Signaled, None, Some(128)), 125);
        assert_eq!(status(ExitReason::Unknown, None, None), 125);
    }
}
