//! Starts a process as `vfork` does, directly inside its cgroup.
//!
//! A `fork` copies the parent's page tables, and the exec that follows frees them again.
//! `posix_spawn` avoids that, but can set neither the user nor the cgroup. So the worker and the
//! guest's agent both call `clone3`, for which the C library has no wrapper.

use std::{
    arch::asm,
    cell::Cell,
    convert::Infallible,
    os::fd::{AsRawFd, BorrowedFd},
};

use nix::{errno::Errno, unistd::Pid};

// These do not fit the type that `libc` gives them.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A process that has called exec, or has exited. Either way, the parent must reap it.
pub struct Child<E> {
    pub pid: Pid,
    /// The error that `exec` returned. The process has then exited with status 127.
    pub failure: Option<E>,
}

/// Runs `exec` in a new process, and returns once that has replaced its program or has failed.
/// The process starts with default signal handlers, and in the cgroup whose directory is given.
///
/// # Safety
///
/// `exec` runs in the parent's memory while the parent's other threads carry on. It must not
/// allocate, take a lock or panic. It must change ids by raw system calls, since the C library's
/// `setuid` and `setgid` would act on those threads too.
pub unsafe fn spawn<E>(
    cgroup: Option<BorrowedFd<'_>>,
    exec: &dyn Fn() -> Result<Infallible, E>,
) -> nix::Result<Child<E>> {
    // SAFETY: The struct holds only integers, and zero asks for nothing.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_CLEAR_SIGHAND;
    arguments.exit_signal = libc::SIGCHLD as u64;
    if let Some(dir) = cgroup {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = dir.as_raw_fd().cast_unsigned().into();
    }
    let state = ChildState { exec, failure: Cell::new(None) };
    let result: i64;
    // SAFETY: This thread sleeps until the child has called exec or exited. So the child may use
    // the stack below this frame, which is free and aligned for a call because the block is not
    // `nostack`. The child never leaves the block, and has no handlers that could run in our
    // memory.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {run_child}",
            "2:",
            run_child = sym run_child::<E>,
            inout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("rdx") &raw const state,
            out("rcx") _,
            out("r11") _,
        );
    }
    match i32::try_from(result).map_err(|_| Errno::EOVERFLOW)? {
        errno @ ..0 => Err(Errno::from_raw(-errno)),
        pid => Ok(Child { pid: Pid::from_raw(pid), failure: state.failure.into_inner() }),
    }
}

/// What the child reads and writes in the parent's memory.
struct ChildState<'a, E> {
    exec: &'a dyn Fn() -> Result<Infallible, E>,
    failure: Cell<Option<E>>,
}

extern "C" fn run_child<E>(state: &ChildState<'_, E>) -> ! {
    // SAFETY: The child has its own signal dispositions. Rust programs ignore `SIGPIPE`, and the
    // new program would inherit that.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let Err(failure) = (state.exec)();
    state.failure.set(Some(failure));
    // SAFETY: It ends this process alone, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(127) }
}
