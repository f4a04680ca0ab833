//! Boots the guest, from the kernel's first process to a machine that can run commands.

mod mounts;
mod network;

use std::{
    fs::{self, File},
    io::{Write, stderr},
    path::Path,
};

use anyhow::{Context, Result};
use coppice_proto::agent::{INITRD_RUNTIME_DIR, MODULE_LIST};
pub use mounts::{RUNTIME_DIR, bind, unmount_run};
pub use network::{Listeners, connect, write_resolver_files};
use nix::{
    errno::Errno,
    kmod::{ModuleInitFlags, finit_module},
    sys::{
        reboot::{RebootMode, reboot},
        resource::{RLIM_INFINITY, Resource, setrlimit},
        termios::tcdrain,
    },
};

use crate::modules;

const SYSCTLS: [(&str, &str); 4] = [
    // As in a container, any user may listen on any port and may send pings.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // Free pages on a CPU's own list are never reported to the host. By default those lists may
    // grow to an eighth of the memory.
    ("vm/percpu_pagelist_high_fraction", "1024"),
    // Compaction in the background wakes an idle guest twice a second, and turns the pages that it
    // moves from shared into private ones.
    ("vm/compaction_proactiveness", "0"),
];

/// Leaves the initrd for the root disk, with everything mounted that programs expect.
pub fn boot() -> Result<()> {
    load_modules()?;
    let runtime_dir = fs::create_dir_all(INITRD_RUNTIME_DIR)
        .and_then(|()| File::open(INITRD_RUNTIME_DIR))
        .context("cannot open the agent's directory")?;
    modules::link_helper().context("cannot make the kernel's module loader")?;
    mounts::enter_root_disk()?;
    let defaults = crate::defaults::load().context("cannot read the template's defaults");
    let is_from_an_image = defaults.inspect_err(warn).unwrap_or(false);
    mounts::mount_system(&runtime_dir)?;
    if is_from_an_image {
        unmount_run()?;
    }
    modules::enable().context("cannot let the kernel load modules")?;
    for (name, value) in SYSCTLS {
        fs::write(Path::new("/proc/sys").join(name), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    // The commands' cgroups limit their processes, whichever users they run as.
    setrlimit(Resource::RLIMIT_NPROC, RLIM_INFINITY, RLIM_INFINITY)
        .context("cannot lift the limit on a user's processes")?;
    // Commands inherit this. The kernel's 1024 is too few for them, and for the agent.
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 16, 1 << 20).context("cannot raise the file limit")
}

/// Ends the VM with the cause as the console's last line, which a kernel panic would bury.
pub fn fail(error: &anyhow::Error) -> ! {
    warn(error);
    let _ = tcdrain(stderr());
    nix::unistd::sync();
    // A reset ends a VMM, where powering off leaves Firecracker running.
    let _ = reboot(RebootMode::RB_AUTOBOOT);
    std::process::exit(1)
}

pub fn warn(error: &anyhow::Error) {
    let _ = writeln!(stderr(), "coppice-guest: {error:#}");
}

fn load_modules() -> Result<()> {
    let list =
        fs::read_to_string(MODULE_LIST).with_context(|| format!("cannot read {MODULE_LIST}"))?;
    for path in list.lines().filter(|line| !line.is_empty()) {
        let module = File::open(path).with_context(|| format!("cannot open {path}"))?;
        match finit_module(&module, c"", ModuleInitFlags::empty()) {
            // A module for a CPU feature refuses to load where the feature is missing.
            Ok(()) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(errno) => return Err(errno).with_context(|| format!("cannot load {path}")),
        }
    }
    // The initrd's files would stay in memory, and so in every snapshot.
    let dir = Path::new(MODULE_LIST).parent().context("the module list is in no folder")?;
    fs::remove_dir_all(dir).context("cannot free the modules")
}
