//! The lab VM: an emulated machine whose processor has AMD's virtualisation extensions, so that
//! real Firecracker runs inside it on any host. It has no network, and never uses the host's KVM.

use std::{
    ffi::OsString,
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{
    bench::EarlierBuild,
    dev::Seed,
    host::{self, Vmm},
    process::{BackgroundProcess, Run, wait_for},
    root::{self, Cache, Scratch},
    s3_servers,
    system::{self, Depth, harness_arguments},
    tools,
    workspace::{self, BinDir},
};

/// Without `check`, QEMU does not list each feature of this model that it cannot emulate.
/// QEMU 7.2 leaves garbage in the flags after `cmpxchg16b`, so no kernel here may find that.
pub const CPU: &str = "EPYC,+svm,+npt,-cx16,check=off";

/// The lab's own programs are emulated too, so the tests' deadlines stretch by this much.
const PATIENCE: &str = "10";

const WHY_COPY: &str = "copy the files that Coppice wrote to the lab VM's disk";

#[derive(clap::Args, Default)]
pub struct Options {
    /// Run this bash command in the lab instead of the tests
    #[arg(long, value_name = "COMMAND", conflicts_with = "filter")]
    run: Option<String>,
    #[command(flatten)]
    machine: Machine,
}

#[derive(clap::Args, Default, PartialEq)]
pub struct Machine {
    /// Stop the lab after this long [default: 30, or 240 with --full and for benchmarks]
    #[arg(long)]
    minutes: Option<u32>,
    /// The lab's processors [default: 1]
    #[arg(long)]
    cpus: Option<u8>,
    /// A folder with the `firecracker` and `jailer` to run [default: release 1.12.1]
    #[arg(long, value_name = "DIR")]
    firecracker: Option<PathBuf>,
}

impl Machine {
    fn time_limit(&self, default_minutes: u32) -> Duration {
        Duration::from_mins(self.minutes.unwrap_or(default_minutes).into())
    }

    fn firecracker(&self) -> Result<Vec<PathBuf>> {
        let Some(dir) = &self.firecracker else { return tools::lab_firecracker() };
        let find = |name| {
            let program = std::path::absolute(dir.join(name))?;
            ensure!(program.is_file(), "--firecracker: there is no {}", program.display());
            Ok(program)
        };
        tools::FIRECRACKER_PROGRAMS.into_iter().map(find).collect()
    }
}

pub fn run(
    bin: &BinDir,
    seed: &Seed,
    depth: Depth,
    options: &Options,
    filter: &[String],
) -> Result<()> {
    let command = options.run.clone().unwrap_or_else(|| {
        let arguments: Vec<_> =
            harness_arguments(1, filter).iter().map(|word| quote(word)).collect();
        format!("system-tests {}", arguments.join(" "))
    });
    // Someone who names tests wants them, whether or not they are in the brief pass.
    let brief = !depth.full && filter.is_empty();
    let (machine, scratch) = (&options.machine, new_scratch()?);
    make_disk(&scratch, bin, "system-tests", machine, seed, &job(&command, depth, brief))?;
    let limit = machine.time_limit(if depth.full { 240 } else { 30 });
    boot(scratch.path(), machine.cpus.unwrap_or(1), limit)
}

/// Runs the benchmarks that `names` selects, which may compare with an `earlier` build.
pub fn bench(
    bin: &BinDir,
    machine: &Machine,
    names: &str,
    earlier: Option<&EarlierBuild>,
) -> Result<()> {
    let (seed, scratch) = (Seed::prepare(bin)?, new_scratch()?);
    let mut command = format!("bench {}", quote(names));
    if let Some(earlier) = earlier {
        add_earlier_build(&scratch, &earlier.binary)?;
        command = format!(
            "COPPICE_TEST_RELEASED_BINARY=/mnt/earlier/coppice \
             COPPICE_BENCH_EARLIER_SEED_DIR=/mnt/earlier/seed {}={} {command}",
            EarlierBuild::IS_BASELINE,
            u8::from(earlier.is_baseline)
        );
    }
    // A benchmark's own cgroup needs these, which systemd enables on a real host.
    let command =
        format!("echo +cpu +memory +pids > /sys/fs/cgroup/cgroup.subtree_control\n{command}");
    let job = job(&command, Depth { full: false }, false);
    make_disk(&scratch, bin, "bench", machine, &seed, &job)?;
    boot(scratch.path(), machine.cpus.unwrap_or(1), machine.time_limit(240))
}

/// The directory in which a disk is made. Its `lab/` becomes the lab's `/mnt`.
fn new_scratch() -> Result<Scratch> {
    let scratch = Scratch::new("lab")?;
    fs::create_dir(scratch.path().join("lab"))?;
    Ok(scratch)
}

/// Adds a build, with a data directory of its own making, as it cannot read a later build's.
fn add_earlier_build(scratch: &Scratch, binary: &Path) -> Result<()> {
    system::fill_for_earlier_build(&Cache::open()?, binary)?;
    let (seed, dir) = (Seed::made_by(binary)?, scratch.path().join("lab/earlier"));
    fs::create_dir(&dir)?;
    fs::copy(binary, dir.join("coppice"))?;
    root::command(WHY_COPY, &[], "cp")?.arg("-aT").args([seed.path(), dir.join("seed")]).run()
}

/// The script that the lab runs. Later exports win: ours, the user's, then what only we can know.
fn job(command: &str, depth: Depth, brief: bool) -> String {
    let settings = root::settings();
    let mut variables = vec![("COPPICE_TEST_PATIENCE", OsString::from(PATIENCE))];
    variables.extend(brief.then(|| ("COPPICE_TEST_BRIEF", "1".into())));
    variables.extend(settings.iter().map(|(name, value)| (name.as_str(), value.clone())));
    variables.extend(depth.variable());
    variables.extend([
        ("COPPICE_TEST_VMM", Vmm::Firecracker.name().into()),
        ("COPPICE_TEST_IN_LAB", "1".into()),
        ("COPPICE_TEST_BINARY", "/mnt/bin/coppice".into()),
        ("COPPICE_TEST_SEAWEEDFS", "/mnt/bin/weed".into()),
        ("COPPICE_TEST_SEED_DIR", "/mnt/seed".into()),
        ("COPPICE_CACHE_DIR", "/mnt/cache".into()),
    ]);
    let export = |(name, value): (&str, OsString)| {
        format!("export {name}={}\n", quote(&value.to_string_lossy()))
    };
    variables.into_iter().map(export).chain([format!("{command}\n")]).collect()
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// `driver` is the program that the job runs against Coppice.
fn make_disk(
    scratch: &Scratch,
    bin: &BinDir,
    driver: &str,
    machine: &Machine,
    seed: &Seed,
    job: &str,
) -> Result<()> {
    tools::for_sandboxes(Vmm::Qemu)?;
    let files = scratch.path().join("lab");
    fs::write(files.join("job"), job)?;
    fs::copy(workspace::script("lab-init.sh"), files.join("init"))?;

    let modprobe = host::find("modprobe").context("there is no modprobe")?;
    let mut programs = machine.firecracker()?;
    programs.extend([
        bin.program("coppice")?,
        bin.program(driver)?,
        s3_servers::seaweedfs()?,
        modprobe,
    ]);
    let cache = Cache::open()?;
    root::command(WHY_COPY, &[], "unshare")?
        .current_dir(scratch.path())
        .arg("--mount")
        .arg(workspace::script("lab-disk.sh"))
        .args([cache.path(), &seed.path()])
        .args(programs)
        .run()
}

/// Boots the lab from the files in `dir`, relays its console, and fails if its job does.
fn boot(dir: &Path, cpus: u8, limit: Duration) -> Result<()> {
    // The kernel has NVMe built in, so it needs no initrd. Told the clock's rate, it skips a
    // calibration that can hang under emulation. QEMU 7.2's NVMe controller can miss a submission
    // and then take no more. The kernel resets it after two I/O timeouts, so those are short.
    let kernel_arguments = format!(
        "console=ttyS0 loglevel=3 panic=-1 root=/dev/nvme0n1 rw rootwait mitigations=off \
         rootflags=noinit_itable nvme_core.io_timeout=20 nvme_core.max_retries=50 \
         tsc_early_khz={} tsc=reliable no_timer_check init=/mnt/init",
        tsc_khz()
    );
    let mut qemu = Command::new(BackgroundProcess::launcher());
    qemu.current_dir(dir).stdout(Stdio::piped()).arg("qemu-system-x86_64");
    qemu.args(["-M", "q35", "-accel", "tcg", "-cpu", CPU, "-smp", &cpus.to_string(), "-m", "8G"]);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]);
    qemu.args(["-kernel", "vmlinuz", "-append", &kernel_arguments]);
    qemu.args(["-serial", "stdio", "-serial", "file:status"]);
    qemu.args(["-drive", "id=lab,file=lab.img,format=raw,if=none,cache=unsafe"]);
    qemu.args(["-device", "nvme,serial=lab,drive=lab"]);

    let mut vm = BackgroundProcess::start(&mut qemu)?;
    let console = vm.take_output().expect("it is piped");
    let relay = thread::spawn(|| relay(console));
    let ended = wait_for("the lab VM to finish", limit, || vm.ended())?;
    relay.join().expect("relaying does not panic")?;
    ensure!(ended.success(), "the lab VM's QEMU failed ({ended})");
    let status = fs::read_to_string(dir.join("status"))?;
    let status: u8 =
        status.trim().parse().ok().context("the lab VM stopped before its job had ended")?;
    ensure!(status == 0, "the lab VM's job failed (exit status: {status})");
    Ok(())
}

/// Flushes as it goes, since a test's name comes long before the end of its line.
fn relay(mut console: impl Read) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        let length = console.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        let mut out = io::stdout().lock();
        out.write_all(&buffer[..length])?;
        out.flush()?;
    }
}

/// An emulated guest reads the host's time-stamp counter.
pub fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let now = || (unsafe { std::arch::x86_64::_rdtsc() }, Instant::now());
    let (first, start) = now();
    thread::sleep(Duration::from_millis(200));
    let (last, end) = now();
    u128::from(last - first) * 1000 / (end - start).as_micros()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_job_unchanged() {
        let word = r#"it's "$HOME" `id` \ *"#;
        let script = format!("printf %s {}", quote(word));
        assert_eq!(Command::new("bash").args(["-c", &script]).read().unwrap(), word);
    }
}
