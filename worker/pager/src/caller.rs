//! Detects that the process behind a FUSE request is being killed.
//!
//! A killed process cannot exit until its requests are answered, and a request for a shared memory
//! file does not say which VM made it. Failing a request harms only the process that made it: any
//! other that waits for the same page finds it unread, and makes its own request.

use std::{fs, io, path::Path, sync::LazyLock, time::Duration};

use nix::sys::signal::Signal;

use crate::fuse::protocol::Request;

const POLL: Duration = Duration::from_millis(200);

// Flags of a task, from the kernel's `sched.h`.
const PF_EXITING: u64 = 0x4;
const PF_KTHREAD: u64 = 0x20_0000;

/// Thread ids, which are 0 for a thread outside the pager's pid namespace.
pub struct Caller {
    thread: u64,
    opener: u64,
}

#[derive(Debug, PartialEq, Eq)]
enum Thread {
    /// The thread is alive, or its state is unknown.
    Alive,
    Dying,
    Kernel,
}

impl Caller {
    pub fn of(request: &Request, handle: u64) -> Self {
        Self { thread: request.thread.into(), opener: handle }
    }

    pub async fn wait_until_dying(&self) {
        loop {
            tokio::time::sleep(POLL).await;
            let thread = match Thread::of(self.thread) {
                // KVM takes a guest's faults on kernel threads, through the VMM's file.
                Thread::Kernel => Thread::of(self.opener),
                thread => thread,
            };
            if thread == Thread::Dying {
                return;
            }
        }
    }
}

impl Thread {
    fn of(id: u64) -> Self {
        static PROC_IS_OURS: LazyLock<bool> = LazyLock::new(|| {
            fs::read_link("/proc/self")
                .is_ok_and(|us| us == Path::new(&std::process::id().to_string()))
        });
        if id == 0 || !*PROC_IS_OURS {
            return Self::Alive;
        }
        match fs::read(format!("/proc/{id}/stat")) {
            Ok(stat) => Self::parse(&String::from_utf8_lossy(&stat)).unwrap_or(Self::Alive),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::Dying,
            Err(_) => Self::Alive,
        }
    }

    fn parse(stat: &str) -> Option<Self> {
        // Numbered as in proc_pid_stat(5). The second field is a name that may hold anything.
        let (_, from_third) = stat.rsplit_once(") ")?;
        let field = |number: usize| from_third.split(' ').nth(number - 3)?.parse::<u64>().ok();
        let (flags, pending) = (field(9)?, field(31)?);
        let killed = pending >> (Signal::SIGKILL as u32 - 1) & 1 == 1;
        Some(if flags & PF_KTHREAD != 0 {
            Self::Kernel
        } else if killed || flags & PF_EXITING != 0 {
            Self::Dying
        } else {
            Self::Alive
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn thread(flags: u64, pending: u64) -> Option<Thread> {
        Thread::parse(&format!("7 (a) b) D 1 7 7 0 -1 {flags} {}{pending} 0", "0 ".repeat(21)))
    }

    #[test]
    fn only_a_kill_or_an_exit_counts_as_dying() {
        let pending = |signal: Signal| 1 << (signal as u32 - 1);
        assert_eq!(Thread::of(std::process::id().into()), Thread::Alive);
        assert_eq!(thread(0, pending(Signal::SIGUSR1)), Some(Thread::Alive));
        assert_eq!(thread(0, pending(Signal::SIGKILL)), Some(Thread::Dying));
        assert_eq!(thread(PF_EXITING, 0), Some(Thread::Dying));
        assert_eq!(thread(PF_KTHREAD, 0), Some(Thread::Kernel));
    }
}
