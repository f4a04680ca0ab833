//! Starts a process without copying the worker's memory map, which a fork would do and the exec
//! after it undo. The standard library forks as soon as a child must change its session or user.

use std::{
    arch::asm,
    convert::Infallible,
    ffi::{CString, OsStr, c_char},
    fs::File,
    io,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    process::Command,
    ptr,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use nix::{
    errno::Errno,
    sys::wait::waitpid,
    unistd::{Pid, setsid, write},
};

/// These two do not fit the type that `libc` gives them.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// How a new process enters its cgroup.
#[derive(Debug)]
pub enum CgroupTarget {
    /// `clone3` creates the process in this cgroup. Moving it there later would take a lock that
    /// costs milliseconds.
    Dir(File),
    /// The process writes `0` to each of these `tasks` or `cgroup.procs` files.
    TaskFiles(Vec<File>),
}

/// What to run. It gets an empty environment.
#[derive(Debug)]
pub struct Program {
    /// The program's path, and then its arguments.
    argv: Vec<CString>,
    input: File,
    /// The uid to run as, which is also the only gid. With `None` the program stays root.
    pub user: Option<u32>,
}

impl Program {
    /// Uses only the program and the arguments of `command`.
    pub fn new(command: &Command, input: File) -> io::Result<Self> {
        let argv = [command.get_program()].into_iter().chain(command.get_args());
        let argv = argv.map(OsStr::as_bytes).map(CString::new).collect::<Result<_, _>>()?;
        Ok(Self { argv, input, user: None })
    }

    pub fn path(&self) -> impl std::fmt::Display {
        self.argv[0].to_string_lossy()
    }

    /// Starts it in a session of its own, and in the calling thread's namespaces.
    pub fn spawn(&self, cgroup: &CgroupTarget, output: &File) -> io::Result<Pid> {
        let argv = self.argv.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
        let child = Child { program: self, argv, cgroup, output, failure: AtomicI32::new(0) };
        let pid = child.start()?;
        match child.failure.into_inner() {
            0 => Ok(pid),
            errno => {
                waitpid(pid, None)?;
                Err(io::Error::from_raw_os_error(errno))
            }
        }
    }
}

/// Fails unless this process may start others as [`Program::spawn`] does.
pub fn check_kernel() -> io::Result<()> {
    // A kernel that supports every flag fails this with `EBADF`, because `/` is not a cgroup.
    let (root, null) = (File::open("/")?, File::open("/dev/null")?);
    let program = Program::new(&Command::new("/dev/null"), null.try_clone()?)?;
    match program.spawn(&CgroupTarget::Dir(root), &null) {
        Err(error) if error.raw_os_error() != Some(libc::EBADF) => Err(error),
        _ => Ok(()),
    }
}

/// The new process until its exec, for which time it runs in the worker's memory.
struct Child<'a> {
    program: &'a Program,
    argv: Vec<*const c_char>,
    cgroup: &'a CgroupTarget,
    output: &'a File,
    failure: AtomicI32,
}

impl Child<'_> {
    /// Returns once the child has called exec, or has exited.
    fn start(&self) -> io::Result<Pid> {
        // SAFETY: It is all integers, and zero asks for nothing.
        let mut request: libc::clone_args = unsafe { std::mem::zeroed() };
        request.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_CLEAR_SIGHAND;
        request.exit_signal = libc::SIGCHLD as u64;
        if let CgroupTarget::Dir(dir) = self.cgroup {
            request.flags |= CLONE_INTO_CGROUP;
            request.cgroup = dir.as_raw_fd().cast_unsigned().into();
        }
        let outcome: i64;
        // SAFETY: This thread sleeps until the child has left our memory. The child has none of
        // our signal handlers, and never comes back from `run`, so it uses only the stack below
        // this frame. The C library has no wrapper for this call.
        unsafe {
            asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, rdx",
                "call {run}",
                "2:",
                run = sym Self::run,
                inout("rax") libc::SYS_clone3 => outcome,
                in("rdi") &raw const request,
                in("rsi") size_of_val(&request),
                in("rdx") self,
                out("rcx") _,
                out("r11") _,
            );
        }
        match i32::try_from(outcome).map_err(io::Error::other)? {
            errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
            pid => Ok(Pid::from_raw(pid)),
        }
    }

    extern "C" fn run(&self) -> ! {
        let Err(errno) = self.exec();
        self.failure.store(errno as i32, Relaxed);
        // SAFETY: It ends this process alone, and runs none of the worker's exit handlers.
        unsafe { libc::_exit(127) }
    }

    /// The worker's other threads run on, so this must not allocate, take a lock or panic.
    fn exec(&self) -> nix::Result<Infallible> {
        setsid()?;
        if let CgroupTarget::TaskFiles(task_files) = self.cgroup {
            task_files.iter().try_for_each(|list| write(list, b"0").map(drop))?;
        }
        // SAFETY: The descriptors are open, and both lists end in a null pointer. The ids are set
        // by bare system calls, since the C library would set them for the worker's threads too.
        unsafe {
            for (file, stream) in [(&self.program.input, 0), (self.output, 1), (self.output, 2)] {
                Errno::result(libc::dup2(file.as_raw_fd(), stream))?;
            }
            // Changing the uid also marks the shared memory as not dumpable, which keeps that user
            // from reading the worker's memory.
            if let Some(id) = self.program.user {
                Errno::result(libc::syscall(libc::SYS_setgroups, 0, ptr::null::<u32>()))?;
                Errno::result(libc::syscall(libc::SYS_setresgid, id, id, id))?;
                Errno::result(libc::syscall(libc::SYS_setresuid, id, id, id))?;
            }
            // Rust programs ignore `SIGPIPE`, and an exec would inherit that.
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(self.argv[0], self.argv.as_ptr(), [ptr::null()].as_ptr());
        }
        Err(Errno::last())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use nix::{sys::wait::WaitStatus, unistd::getuid};

    use super::*;

    fn program(path: &str, arguments: &[&str]) -> Program {
        Program::new(Command::new(path).args(arguments), File::open("/dev/null").unwrap()).unwrap()
    }

    #[test]
    fn a_child_has_its_own_session_and_user_and_nothing_of_ours() {
        let [output, list] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let mut cat = program("/bin/cat", &["/proc/self/environ", "/proc/self/status"]);
        cat.user = Some(70_000);
        let pid =
            cat.spawn(&CgroupTarget::TaskFiles(vec![list.reopen().unwrap()]), output.as_file());
        let pid = pid.unwrap();

        assert_eq!(waitpid(pid, None).unwrap(), WaitStatus::Exited(pid, 0));
        let status = fs::read_to_string(output).unwrap();
        let field = |name| status.lines().find_map(|it| it.strip_prefix(name)).unwrap().trim();
        assert!(status.starts_with("Name:"), "it had an environment: {status}");
        assert_eq!([field("Uid:"), field("Gid:")], ["70000\t70000\t70000\t70000"; 2]);
        assert_eq!([field("Groups:"), field("CapEff:")], ["", "0000000000000000"]);
        assert_eq!(field("NSsid:"), pid.to_string());
        assert_eq!(
            u64::from_str_radix(field("SigIgn:"), 16).unwrap() >> (libc::SIGPIPE - 1) & 1,
            0
        );
        assert_eq!(fs::read(list).unwrap(), b"0");
        assert!(getuid().is_root(), "the parent changed its user too");
    }

    #[test]
    fn a_child_that_fails_a_step_runs_nothing_and_says_why() {
        let output = tempfile::tempfile().unwrap();
        let failure = |path, cgroup| program(path, &["ran"]).spawn(&cgroup, &output).unwrap_err();
        let full = File::options().write(true).open("/dev/full").unwrap();
        for (error, right) in [
            (failure("/no/such/program", CgroupTarget::TaskFiles(Vec::new())), libc::ENOENT),
            (failure("/bin/echo", CgroupTarget::TaskFiles(vec![full])), libc::ENOSPC),
            (failure("/bin/echo", CgroupTarget::Dir(File::open("/").unwrap())), libc::EBADF),
        ] {
            assert_eq!(error.raw_os_error(), Some(right));
        }
        assert_eq!(output.metadata().unwrap().len(), 0);
    }
}
