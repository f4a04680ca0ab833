//! QEMU's `microvm` under emulation, for machines without virtualisation.

mod api;
mod monitor;
mod seccomp;

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use coppice_proto::{
    agent::{CONTROL_LINK, USER_LINK},
    cluster::Class,
};
use nix::{
    sys::{
        prctl,
        stat::{Mode, SFlag, makedev, mknod},
    },
    unistd::{Uid, chown},
};

use super::{Driver, Files, KERNEL_ARGS, Launch, Monitor, Vmm, balloon, mac_text, name};
use crate::sys::{
    info,
    jail::{self, Bind, Jail},
    process::Process,
    programs,
    spawn::Program,
};

const TRANSLATION_CACHE_MIB: u64 = 128;
/// QEMU reads saved device state from its standard input.
const DEVICES_URI: &str = "fd:0";

/// An emulated guest reads the host's time stamp counter, but cannot measure its rate reliably.
static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
    // SAFETY: Every x86-64 CPU has the instruction, and it touches no memory.
    let now = || (unsafe { std::arch::x86_64::_rdtsc() }, Instant::now());
    let (first_tick, start) = now();
    std::thread::sleep(Duration::from_millis(50));
    let (last_tick, end) = now();
    u128::from(last_tick - first_tick) * 1_000_000 / (end - start).as_nanos()
});

pub struct Qemu {
    program: PathBuf,
    class: Class,
    has_balloon: bool,
}

impl Qemu {
    pub fn find(dir: Option<&Path>) -> Result<Self> {
        let program = programs::find_in(dir, "qemu-system-x86_64")?;
        ensure!(
            program.starts_with("/usr"),
            "{} is not under /usr, which is all of the host that its jail shows",
            program.display()
        );
        let banner = programs::first_line(&program, "--version")?;
        let version = banner.split_whitespace().nth(3).context("QEMU did not name its version")?;
        let class = Vmm::Qemu.class(&info::series(version));
        // The guest's clock follows the host's counter, so even here the CPU matters.
        Ok(Self { program, class: Class { kernel: "any".into(), ..class }, has_balloon: false })
    }

    /// QEMU takes its devices from the command line, and refuses saved state for one that it lacks.
    /// So guests with a balloon are a class of their own, and the others never gain one.
    pub fn with_balloon(&self) -> Self {
        let class = Class { format: format!("{}+balloon", self.class.format), ..self.class() };
        Self { program: self.program.clone(), class, has_balloon: true }
    }
}

#[async_trait]
impl Driver for Qemu {
    fn class(&self) -> Class {
        self.class.clone()
    }

    fn overhead_bytes(&self) -> u64 {
        (TRANSLATION_CACHE_MIB + 192) << 20
    }

    fn returns_freed_memory(&self) -> bool {
        self.has_balloon
    }

    async fn spawn(&self, jail: Jail, launch: &Launch) -> Result<Process> {
        let mut binds = launch.binds();
        binds.extend([
            // QEMU 7.2 opens it for writing, though it never writes. The pager would refuse that.
            Bind::writable(name::MEMORY, &launch.memory),
            Bind::writable(name::CONSOLE, &launch.files.console),
            Bind::read_only("usr", "/usr"),
        ]);
        let (program, launch, uid) = (self.program.clone(), launch.clone(), jail.slot.uid());
        let (root, has_balloon) = (jail.mount_point.clone(), self.has_balloon);
        jail.spawn(root, binds, move |root| {
            let devices = File::open(&launch.files.devices)?;
            let mut program =
                Program::new(Command::new(program).args(arguments(&launch, has_balloon)), devices)?;
            program.user = Some(uid);
            populate(root, uid)?;
            jail::pivot_into(root)?;
            prctl::set_no_new_privs()?;
            seccomp::ignore_hole_punches().context("filtering QEMU's system calls")?;
            Ok(program)
        })
        .await
    }

    fn monitor(&self, process: Process, files: Files) -> Box<dyn Monitor> {
        Box::new(monitor::QemuMonitor::new(process, files))
    }
}

fn arguments(launch: &Launch, has_balloon: bool) -> Vec<String> {
    let (vcpus, memory_mib) = (launch.size.vcpus, launch.size.memory_mib);
    let mut options = vec![
        // Saved device state has no description at its end, and a restore would warn of that.
        ("-machine", "microvm,memory-backend=ram,acpi=on,rtc=on,suppress-vmdesc=on".to_owned()),
        ("-accel", format!("tcg,tb-size={TRANSLATION_CACHE_MIB}")),
        ("-cpu", "max".to_owned()),
        ("-smp", vcpus.to_string()),
        ("-m", memory_mib.to_string()),
        (
            "-object",
            format!(
                "memory-backend-file,id=ram,size={memory_mib}M,mem-path={},share=off",
                name::MEMORY
            ),
        ),
        (
            "-drive",
            format!(
                "id=disk,file={},format=raw,if=none,file.locking=off,\
                 throttling.bps-total={},throttling.iops-total={}",
                name::DISK,
                launch.disk_limits.bytes_per_s(),
                launch.disk_limits.iops
            ),
        ),
        ("-device", "virtio-blk-device,drive=disk,discard=off,write-zeroes=off".to_owned()),
        ("-serial", format!("file:{}", name::CONSOLE)),
        ("-display", "none".to_owned()),
        ("-qmp", format!("unix:{},server=on,wait=off", name::SOCKET)),
        (
            "-sandbox",
            "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".into(),
        ),
    ];
    for link in [USER_LINK, CONTROL_LINK] {
        let (tap, mac) = (link.tap, mac_text(link.guest_mac));
        options.push(("-netdev", format!("tap,id={tap},ifname={tap},script=no,downscript=no")));
        options.push(("-device", format!("virtio-net-device,netdev={tap},mac={mac}")));
    }
    if has_balloon {
        options.push(("-device", "virtio-balloon-device,free-page-reporting=on".to_owned()));
    }
    if launch.boot.is_some() {
        let reporting = balloon::kernel_arg(launch.size);
        // Without the rate, one boot in three hangs while the kernel calibrates its clocks.
        let clock = format!("tsc_early_khz={} tsc=reliable no_timer_check", *TSC_KHZ);
        // QEMU 7.2 leaves garbage in the flags after `cmpxchg16b`, which now and then panics the
        // kernel's allocator. This keeps the kernel off it, and programs still find it.
        let quirk = "clearcpuid=cx16";
        options.push(("-kernel", name::KERNEL.to_owned()));
        options.push(("-initrd", name::INITRD.to_owned()));
        options.push(("-append", format!("{KERNEL_ARGS} reboot=t {clock} {quirk} {reporting}")));
    } else {
        // Device state has the format of a migration stream, less its first section.
        options.push(("-global", "migration.send-configuration=off".to_owned()));
        let incoming = if launch.overlay.is_some() { "defer" } else { DEVICES_URI };
        options.push(("-incoming", incoming.to_owned()));
    }
    // With `-S` the guest waits for the monitor, and so for its uplink.
    let flags = ["-nodefaults", "-no-user-config", "-no-reboot", "-S"].map(str::to_owned);
    let options = options.into_iter().flat_map(|(option, value)| [option.to_owned(), value]);
    flags.into_iter().chain(options).collect()
}

/// Gives the jail what a dynamically linked program needs to start, and the tun device.
fn populate(root: &Path, uid: u32) -> Result<()> {
    for dir in ["lib", "lib64"] {
        symlink(Path::new("usr").join(dir), root.join(dir))?;
    }
    fs::create_dir_all(root.join("dev/net"))?;
    for (path, device) in [("dev/net/tun", makedev(10, 200)), ("dev/urandom", makedev(1, 9))] {
        mknod(&root.join(path), SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, device)?;
    }
    for path in ["dev", "dev/net", "dev/net/tun", "dev/urandom"] {
        chown(&root.join(path), Some(Uid::from_raw(uid)), None)?;
    }
    Ok(())
}
