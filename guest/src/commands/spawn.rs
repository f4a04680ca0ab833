//! Starts a command's process: in its cgroup, in a session of its own, and as its user.

use std::{
    convert::Infallible,
    ffi::{CString, c_char},
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr,
};

use nix::{errno::Errno, unistd::Pid};

use super::{cgroup::Cgroup, launch::Launch};

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub step: Step,
    pub errno: Errno,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Prepare,
    ChangeDir,
    Execute,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { step: Step::Prepare, errno: error.try_into().unwrap_or(Errno::EIO) }
    }
}

/// All that the child needs, made beforehand because it must not allocate.
struct Plan<'a> {
    launch: &'a Launch,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    stdio: [BorrowedFd<'a>; 3],
    terminal: bool,
}

/// Returns once the program runs, as the leader of a new session. With `terminal`, its stdin is
/// that session's terminal.
pub fn spawn(
    launch: &Launch,
    stdio: [BorrowedFd<'_>; 3],
    terminal: bool,
    cgroup: Option<&Cgroup>,
) -> Result<Pid, Failure> {
    let pointers =
        |list: &[CString]| list.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let (argv, env) = (pointers(&launch.argv), pointers(&launch.env));
    let plan = Plan { launch, argv, env, stdio, terminal };
    let dir = cgroup.map(|cgroup| cgroup.dir.as_fd());
    // SAFETY: `exec_command` makes only system calls.
    let child = unsafe { coppice_vfork::spawn(dir, &|| exec_command(&plan)) };
    let child = child.map_err(|errno| Failure { step: Step::Prepare, errno })?;
    child.failure.map_or(Ok(child.pid), Err)
}

/// Runs in the new process, but in the agent's memory. It must not allocate, lock or panic.
fn exec_command(plan: &Plan<'_>) -> Result<Infallible, Failure> {
    fn check(step: Step, result: impl Into<i64>) -> Result<(), Failure> {
        if result.into() < 0 { Err(Failure { step, errno: Errno::last() }) } else { Ok(()) }
    }
    use Step::*;
    let Launch { user, program, cwd, .. } = plan.launch;
    // SAFETY: `plan` keeps the pointers valid, and both lists end in a null pointer.
    unsafe {
        check(Prepare, libc::setsid())?;
        // Every other descriptor of the agent closes on exec.
        for (number, fd) in (0..).zip(plan.stdio) {
            check(Prepare, libc::dup2(fd.as_raw_fd(), number))?;
        }
        if plan.terminal {
            check(Prepare, libc::ioctl(0, libc::TIOCSCTTY, 0))?;
        }
        // Tests without root can run commands only as themselves.
        if libc::geteuid() == 0 {
            let (count, groups) = (user.groups.len(), user.groups.as_ptr());
            check(Prepare, libc::syscall(libc::SYS_setgroups, count, groups))?;
        }
        check(Prepare, libc::syscall(libc::SYS_setgid, user.gid))?;
        check(Prepare, libc::syscall(libc::SYS_setuid, user.uid))?;
        check(ChangeDir, libc::chdir(cwd.as_ptr()))?;
        libc::execve(program.as_ptr(), plan.argv.as_ptr(), plan.env.as_ptr());
    }
    Err(Failure { step: Execute, errno: Errno::last() })
}
