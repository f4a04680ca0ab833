//! The kernel settings that a host needs before it runs hostile guests in production.
//!
//! A worker starts without them, so each is only a warning of `coppice doctor`. The playbooks apply
//! them, and `docs/hosts.md` gives the reasons.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::sys::info;

const MIN_TIMER_PERIOD_US: u64 = 500;
/// At this level and below, the kernel's routine messages do not reach the console.
const QUIET_LOG_LEVEL: u64 = 4;
const MIN_MAP_COUNT: u64 = 1 << 20;

const VULNERABILITIES: &str = "sys/devices/system/cpu/vulnerabilities";

/// One setting of the host.
#[derive(Debug)]
pub struct HostCheck {
    pub name: &'static str,
    pub finding: String,
    /// What to do, unless the setting is right.
    pub remedy: Option<&'static str>,
}

impl HostCheck {
    fn ok(name: &'static str, finding: impl Into<String>) -> Self {
        Self { name, finding: finding.into(), remedy: None }
    }

    fn warn(name: &'static str, finding: impl Into<String>, remedy: &'static str) -> Self {
        Self { name, finding: finding.into(), remedy: Some(remedy) }
    }

    fn unless(is_right: bool, name: &'static str, finding: String, remedy: &'static str) -> Self {
        Self { name, finding, remedy: (!is_right).then_some(remedy) }
    }
}

/// Examines the host whose filesystem is at `root`. The jailer trusts what is at `trusted`, which
/// are absolute paths without links.
pub(crate) fn advise(root: &Path, trusted: &[PathBuf]) -> Vec<HostCheck> {
    let host = Settings(root);
    vec![
        host.swap(),
        host.ksm(),
        host.smt(),
        host.mitigations(),
        host.ecc(),
        host.timer_period(),
        host.cgroup_lock(),
        host.console(),
        host.map_count(),
        host.trusted_paths(trusted),
    ]
}

struct Settings<'a>(&'a Path);

impl Settings<'_> {
    /// A file that cannot be read counts as empty, since a kernel lacks the files of the features
    /// that it was built without.
    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.join(path)).unwrap_or_default().trim().to_owned()
    }

    fn number(&self, path: &str) -> Option<u64> {
        self.read(path).split_whitespace().next()?.parse().ok()
    }

    fn swap(&self) -> HostCheck {
        let table = self.read("proc/swaps");
        let areas = table.lines().skip(1).filter_map(|line| line.split_whitespace().next());
        let on_disk = Vec::from_iter(areas.filter(|area| !area.starts_with("/dev/zram")));
        if on_disk.is_empty() {
            return HostCheck::ok("swap", "none on disk");
        }
        let finding = format!("guests' memory can be written to {}", on_disk.join(", "));
        HostCheck::warn("swap", finding, "swapoff -a, and take it out of /etc/fstab; or encrypt it")
    }

    fn ksm(&self) -> HostCheck {
        if self.number("sys/kernel/mm/ksm/run") != Some(1) {
            return HostCheck::ok("ksm", "off");
        }
        let finding = "pages are merged, so timing can reveal what another process holds";
        HostCheck::warn("ksm", finding, "echo 0 > /sys/kernel/mm/ksm/run")
    }

    fn smt(&self) -> HostCheck {
        if self.number("sys/devices/system/cpu/smt/active") != Some(1) {
            return HostCheck::ok("smt", "off");
        }
        let finding = "on, so two tenants can run on one core at once";
        HostCheck::warn("smt", finding, "echo off > /sys/devices/system/cpu/smt/control")
    }

    fn mitigations(&self) -> HostCheck {
        let files = fs::read_dir(self.0.join(VULNERABILITIES)).into_iter().flatten().flatten();
        let mut names = Vec::from_iter(files.filter_map(|it| it.file_name().into_string().ok()));
        let remedy = "update the kernel and the microcode, and boot without mitigations=off";
        if names.is_empty() {
            return HostCheck::warn("mitigations", "the kernel reports on none", remedy);
        }
        // "SMT vulnerable" has a small letter, and is left to the check of SMT.
        names.retain(|name| self.read(&format!("{VULNERABILITIES}/{name}")).contains("Vulnerable"));
        names.sort();
        if names.is_empty() {
            return HostCheck::ok("mitigations", "the kernel knows of no open CPU vulnerability");
        }
        HostCheck::warn("mitigations", format!("vulnerable to {}", names.join(", ")), remedy)
    }

    fn ecc(&self) -> HostCheck {
        if self.0.join("sys/devices/system/edac/mc/mc0").exists() {
            return HostCheck::ok("ecc", "the kernel monitors error-correcting memory");
        }
        let remedy = "against Rowhammer, confirm that the memory has ECC and target row refresh";
        HostCheck::warn("ecc", "the kernel sees no error-correcting memory", remedy)
    }

    fn timer_period(&self) -> HostCheck {
        let Some(period) = self.number("sys/module/kvm/parameters/min_timer_period_us") else {
            return HostCheck::warn(
                "kvm timers",
                "KVM is not loaded",
                "modprobe kvm_intel or kvm_amd",
            );
        };
        HostCheck::unless(
            period >= MIN_TIMER_PERIOD_US,
            "kvm timers",
            format!("a guest's periodic timer can fire every {period} µs"),
            "echo 500 > /sys/module/kvm/parameters/min_timer_period_us",
        )
    }

    /// KVM moves a thread into the cgroup of each new VM. Linux 6.0 made such a move slow, and 6.13
    /// no longer needs it.
    fn cgroup_lock(&self) -> HostCheck {
        const NAME: &str = "cgroup lock";
        let series = info::series(&self.read("proc/sys/kernel/osrelease"));
        let minor = series.strip_prefix("6.").and_then(|minor| minor.parse::<u32>().ok());
        let mounts = self.read("proc/mounts");
        let mut cgroups = mounts.lines().filter(|line| line.contains(info::CGROUP_ROOT));
        if minor.is_none_or(|minor| minor >= 13) {
            return HostCheck::ok(NAME, format!("Linux {series} is not affected"));
        } else if self.read("sys/module/kvm/parameters/nx_huge_pages") == "never" {
            return HostCheck::ok(NAME, "avoided by nx_huge_pages=never");
        } else if cgroups.any(|line| line.contains("favordynmods")) {
            return HostCheck::ok(NAME, "made quick by favordynmods");
        }
        // On any other CPU, that parameter would turn off a mitigation that the host needs.
        let remedy = if self.read(&format!("{VULNERABILITIES}/itlb_multihit")) == "Not affected" {
            "while no VM runs, echo never > /sys/module/kvm/parameters/nx_huge_pages"
        } else if self.0.join("sys/fs/cgroup/cgroup.controllers").exists() {
            "mount -o remount,favordynmods /sys/fs/cgroup"
        } else {
            "boot with cgroup_favordynmods=true"
        };
        HostCheck::warn(NAME, format!("on Linux {series}, each new VM can wait for it"), remedy)
    }

    fn console(&self) -> HostCheck {
        let level = self.number("proc/sys/kernel/printk").unwrap_or_default();
        let finding = format!("the kernel's log level for it is {level}");
        let remedy = "dmesg --console-level 1, or each new VM waits for messages about its taps";
        HostCheck::unless(level <= QUIET_LOG_LEVEL, "console", finding, remedy)
    }

    fn map_count(&self) -> HostCheck {
        let count = self.number("proc/sys/vm/max_map_count").unwrap_or_default();
        let finding = format!("a VMM may have {count}, and freed guest memory adds to them");
        let remedy = "sysctl vm.max_map_count=1048576";
        HostCheck::unless(count >= MIN_MAP_COUNT, "mappings", finding, remedy)
    }

    fn trusted_paths(&self, trusted: &[PathBuf]) -> HostCheck {
        let root_uid = self.0.metadata().map_or(0, |it| it.uid());
        let is_exposed = |path: &&Path| {
            let found = self.0.join(path.strip_prefix("/").unwrap_or(path)).metadata();
            found.is_ok_and(|it| {
                // In a sticky directory, nobody can replace another's file.
                let is_shared = it.mode() & 0o022 != 0 && it.mode() & libc::S_ISVTX == 0;
                is_shared || it.uid() != root_uid
            })
        };
        match trusted.iter().flat_map(|path| path.ancestors()).find(is_exposed) {
            None => HostCheck::ok("jailer's paths", "only root can change them"),
            Some(path) => HostCheck::warn(
                "jailer's paths",
                format!("a user other than root can change {}", path.display()),
                "chown root and chmod go-w it",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::Permissions, os::unix::fs::PermissionsExt};

    use tempfile::TempDir;

    use super::*;

    const SWAPS: &str = "Filename Type Size Used Priority\n/dev/zram0 partition 8 0 5\n";
    const MULTIHIT: &str = "sys/devices/system/cpu/vulnerabilities/itlb_multihit";
    const NX_HUGE_PAGES: &str = "sys/module/kvm/parameters/nx_huge_pages";
    const TUNED: [(&str, &str); 12] = [
        ("proc/swaps", SWAPS),
        ("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n"),
        ("proc/sys/kernel/osrelease", "6.1.0-37-amd64\n"),
        ("proc/sys/kernel/printk", "1\t4\t1\t7\n"),
        ("proc/sys/vm/max_map_count", "1048576\n"),
        ("sys/kernel/mm/ksm/run", "0\n"),
        ("sys/devices/system/cpu/smt/active", "0\n"),
        ("sys/devices/system/edac/mc/mc0/size_mb", "65536\n"),
        ("sys/module/kvm/parameters/min_timer_period_us", "500\n"),
        ("opt/vmm/jailer", ""),
        (MULTIHIT, "Not affected\n"),
        (NX_HUGE_PAGES, "never\n"),
    ];

    /// A host that is tuned, but for `changes`.
    fn host(changes: &[(&str, &str)]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (path, text) in TUNED.iter().chain(changes) {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        for path in ["", "opt", "opt/vmm", "opt/vmm/jailer"] {
            chmod(&root, path, 0o755);
        }
        root
    }

    fn chmod(root: &TempDir, path: &str, mode: u32) {
        fs::set_permissions(root.path().join(path), Permissions::from_mode(mode)).unwrap();
    }

    fn warnings(root: &TempDir) -> Vec<String> {
        let all = advise(root.path(), &["/opt/vmm/jailer".into(), "/var/lib/absent".into()]);
        let line = |it: HostCheck| Some(format!("{}: {}; {}", it.name, it.finding, it.remedy?));
        all.into_iter().filter_map(line).collect()
    }

    fn assert_warns(root: &TempDir, words: &str) {
        let warnings = warnings(root);
        assert!(matches!(&warnings[..], [only] if only.contains(words)), "{words}: {warnings:?}");
    }

    #[test]
    fn each_wrong_setting_gets_its_own_warning() {
        assert_eq!(warnings(&host(&[])), [""; 0]);
        for (path, text, words) in [
            ("proc/swaps", &*format!("{SWAPS}/swap.img file 8 0 -2\n"), "to /swap.img; swapoff"),
            ("sys/kernel/mm/ksm/run", "1\n", "ksm: "),
            ("sys/devices/system/cpu/smt/active", "1\n", "smt: "),
            (&format!("{VULNERABILITIES}/mds"), "Vulnerable: no microcode\n", "to mds;"),
            (&format!("{VULNERABILITIES}/spectre_v2"), "Mitigation: a; BHI: Vulnerable", "_v2;"),
            ("sys/module/kvm/parameters/min_timer_period_us", "200\n", "every 200 µs"),
            ("proc/sys/kernel/printk", "7\t4\t1\t7\n", "is 7;"),
            ("proc/sys/vm/max_map_count", "65530\n", "vm.max_map_count"),
        ] {
            assert_warns(&host(&[(path, text)]), words);
        }
    }

    #[test]
    fn the_remedy_for_the_cgroup_lock_never_turns_off_a_needed_mitigation() {
        let (unset, affected) = ((NX_HUGE_PAGES, "N\n"), (MULTIHIT, "KVM: Mitigation: Split\n"));
        let unified = ("sys/fs/cgroup/cgroup.controllers", "cpu\n");
        assert_warns(&host(&[unset]), "echo never");
        assert_warns(&host(&[unset, affected, unified]), "remount,favordynmods");
        assert_warns(&host(&[unset, affected]), "cgroup_favordynmods=true");
        for cure in [
            ("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n"),
            ("proc/sys/kernel/osrelease", "5.10.0-35\n"),
            ("proc/sys/kernel/osrelease", "6.18.2\n"),
        ] {
            assert_eq!(warnings(&host(&[unset, affected, cure])), [""; 0]);
        }
    }

    #[test]
    fn a_directory_above_the_jailer_that_others_can_change_is_named() {
        let root = host(&[]);
        chmod(&root, "opt", 0o775);
        assert_warns(&root, "can change /opt;");
        chmod(&root, "opt", 0o1777);
        assert_eq!(warnings(&root), [""; 0]);
    }

    #[test]
    fn what_a_kernel_does_not_report_is_not_taken_for_safe() {
        let advice = advise(TempDir::new().unwrap().path(), &[]);
        let warned = advice.iter().filter(|it| it.remedy.is_some()).map(|it| it.name);
        assert_eq!(Vec::from_iter(warned), ["mitigations", "ecc", "kvm timers", "mappings"]);
    }
}
