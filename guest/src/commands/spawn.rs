//! Starts a process as `vfork` does, directly inside its cgroup.
//!
//! `fork` would copy the agent's page tables and make it fault on every page it writes next, and
//! `posix_spawn` can set neither the user nor the cgroup.

use std::{
    arch::asm,
    cell::Cell,
    convert::Infallible,
    ffi::{CString, c_char},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

use nix::{errno::Errno, unistd::Pid};

use super::{cgroup::Cgroup, launch::Launch};

// These do not fit the type that libc gives them.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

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
    failure: Cell<Option<Failure>>,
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
    let plan = Plan { launch, argv, env, stdio, terminal, failure: Cell::new(None) };

    // SAFETY: the struct holds only integers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_CLEAR_SIGHAND;
    arguments.exit_signal = libc::SIGCHLD as u64;
    if let Some(cgroup) = cgroup {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup.dir.as_raw_fd().cast_unsigned().into();
    }
    let result: i64;
    // SAFETY: this thread sleeps until the child has exec'd or exited, so the child may use the
    // stack below this frame, which is free and aligned for a call as the block is not `nostack`.
    // The child never leaves the block, and has no signal handlers that could run in our memory.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("rdx") &raw const plan,
            out("rcx") _,
            out("r11") _,
        );
    }
    let result = i32::try_from(result).unwrap_or(-libc::EOVERFLOW);
    if result < 0 {
        return Err(Failure { step: Step::Prepare, errno: Errno::from_raw(-result) });
    }
    plan.failure.get().map_or(Ok(Pid::from_raw(result)), Err)
}

/// Runs in the agent's memory, so it must not allocate, lock or panic.
extern "C" fn child(plan: &Plan<'_>) -> ! {
    let Err(failure) = exec_command(plan);
    plan.failure.set(Some(failure));
    // SAFETY: it ends the child without running any of the agent's exit handlers.
    unsafe { libc::_exit(127) }
}

fn exec_command(plan: &Plan<'_>) -> Result<Infallible, Failure> {
    fn check(step: Step, result: impl Into<i64>) -> Result<(), Failure> {
        if result.into() < 0 { Err(Failure { step, errno: Errno::last() }) } else { Ok(()) }
    }
    use Step::*;
    let Launch { user, program, cwd, .. } = plan.launch;
    // SAFETY: each of these is a bare system call, on pointers that `plan` keeps valid, and both
    // lists end in null. glibc's own `setuid` and its kin would act on the agent's threads.
    unsafe {
        // Handlers are gone already, and the agent blocks no signal, but Rust ignores this one.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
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
