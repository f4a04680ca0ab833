//! The cgroup that limits a VMM, on either version of cgroups.
//!
//! A VMM is also found again by its cgroup. The path is recorded before the process exists, and
//! unlike a pid it is never reused.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use procfs::ProcessCGroups;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    info::{CGROUP_ROOT, own_cgroups, stat},
    process::Process,
    spawn::CgroupTarget,
    systemd::survivor_cgroup_files,
};

const CONTROLLERS: [&str; 3] = ["pids", "memory", "cpu"];
const CPU_PERIOD_US: u64 = 100_000;
const MAX_THREADS: u64 = 256;
/// For each version of cgroups, the file that sets the CPU weight, and its default.
const WEIGHTS: [(&str, u64); 2] = [("cpu.weight", 100), ("cpu.shares", 1024)];
const BACKGROUND_DIVISOR: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    /// The VM gets a reduced CPU weight until [`Cgroup::restore_cpu_weight`].
    pub background: bool,
}

/// Where this host's VMs get their cgroups.
#[derive(Debug)]
pub enum Hierarchy {
    /// Version 2. The directory is outside the worker's own cgroup, because a service manager
    /// empties that on a restart.
    Unified(PathBuf),
    /// Version 1: the worker's own directory for each controller. Service managers track processes
    /// in another hierarchy, so VMs can stay within whatever limits the worker was given.
    Legacy([PathBuf; 3]),
}

impl Hierarchy {
    pub fn find() -> Result<Self> {
        let root = Path::new(CGROUP_ROOT);
        if let Ok(offered) = fs::read_to_string(root.join("cgroup.controllers")) {
            let lacks = |name: &&str| !offered.split_whitespace().any(|have| have == *name);
            if let Some(name) = CONTROLLERS.into_iter().find(lacks) {
                bail!("{CGROUP_ROOT} has no `{name}` controller");
            }
            return Ok(Self::Unified(root.join("coppice")));
        }
        let membership = own_cgroups()?;
        let [pids, memory, cpu] = CONTROLLERS.map(|name| {
            let own = own_path(&membership, name).map(|own| root.join(name).join(own));
            // In a container, the worker's own cgroup is often what is mounted.
            let mut candidates = own.into_iter().chain([root.join(name)]);
            let found = candidates.find(|dir| dir.join("tasks").exists());
            found.with_context(|| format!("{CGROUP_ROOT} has no `{name}` controller"))
        });
        Ok(Self::Legacy([pids?, memory?, cpu?]))
    }

    /// The cgroups whose memory limits bind all VMs together, innermost first.
    pub fn memory_ancestors(&self) -> Vec<PathBuf> {
        let (Self::Unified(parent) | Self::Legacy([_, parent, _])) = self;
        parent
            .ancestors()
            .take_while(|dir| dir.starts_with(CGROUP_ROOT))
            .map(PathBuf::from)
            .collect()
    }

    /// Makes a cgroup, after noting it in the file `record`.
    pub fn create(&self, name: &str, limits: Limits, record: &Path) -> Result<CgroupTarget> {
        // Workers that share a host must never come to own the same cgroup.
        let owner = xxh3_64(record.as_os_str().as_bytes());
        let name = format!("{name}-{owner:016x}");
        let quota = u64::from(limits.cpus) * CPU_PERIOD_US;
        let dirs = match self {
            Self::Unified(parent) => {
                delegate(parent)?;
                vec![parent.join(name)]
            }
            Self::Legacy(parents) => {
                parents.iter().map(|dir| dir.join(format!("coppice-{name}"))).collect()
            }
        };
        let lines: Vec<_> = dirs.iter().map(|dir| dir.to_string_lossy()).collect();
        fs::write(record, lines.join("\n"))?;
        for dir in &dirs {
            fs::create_dir(dir).with_context(|| format!("making the cgroup {}", dir.display()))?;
        }
        set(&dirs[0], "pids.max", MAX_THREADS)?;
        let target = if let [_, memory, cpu] = &dirs[..] {
            set(memory, "memory.limit_in_bytes", limits.memory_bytes)?;
            set(cpu, "cpu.cfs_period_us", CPU_PERIOD_US)?;
            // The kernel refuses this if the parent's quota is lower. That one then applies.
            _ = set(cpu, "cpu.cfs_quota_us", quota);
            // Moving one thread through `tasks` skips a global lock that costs milliseconds.
            let task_files =
                dirs.iter().map(|dir| File::options().write(true).open(dir.join("tasks")));
            let mut task_files = task_files.collect::<Result<Vec<_>, _>>()?;
            task_files.extend(survivor_cgroup_files()?);
            CgroupTarget::TaskFiles(task_files)
        } else {
            set(&dirs[0], "memory.max", limits.memory_bytes)?;
            set(&dirs[0], "cpu.max", format!("{quota} {CPU_PERIOD_US}"))?;
            CgroupTarget::Dir(File::open(&dirs[0])?)
        };
        if limits.background {
            Cgroup { dirs }.divide_weight(BACKGROUND_DIVISOR)?;
        }
        Ok(target)
    }
}

/// One VM's cgroup: a directory in each hierarchy.
#[derive(Clone, Debug)]
pub struct Cgroup {
    dirs: Vec<PathBuf>,
}

impl Cgroup {
    /// The file in a VM's directory that holds the paths of its cgroup.
    pub fn record_in(vm_dir: &Path) -> PathBuf {
        vm_dir.join("cgroup")
    }

    /// The cgroup noted in `record`. It need not exist any more, and nor need the record.
    pub fn recorded(record: &Path) -> Self {
        let text = fs::read_to_string(record).unwrap_or_default();
        // A power cut can truncate the record, and a partial path must never name a foreign cgroup.
        let ours = |line: &&str| line.contains("/coppice-") || line.contains("/coppice/");
        Self { dirs: text.lines().filter(ours).map(PathBuf::from).collect() }
    }

    pub fn processes(&self) -> Vec<Process> {
        let pids = || -> Vec<i32> {
            let list = self.dirs.first().map(|dir| fs::read_to_string(dir.join("cgroup.procs")));
            let list = list.and_then(Result::ok).unwrap_or_default();
            list.lines().filter_map(|pid| pid.parse().ok()).collect()
        };
        let mut found: Vec<_> = pids().into_iter().flat_map(Process::open).collect();
        // A pid may have been reused before it was opened, but not if it is still listed now.
        let still = pids();
        found.retain(|process| still.contains(&process.pid()));
        found
    }

    pub fn kill(&self) {
        self.processes().iter().for_each(Process::kill);
    }

    /// Whether the kernel has killed a process here for memory, be it over this cgroup's own limit,
    /// an ancestor's or the host's.
    pub fn was_oom_killed(&self) -> bool {
        let files = ["memory.events", "memory.oom_control"];
        let paths = self.dirs.iter().flat_map(|dir| files.map(|file| dir.join(file)));
        paths.flat_map(fs::read_to_string).any(|text| stat(&text, "oom_kill") > Some(0))
    }

    pub fn restore_cpu_weight(&self) -> Result<()> {
        self.divide_weight(1)
    }

    fn divide_weight(&self, by: u64) -> Result<()> {
        let Some(cpu) = self.dirs.last() else { return Ok(()) };
        let mut known = WEIGHTS.into_iter().filter(|(file, _)| cpu.join(file).exists());
        known.try_for_each(|(file, usual)| set(cpu, file, usual / by))
    }

    /// Kills whatever is inside, and removes the cgroup once that has gone.
    pub async fn remove(&self) -> Result<()> {
        for dir in &self.dirs {
            loop {
                for process in self.processes() {
                    process.kill();
                    process.exited().await;
                }
                match fs::remove_dir(dir) {
                    Ok(()) => break,
                    Err(error) if error.kind() == ErrorKind::NotFound => break,
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                        tokio::time::sleep(Duration::from_millis(2)).await;
                    }
                    Err(error) => bail!("removing the cgroup {}: {error}", dir.display()),
                }
            }
        }
        Ok(())
    }
}

/// Creates `dir`, and enables the controllers for its children.
fn delegate(dir: &Path) -> Result<()> {
    let enabled = fs::read_to_string(dir.join("cgroup.subtree_control")).unwrap_or_default();
    if CONTROLLERS.iter().all(|name| enabled.split_whitespace().any(|have| have == *name)) {
        return Ok(());
    }
    let enable = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
    set(Path::new(CGROUP_ROOT), "cgroup.subtree_control", &enable)?;
    fs::create_dir_all(dir)?;
    set(dir, "cgroup.subtree_control", &enable)
}

fn set(dir: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = dir.join(file);
    fs::write(&path, value.to_string()).with_context(|| format!("writing {}", path.display()))
}

/// A process's cgroup under a version 1 controller, relative to where that is mounted.
fn own_path<'a>(membership: &'a ProcessCGroups, controller: &str) -> Option<&'a str> {
    let cgroup = membership.0.iter().find(|it| it.controllers.iter().any(|it| it == controller))?;
    cgroup.pathname.strip_prefix('/')
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    #[test]
    fn a_controller_is_found_by_its_whole_name() {
        let text = "4:cpuset:/a\n3:cpu,cpuacct:/system.slice/b\n2:memory:/\n0::/c\n";
        let membership = &ProcessCGroups::from_read(text.as_bytes()).unwrap();
        assert_eq!(own_path(membership, "cpu"), Some("system.slice/b"));
        assert_eq!(own_path(membership, "memory"), Some(""));
        assert_eq!(own_path(membership, "pids"), None);
    }

    #[test]
    fn an_oom_kill_is_found_under_either_version() {
        let dir = tempfile::tempdir().unwrap();
        let cgroup = Cgroup { dirs: vec![dir.path().into()] };
        for (file, text, killed) in [
            ("memory.events", "max 9\noom 1\noom_kill 1\n", true),
            ("memory.events", "max 9\noom 1\noom_kill 0\n", false),
            ("memory.oom_control", "oom_kill_disable 1\nunder_oom 0\noom_kill 0\n", false),
            ("memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n", true),
        ] {
            fs::write(dir.path().join(file), text).unwrap();
            assert_eq!(cgroup.was_oom_killed(), killed, "{text}");
        }
    }

    #[test]
    fn a_torn_record_never_names_a_foreign_cgroup() {
        let record = tempfile::NamedTempFile::new().unwrap();
        fs::write(&record, "/sys/fs/cgroup/pids/coppice-a-1\n/sys/fs/cgroup/memory").unwrap();
        let expected = [Path::new("/sys/fs/cgroup/pids/coppice-a-1")];
        assert_eq!(Cgroup::recorded(record.path()).dirs, expected);
    }
}
