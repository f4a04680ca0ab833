//! Running other programs, so that a failure names them and an interrupt unwinds through cleanup.

use std::{
    ffi::{OsStr, c_int},
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, ChildStdout, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction},
    unistd::Pid,
};

use crate::workspace;

const POLL: Duration = Duration::from_millis(25);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Turns Ctrl-C and its kin into an error from the next wait, so that destructors run.
pub fn catch_interrupts() -> Result<()> {
    extern "C" fn note(_: c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Asks `probe` until it has an answer.
pub fn wait_for<T>(
    what: &str,
    limit: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        ensure!(!interrupted(), "interrupted");
        if let Some(answer) = probe()? {
            return Ok(answer);
        }
        ensure!(start.elapsed() < limit, "gave up waiting for {what} after {} s", limit.as_secs());
        thread::sleep(POLL);
    }
}

pub trait Run {
    fn start(&mut self) -> Result<Child>;
    /// Runs to a successful end, sharing our terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs to a successful end, and returns what it printed.
    fn read(&mut self) -> Result<String>;
    /// The same, showing each line as it comes.
    fn read_live(&mut self, show: impl Fn(&str) + Send) -> Result<String>;
}

impl Run for Command {
    fn start(&mut self) -> Result<Child> {
        ensure!(!interrupted(), "interrupted");
        self.spawn().with_context(|| format!("cannot start `{}`", describe(self)))
    }

    fn run(&mut self) -> Result<()> {
        let child = self.start()?;
        finish(self, child)
    }

    fn read(&mut self) -> Result<String> {
        self.read_live(|_| {})
    }

    fn read_live(&mut self, show: impl Fn(&str) + Send) -> Result<String> {
        let mut child = self.stdout(Stdio::piped()).start()?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        thread::scope(|scope| {
            let reader = scope.spawn(move || {
                lines.map(|line| line.inspect(|line| show(line))).collect::<Result<Vec<_>, _>>()
            });
            finish(self, child)?;
            Ok(reader.join().expect("reading does not panic")?.join("\n"))
        })
    }
}

fn finish(command: &Command, mut child: Child) -> Result<()> {
    let ended = wait_for("a program", Duration::MAX, || Ok(child.try_wait()?));
    let status = ended.inspect_err(|_| {
        // The signal may have been sent to us alone.
        let _ = kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM);
        let _ = child.wait();
    })?;
    ensure!(status.success(), "`{}` failed ({status})", describe(command));
    Ok(())
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// A background program that gets SIGTERM when this is dropped, or when we die in any way.
pub struct BackgroundProcess(Child);

impl BackgroundProcess {
    /// The program to run, with the real one as its arguments.
    pub fn launcher() -> PathBuf {
        workspace::script("stop-with-parent.sh")
    }

    /// Starts a [`Self::launcher`] out of reach of Ctrl-C, as we choose when it stops.
    pub fn start(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::piped()).process_group(0).start().map(Self)
    }

    pub fn take_output(&mut self) -> Option<ChildStdout> {
        self.0.stdout.take()
    }

    pub fn ended(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    pub fn stop(&mut self, limit: Duration) -> Result<ExitStatus> {
        drop(self.0.stdin.take());
        let start = Instant::now();
        // Unlike other waits this one outlasts an interrupt, being part of the cleanup.
        loop {
            if let Some(status) = self.ended()? {
                return Ok(status);
            }
            ensure!(start.elapsed() < limit, "process {} ignores SIGTERM", self.0.id());
            thread::sleep(POLL);
        }
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        if let Err(error) = self.stop(Duration::from_secs(60)) {
            eprintln!("warning: {error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_failure_names_the_command_and_its_status() {
        let error = Command::new("sh").args(["-c", "exit 3"]).run().unwrap_err();
        assert_eq!(error.to_string(), "`sh -c exit 3` failed (exit status: 3)");
    }

    #[test]
    fn stopping_a_background_process_sends_it_sigterm() {
        let mut command = Command::new(BackgroundProcess::launcher());
        let mut sleeper = BackgroundProcess::start(command.args(["sleep", "600"])).unwrap();
        let status = sleeper.stop(Duration::from_secs(60)).unwrap();
        assert_eq!(status.signal(), Some(Signal::SIGTERM as c_int));
    }
}
