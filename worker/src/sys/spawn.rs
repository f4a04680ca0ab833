//! Starts a VMM or a daemon: in its cgroup, in a session of its own, and as its own user.

use std::{
    convert::Infallible,
    ffi::{CString, OsStr, c_char},
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::ffi::OsStrExt,
    },
    process::Command,
    ptr,
};

use nix::{
    errno::Errno,
    sys::wait::waitpid,
    unistd::{Pid, setsid, write},
};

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
        let argv = self.argv.iter().map(|word| word.as_ptr()).chain([ptr::null()]);
        let argv: Vec<_> = argv.collect();
        let dir = match cgroup {
            CgroupTarget::Dir(dir) => Some(dir.as_fd()),
            CgroupTarget::TaskFiles(_) => None,
        };
        // SAFETY: `exec` makes only system calls.
        let child = unsafe { coppice_vfork::spawn(dir, &|| self.exec(&argv, cgroup, output)) }?;
        if let Some(errno) = child.failure {
            waitpid(child.pid, None)?;
            return Err(errno.into());
        }
        Ok(child.pid)
    }

    /// Runs in the new process, but in the worker's memory. It must not allocate, lock or panic.
    fn exec(
        &self,
        argv: &[*const c_char],
        cgroup: &CgroupTarget,
        output: &File,
    ) -> nix::Result<Infallible> {
        setsid()?;
        if let CgroupTarget::TaskFiles(task_files) = cgroup {
            task_files.iter().try_for_each(|list| write(list, b"0").map(drop))?;
        }
        // SAFETY: The descriptors are open, and both lists end in a null pointer.
        unsafe {
            for (file, stream) in [(&self.input, 0), (output, 1), (output, 2)] {
                Errno::result(libc::dup2(file.as_raw_fd(), stream))?;
            }
            // Changing the uid also marks the shared memory as not dumpable, which keeps that user
            // from reading the worker's memory.
            if let Some(id) = self.user {
                Errno::result(libc::syscall(libc::SYS_setgroups, 0, ptr::null::<u32>()))?;
                Errno::result(libc::syscall(libc::SYS_setresgid, id, id, id))?;
                Errno::result(libc::syscall(libc::SYS_setresuid, id, id, id))?;
            }
            libc::execve(argv[0], argv.as_ptr(), [ptr::null()].as_ptr());
        }
        Err(Errno::last())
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
