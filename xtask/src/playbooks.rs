//! Linting the playbooks, and running them against hosts that `tests/ansible` makes.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    host::{self, Vmm},
    lab,
    process::Run,
    root::{self, Cache, Scratch},
    s3_servers, system, tools,
    workspace::{self, BinDir},
};

const WHY_ROOT: &str = "make the hosts that the playbooks run against";

pub fn lint() -> Result<()> {
    let ansible = ansible()?;
    let path = [ansible.join("bin")]
        .into_iter()
        .chain(env::split_paths(&host::path()).collect::<Vec<_>>());
    Command::new(ansible.join("bin/ansible-lint"))
        .current_dir(workspace::root().join("ansible"))
        .env("PATH", env::join_paths(path)?)
        .env("PYTHONPATH", &ansible)
        .env("LC_ALL", "C.UTF-8")
        .args(["--project-dir", "."])
        .read_live(|line| eprintln!("{line}"))
        .map(drop)
}

pub fn test(bin: &BinDir, filter: &[String]) -> Result<()> {
    tools::packages(&[tools::CURL, tools::IP, tools::OPENSSL, tools::SSH])?;
    let (cache, scratch) = (Cache::open()?, Scratch::new("ansible")?);
    let mut variables = system::prepare(bin, Vmm::Qemu, &cache)?;
    let firecracker = tools::lab_firecracker()?;
    let firecracker = firecracker[0].parent().context("it is in no folder")?;
    variables.extend([
        ("PYTHONPATH", OsString::from(ansible()?)),
        ("COPPICE_TEST_FIRECRACKER", firecracker.into()),
        ("COPPICE_TEST_HOST_ROOT", host_root()?.into()),
        ("COPPICE_TEST_LAB_CPU", lab::CPU.into()),
        ("COPPICE_TEST_SCRATCH", scratch.path().into()),
        ("COPPICE_TEST_TSC_KHZ", lab::tsc_khz().to_string().into()),
    ]);
    let mut filter = filter.to_vec();
    if let Some(minio) = s3_servers::minio()? {
        variables.push(("COPPICE_TEST_MINIO", minio.into()));
    } else {
        eprintln!("test_fleet.py is left out, as its fleet runs MinIO: {}.", s3_servers::NO_MINIO);
        filter.push("--ignore=test_fleet.py".into());
    }
    // The one that pip chose wheels for, and not a shim that needs our environment.
    let python =
        Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).read()?;
    // With no way out, and with nothing left running however the tests end.
    root::command(WHY_ROOT, &variables, "unshare")?
        .current_dir(sources())
        .args(["--net", "--pid", "--mount-proc", "--kill-child", "timeout", "3h", &python, "-B"])
        .args(["-m", "pytest", "-v", "--exitfirst", "--durations=0", "-p", "no:cacheprovider"])
        .args(filter)
        .run()
}

fn sources() -> PathBuf {
    workspace::root().join("tests/ansible")
}

/// A folder of tools that is made again whenever `source` changes.
fn made_from(name: &str, source: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    tools::once(&format!("{name}-{}", tools::fingerprint([source.into()])?), fill)
}

fn ansible() -> Result<PathBuf> {
    let pins = sources().join("requirements.txt");
    made_from("ansible", &pins, |dir| {
        tools::pip("install")?.arg("--target").arg(dir).arg("--requirement").arg(&pins).run()
    })
}

fn host_root() -> Result<PathBuf> {
    let script = sources().join("root.sh");
    let dir = made_from("host-root", &script, |dir| {
        let built = root::command(WHY_ROOT, &[], &script)?.current_dir(dir).run();
        root::chown_to_user(dir);
        built
    })?;
    Ok(dir.join("root.tar"))
}
