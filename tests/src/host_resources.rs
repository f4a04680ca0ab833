//! The VMs, daemons, cgroups and mounts that one worker has created on the host, which can outlive
//! its process.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    mount::{MntFlags, umount2},
    sys::signal::Signal,
};
use parking_lot::Mutex;

use crate::{
    Settings,
    host::{self, Process, Vm},
    scaled_timeout, until,
};

const DAEMONS: [&str; 4] = ["pager", "egress", "fence", "volumes"];
const PAGER_SERVER: &str = "coppice-pager-server";

/// Dropping it removes whatever is left by force.
pub struct HostResources {
    dir: PathBuf,
    /// Every VM and daemon ever seen, as their records may go while they stay.
    seen_vms: Mutex<Vec<Vm>>,
    seen_daemons: Mutex<Vec<Process>>,
    /// Its sockets and the pager's mount, which are outside the data directory.
    runtime_dirs: Mutex<Vec<PathBuf>>,
}

impl HostResources {
    pub fn new(dir: PathBuf) -> Self {
        let (seen_vms, seen_daemons, runtime_dirs) = Default::default();
        Self { dir, seen_vms, seen_daemons, runtime_dirs }
    }

    pub fn vms(&self) -> Vec<Vm> {
        let mut folders = host::entries(&self.dir.join("vms"));
        // A VM that a sandbox took from a pool is there twice, the second time as a link.
        let taken: Vec<_> = folders.iter().flat_map(fs::read_link).collect();
        folders.retain(|it| !taken.iter().any(|pooled| pooled.file_name() == it.file_name()));
        folders.into_iter().map(Vm::at).collect()
    }

    pub fn daemon(&self, name: &str) -> Result<Process> {
        let pid = fs::read_to_string(self.dir.join(format!("{name}.pid")))?.trim().parse()?;
        // The file outlives a killed daemon, whose pid may be another's by now.
        let Settings { binary, released_binary, .. } = Settings::get();
        let builds =
            Vec::from_iter(released_binary.iter().chain([binary]).flat_map(fs::canonicalize));
        let is_ours =
            |it: &Process| fs::read_link(it.path("exe")).is_ok_and(|exe| builds.contains(&exe));
        let seen = |it: &Process| self.seen_daemons.lock().contains(it);
        let found = Process::find(pid).filter(|it| seen(it) || is_ours(it));
        found.with_context(|| format!("`coppice {name}` is not running"))
    }

    /// The process that serves the pager's files. `daemon("pager")` is only its holder.
    pub fn pager_server(&self) -> Result<Process> {
        self.pager_process(true).context("the pager has no server")
    }

    /// The pager's holder, also if it has been replaced since the worker recorded its pid.
    pub fn pager_holder(&self) -> Result<Process> {
        self.pager_process(false).context("the pager has no holder")
    }

    fn pager_process(&self, server: bool) -> Option<Process> {
        self.record_seen();
        let is_server = |it: &Process| it.arguments().first().is_some_and(|it| it == PAGER_SERVER);
        self.pager_processes().into_iter().find(|it| is_server(it) == server)
    }

    /// Each of the pager's processes starts the other, so no pid file names them all.
    fn pager_processes(&self) -> Vec<Process> {
        let dirs = self.runtime_dirs.lock();
        let is_ours = |process: &Process| {
            process.arguments().get(1).is_some_and(|role| role == "pager")
                && process.argument("--runtime-dir").is_some_and(|dir| dirs.contains(&dir.into()))
        };
        Process::all().into_iter().filter(is_ours).collect()
    }

    pub fn record_seen(&self) {
        add_new(&self.seen_vms, self.vms());
        for daemon in DAEMONS.iter().flat_map(|name| self.daemon(name)) {
            add_new(&self.seen_daemons, [daemon]);
            add_new(&self.runtime_dirs, daemon.argument("--runtime-dir").map(PathBuf::from));
        }
    }

    /// Waits until no VM that the sandbox ever had here has a directory or a cgroup.
    pub(crate) async fn wait_released(&self, sandbox: &str) -> Result<()> {
        let remains = || -> Vec<PathBuf> {
            self.record_seen();
            let vms = self.seen_vms.lock();
            vms.iter().filter(|vm| vm.belongs_to(sandbox)).flat_map(Vm::remains).cloned().collect()
        };
        let gone = until("a VM to be cleared away", async || Ok(remains().is_empty())).await;
        gone.with_context(|| format!("left behind: {:?}", remains()))
    }

    pub async fn check_for_leaks(&self) -> Result<()> {
        let clean = until("the host to be clean", async || Ok(self.leaks().is_empty())).await;
        clean.with_context(|| format!("the worker left behind: {}", self.leaks().join(", ")))
    }

    /// Ends all that a power cut would end. The data directory stays.
    pub(crate) fn cut_power(&self) {
        let deadline = Instant::now() + scaled_timeout(10);
        loop {
            let survivors = self.survivors();
            if survivors.is_empty() || Instant::now() > deadline {
                break;
            }
            // They are stopped first, or one of the pager's processes would replace the other.
            for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
                survivors.iter().for_each(|process| process.signal(signal));
            }
            // A killed pager cannot exit while it waits for its own mount.
            for point in self.runtime_dirs.lock().iter().flat_map(|dir| host::mounts_under(dir)) {
                _ = umount2(&point, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
            }
            thread::sleep(Duration::from_millis(20));
        }
        for point in self.mounts().iter().rev() {
            _ = umount2(point, MntFlags::MNT_DETACH);
        }
        for cgroup in self.seen_vms.lock().iter().flat_map(|vm| &vm.cgroups) {
            _ = fs::remove_dir(cgroup);
        }
        for dir in self.runtime_dirs.lock().iter() {
            _ = fs::remove_dir_all(dir);
        }
    }

    fn mounts(&self) -> Vec<PathBuf> {
        let dirs = self.runtime_dirs.lock();
        dirs.iter().chain([&self.dir]).flat_map(|dir| host::mounts_under(dir)).collect()
    }

    fn survivors(&self) -> Vec<Process> {
        self.record_seen();
        let mut all: Vec<_> = self.seen_vms.lock().iter().flat_map(Vm::processes).collect();
        all.extend(self.seen_daemons.lock().iter().filter(|daemon| daemon.is_alive()));
        all.extend(self.pager_processes());
        all
    }

    fn leaks(&self) -> Vec<String> {
        let mut leaks: Vec<_> = self.survivors().iter().map(|it| format!("{it:?}")).collect();
        leaks.extend(self.mounts().iter().map(|point| format!("the mount {}", point.display())));
        let runtime_dirs = self.runtime_dirs.lock();
        leaks.extend(
            runtime_dirs.iter().filter(|it| it.exists()).map(|it| it.display().to_string()),
        );
        let vms = self.seen_vms.lock();
        leaks.extend(vms.iter().flat_map(Vm::remains).map(|dir| dir.display().to_string()));
        leaks
    }
}

impl Drop for HostResources {
    fn drop(&mut self) {
        self.cut_power();
    }
}

fn add_new<T: PartialEq>(seen: &Mutex<Vec<T>>, found: impl IntoIterator<Item = T>) {
    let mut seen = seen.lock();
    for item in found {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
}
