//! Moves a process out of the worker's systemd service or login session. systemd signals every
//! process in one of those at once, so the pager would die before the worker could save any
//! sandbox.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result};
use procfs::ProcessCGroups;

use super::info::{CGROUP_ROOT, own_cgroups};

/// All the workers of a host share this cgroup. It has no limits.
const SURVIVOR_CGROUP: &str = "coppice-outliving";

/// Opens the files to which a process writes `0` to leave the worker's unit. There are none unless
/// the worker runs in a service or a login session.
pub fn survivor_cgroup_files() -> Result<Vec<File>> {
    let membership = own_cgroups()?;
    let hierarchies = unit_mounts(&membership).map(|mount| Path::new(CGROUP_ROOT).join(mount));
    let open = |hierarchy: &Path| {
        let dir = hierarchy.join(SURVIVOR_CGROUP);
        let made = fs::create_dir_all(&dir);
        made.and_then(|()| File::options().write(true).open(dir.join("cgroup.procs")))
            .with_context(|| format!("making the cgroup {}", dir.display()))
    };
    hierarchies.filter(|it| it.join("cgroup.procs").exists()).map(|it| open(&it)).collect()
}

/// Where the hierarchies in which this process belongs to such a unit may be mounted. A container's
/// scope is not one: nothing should leave that.
fn unit_mounts(membership: &ProcessCGroups) -> impl Iterator<Item = &'static str> {
    let is_unit = |path: &str| path.ends_with(".service") || path.starts_with("/user.slice/");
    membership.0.iter().filter(move |it| is_unit(&it.pathname)).flat_map(|cgroup| {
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
    fn only_hierarchies_that_track_a_service_or_a_session_are_left() {
        let found = |text: &str| {
            Vec::from_iter(unit_mounts(&ProcessCGroups::from_read(text.as_bytes()).unwrap()))
        };
        assert_eq!(found("0::/system.slice/coppice-worker.service\n"), ["", "unified"]);
        assert_eq!(found("4:memory:/a.service\n1:name=systemd:/a.service\n0::/\n"), ["systemd"]);
        assert_eq!(found("0::/user.slice/session-1.scope\n"), ["", "unified"]);
        assert_eq!(found("0::/system.slice/docker-1f.scope\n"), [""; 0]);
    }
}
