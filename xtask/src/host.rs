//! What this machine has.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use crate::workspace;

#[derive(Clone, Copy, PartialEq)]
pub enum Vmm {
    Firecracker,
    Qemu,
}

impl Vmm {
    /// Some hosts have a `/dev/kvm` that guests die on, so the processor must agree.
    pub fn best() -> Self {
        let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let extended = cpu.split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag));
        if extended && Path::new("/dev/kvm").exists() { Self::Firecracker } else { Self::Qemu }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        }
    }
}

/// Where programs that we install for Coppice to run are put.
pub fn installed_programs() -> PathBuf {
    workspace::target().join("tools/bin")
}

/// The user's `PATH`, then root's usual folders, then ours.
pub fn path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin:");
    path.push(installed_programs());
    path
}

pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&path()).map(|dir| dir.join(program)).find(|path| path.is_file())
}
