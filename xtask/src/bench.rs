//! The benchmarks, run on this host or in the lab VM.

use std::path::{self, PathBuf};

use anyhow::{Result, ensure};

use crate::{
    dev::WHY_ROOT,
    host::Vmm,
    lab,
    process::Run,
    projects, release,
    root::{self, Cache},
    system::{self, Depth},
    tools,
    workspace::{BinDir, Binaries},
};

#[derive(clap::Args)]
pub struct Options {
    /// The groups or benchmarks to run, separated by commas [default: all]
    names: Option<String>,
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// An earlier `coppice`, built like this one, for `phases`, `density` and `fleet/webhook` to
    /// compare with [default: the last release for `density`, and otherwise none]
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Run them on Firecracker, inside the emulated lab VM
    #[arg(long, requires = "names", conflicts_with = "json")]
    lab: bool,
    #[command(flatten)]
    machine: lab::Machine,
}

/// A build of `coppice` that benchmarks run beside ours.
pub struct EarlierBuild {
    pub binary: PathBuf,
    /// The user chose it. Otherwise it is the last release, whose build is not optimised.
    pub is_baseline: bool,
}

impl EarlierBuild {
    pub const IS_BASELINE: &str = "COPPICE_BENCH_EARLIER_IS_BASELINE";
}

impl Options {
    fn earlier_build(&self) -> Result<Option<EarlierBuild>> {
        if let Some(file) = &self.baseline {
            ensure!(file.is_file(), "--baseline: there is no {}", file.display());
            return Ok(Some(EarlierBuild { binary: path::absolute(file)?, is_baseline: true }));
        }
        if self.names.as_ref().is_some_and(|names| !names.contains("density")) {
            return Ok(None);
        }
        let binary = release::build_last()?.program("coppice")?;
        Ok(Some(EarlierBuild { binary, is_baseline: false }))
    }
}

pub fn run(binaries: &Binaries, options: &Options) -> Result<()> {
    ensure!(
        options.lab || options.machine == lab::Machine::default(),
        "--firecracker, --minutes and --cpus need --lab"
    );
    let earlier = options.earlier_build()?;
    let bin = binaries.product_with("coppice-bench", "bench")?;
    match &options.names {
        Some(names) if options.lab => lab::bench(&bin, &options.machine, names, earlier.as_ref()),
        _ => on_this_host(&bin, options, earlier),
    }
}

fn on_this_host(bin: &BinDir, options: &Options, earlier: Option<EarlierBuild>) -> Result<()> {
    tools::packages(&[tools::BUSYBOX, tools::HAPROXY, tools::IP])?;
    tools::packages(&[tools::ETCD, tools::FUSE, tools::RCLONE, tools::RESTIC])?;
    let cache = Cache::open()?;
    let mut variables = system::prepare(bin, Vmm::best(), &cache)?;
    variables.extend(projects::prepare(Depth { full: false })?);
    if let Some(EarlierBuild { binary, is_baseline }) = earlier {
        system::fill_for_earlier_build(&cache, &binary)?;
        variables.push(("COPPICE_TEST_RELEASED_BINARY", binary.into()));
        variables.push((EarlierBuild::IS_BASELINE, u8::from(is_baseline).to_string().into()));
    }
    let mut bench = root::command(WHY_ROOT, &variables, bin.program("bench")?)?;
    bench.args(&options.names);
    let json = options.json.as_ref().map(path::absolute).transpose()?;
    if let Some(file) = &json {
        bench.arg("--json").arg(file);
    }
    let outcome = bench.run();
    if let Some(file) = json.filter(|file| file.is_file()) {
        root::chown_to_user(&file);
    }
    outcome
}
