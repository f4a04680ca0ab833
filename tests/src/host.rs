//! Inspects the product from the host: processes, cgroups, mounts and files.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// A process, told from a later one with the same pid by when it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pid: u32,
    started: u64,
}

impl Process {
    /// `None` once it has exited, even if nobody has reaped it.
    pub fn find(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let (state, threads, started) = (fields.first()?, fields.get(17)?, fields.get(19)?);
        let exited = *state == "Z" && *threads == "1";
        (!exited).then_some(Self { pid, started: started.parse().ok()? })
    }

    pub fn all() -> Vec<Self> {
        let pid = |path: &PathBuf| path.file_name()?.to_str()?.parse().ok();
        entries(Path::new("/proc")).iter().filter_map(pid).filter_map(Self::find).collect()
    }

    pub fn id(self) -> u32 {
        self.pid
    }

    pub fn is_alive(self) -> bool {
        Self::find(self.pid) == Some(self)
    }

    pub fn signal(self, signal: Signal) {
        if self.is_alive() {
            // It may end by itself meanwhile.
            _ = kill(Pid::from_raw(self.pid.cast_signed()), signal);
        }
    }

    /// A path in its directory of `/proc`.
    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// Its command line, beginning with the program's name.
    pub fn arguments(self) -> Vec<String> {
        let line = fs::read_to_string(self.path("cmdline")).unwrap_or_default();
        line.split_terminator('\0').map(str::to_owned).collect()
    }

    /// The value that follows `flag` on its command line.
    pub fn argument(self, flag: &str) -> Option<String> {
        self.arguments().into_iter().skip_while(|word| word != flag).nth(1)
    }

    /// Resident memory of its own, which leaves out the files that it maps.
    pub fn private_bytes(self) -> Result<u64> {
        let kib = status_field(&self.path("status"), "RssAnon")?;
        Ok(kib.parse::<u64>()? << 10)
    }
}

/// The first word of a field in a `status` file of `/proc`.
pub fn status_field(file: &Path, name: &str) -> Result<String> {
    let status = fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let word = value.and_then(|value| value.split_whitespace().next());
    Ok(word.with_context(|| format!("{} has no {name}", file.display()))?.to_owned())
}

/// A VM's directory on the worker, and the cgroups that it recorded when it was looked at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vm {
    pub dir: PathBuf,
    pub cgroups: Vec<PathBuf>,
}

impl Vm {
    pub(crate) fn at(dir: PathBuf) -> Self {
        let record = fs::read_to_string(dir.join("cgroup")).unwrap_or_default();
        // Whatever is in these may get killed, so a torn line must not name another's cgroup.
        let own = fs::read_link(&dir).unwrap_or_else(|_| dir.clone());
        let name = own.file_name().unwrap_or_default().to_string_lossy();
        let cgroups = record.lines().filter(|line| line.contains(&*name)).map(PathBuf::from);
        Self { cgroups: cgroups.collect(), dir }
    }

    pub fn belongs_to(&self, sandbox: &str) -> bool {
        let name = self.dir.file_name().unwrap_or_default().to_string_lossy();
        name.split_once('-').is_some_and(|(id, _)| id == sandbox)
    }

    pub fn processes(&self) -> Vec<Process> {
        let list = self.cgroups.first().map(|dir| fs::read_to_string(dir.join("cgroup.procs")));
        let list = list.and_then(Result::ok).unwrap_or_default();
        list.lines().filter_map(|pid| Process::find(pid.parse().ok()?)).collect()
    }

    pub fn vmm(&self) -> Result<Process> {
        self.processes().pop().with_context(|| format!("{} has no VMM", self.dir.display()))
    }

    /// The content of the first of these control files that one of its cgroups has.
    pub fn limit(&self, names: &[&str]) -> Result<String> {
        let files = self.cgroups.iter().flat_map(|dir| names.iter().map(|name| dir.join(name)));
        let value = files.filter_map(|file| fs::read_to_string(file).ok()).next();
        Ok(value.with_context(|| format!("no cgroup has any of {names:?}"))?.trim().to_owned())
    }

    /// Those of its directory and cgroups that still exist.
    pub fn remains(&self) -> Vec<&PathBuf> {
        self.cgroups.iter().chain([&self.dir]).filter(|dir| dir.exists()).collect()
    }
}

/// What a directory holds, or nothing if it is missing.
pub fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The regular files at or below `path`.
pub fn files_under(path: &Path) -> Vec<PathBuf> {
    match path.symlink_metadata() {
        Ok(it) if it.is_dir() => entries(path).iter().flat_map(|path| files_under(path)).collect(),
        Ok(it) if it.is_file() => vec![path.to_owned()],
        _ => Vec::new(),
    }
}

/// The disk space that the files at or below `path` take.
pub fn bytes_under(path: &Path) -> u64 {
    files_under(path).iter().flat_map(fs::metadata).map(|file| file.blocks() * 512).sum()
}

pub(crate) fn mounts_under(dir: &Path) -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let points = table.lines().filter_map(|line| line.split(' ').nth(1)).map(PathBuf::from);
    points.filter(|point| point.starts_with(dir)).collect()
}

pub(crate) fn tail(log: &Path, lines: usize) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let all: Vec<_> = text.lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
