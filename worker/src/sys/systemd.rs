//! Gets a process out of the worker's service, all of whose processes are killed at its restart.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result};
use procfs::ProcessCGroups;

use super::info::{CGROUP_ROOT, own_cgroups};

/// Shared by all workers of a host, and without limits.
const REFUGE: &str = "coppice-outliving";

/// The files that a process writes `0` to in order to leave. None if the worker is no service.
pub fn refuge() -> Result<Vec<File>> {
    let membership = own_cgroups()?;
    let hierarchies = tracking(&membership).map(|mount| Path::new(CGROUP_ROOT).join(mount));
    let open = |hierarchy: &Path| {
        let dir = hierarchy.join(REFUGE);
        let made = fs::create_dir_all(&dir);
        made.and_then(|()| File::options().write(true).open(dir.join("cgroup.procs")))
            .with_context(|| format!("making the cgroup {}", dir.display()))
    };
    hierarchies.filter(|it| it.join("cgroup.procs").exists()).map(|it| open(&it)).collect()
}

/// Where the hierarchies in which this process belongs to a service may be mounted.
fn tracking(membership: &ProcessCGroups) -> impl Iterator<Item = &'static str> {
    membership.0.iter().filter(|it| it.pathname.ends_with(".service")).flat_map(|cgroup| {
        let mounts: &[&str] = match &cgroup.controllers[..] {
            [] => &["", "unified"],
            [name] if name == "name=systemd" => &["systemd"],
            _ => &[],
        };
        mounts.iter().copied()
    })
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    #[test]
    fn only_a_service_is_left_and_none_of_its_limits() {
        let found = |text: &str| {
            Vec::from_iter(tracking(&ProcessCGroups::from_read(text.as_bytes()).unwrap()))
        };
        assert_eq!(found("0::/system.slice/coppice-worker.service\n"), ["", "unified"]);
        assert_eq!(found("4:memory:/a.service\n1:name=systemd:/a.service\n0::/\n"), ["systemd"]);
        assert_eq!(found("0::/user.slice/session-1.scope\n"), [""; 0]);
    }
}
