//! Sets OOM scores, so that the kernel kills one VM or build tool, and never a process that all VMs
//! depend on.
//!
//! Lowering a score needs `CAP_SYS_RESOURCE`, which containers often lack. Raising one needs
//! nothing, and the highest adjustment alone puts a VMM ahead of every unadjusted process.

use std::{
    ffi::CStr,
    fs, io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::Command,
};

use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
    unistd::write,
};

use super::process::Process;

const OWN_SCORE: &CStr = c"/proc/self/oom_score_adj";
/// With -1000, a daemon that leaked would have the kernel kill everything else and then panic.
const KILL_LAST: &str = "-999";
const KILL_FIRST: &str = "1000";

/// Every process that the worker starts inherits this, unless its score is raised.
pub fn protect_self() {
    if let Err(error) = fs::write(std::ffi::OsStr::from_bytes(OWN_SCORE.to_bytes()), KILL_LAST) {
        tracing::debug!("the worker keeps its OOM score, which is below its VMs': {error}");
    }
}

/// An adopted daemon may have been started by a release that set no score.
pub fn protect(daemon: &Process) {
    // This is refused only where `protect_self` was too.
    _ = fs::write(daemon.proc("oom_score_adj"), KILL_LAST);
}

pub fn raise_oom_score(vmm: &Process) -> io::Result<()> {
    fs::write(vmm.proc("oom_score_adj"), KILL_FIRST).or_else(|error| {
        // The caller finds out why it ended, which says more than this error.
        if vmm.has_exited() { Ok(()) } else { Err(error) }
    })
}

/// Raises the OOM score of the process that `command` starts, and so of all its descendants.
pub fn with_raised_oom_score(command: &mut Command) -> &mut Command {
    let raise = || {
        let score = open(OWN_SCORE, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?;
        Ok(write(score, KILL_FIRST.as_bytes()).map(drop)?)
    };
    // SAFETY: The closure makes system calls only. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(raise) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_and_its_children_go_first_and_the_worker_keeps_its_score() {
        let own = || fs::read_to_string("/proc/self/oom_score_adj").unwrap();
        let (before, mut tool) = (own(), Command::new("sh"));
        tool.args(["-c", "cat /proc/self/oom_score_adj; true"]);
        assert_eq!(with_raised_oom_score(&mut tool).output().unwrap().stdout, b"1000\n");
        assert_eq!(own(), before);
    }
}
