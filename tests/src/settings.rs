//! The settings that environment variables give a test run.

use std::{
    env,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// The crate's documentation lists the variable behind each field.
#[derive(Debug)]
pub struct Settings {
    pub binary: PathBuf,
    pub released_binary: Option<PathBuf>,
    pub images: Option<PathBuf>,
    pub vmm: String,
    pub seaweedfs: PathBuf,
    pub patience: f64,
    pub seed_dir: Option<PathBuf>,
    pub sdks: Option<PathBuf>,
    pub vite: Option<PathBuf>,
    checkout: Option<PathBuf>,
    node: Option<PathBuf>,
    pub output: Option<PathBuf>,
    /// Whether to run only the suites, or only the other tests. `None` runs both.
    pub suites: Option<bool>,
    pub full: bool,
    pub brief: bool,
    pub in_lab: bool,
}

impl Settings {
    /// Call this first, to have a bad value reported as an error.
    pub fn load() -> Result<&'static Self> {
        let settings = Self::from_env()?;
        Ok(SETTINGS.get_or_init(|| settings))
    }

    pub fn get() -> &'static Self {
        SETTINGS.get_or_init(|| Self::from_env().expect("the COPPICE_TEST_* variables are valid"))
    }

    /// Whether this process could start a `coppice dev`.
    pub fn check_host(&self) -> Result<()> {
        let root = nix::unistd::geteuid().is_root();
        ensure!(root, "VMs need namespaces, cgroups and mounts; run this as root");
        let binary = self.binary.display();
        ensure!(self.binary.is_file(), "{binary} is missing; build it, or set COPPICE_TEST_BINARY");
        Ok(())
    }

    /// The checkout, in which the Python and TypeScript projects have their packages installed.
    pub fn checkout(&self) -> Result<&Path> {
        self.checkout.as_deref().context("COPPICE_TEST_CHECKOUT is not set; `cargo xtask` sets it")
    }

    /// The `node` program.
    pub fn node(&self) -> Result<&Path> {
        self.node.as_deref().context("COPPICE_TEST_NODE is not set; `cargo xtask` sets it")
    }

    fn from_env() -> Result<Self> {
        let var = |name| env::var(format!("COPPICE_TEST_{name}")).ok().filter(|it| !it.is_empty());
        let vmm = var("VMM").unwrap_or_else(|| "qemu".into());
        let known = matches!(&*vmm, "qemu" | "firecracker");
        ensure!(known, "COPPICE_TEST_VMM is {vmm:?}, and must be qemu or firecracker");
        let patience = var("PATIENCE").map_or(Some(1.0), |text| text.parse().ok());
        let patience = patience.filter(|factor| (0.1..=1000.0).contains(factor));
        let beside = env::current_exe()?.with_file_name("coppice");
        Ok(Self {
            binary: std::path::absolute(var("BINARY").map_or(beside, PathBuf::from))?,
            released_binary: var("RELEASED_BINARY").map(PathBuf::from),
            images: var("IMAGES").map(PathBuf::from),
            vmm,
            seaweedfs: var("SEAWEEDFS").unwrap_or_else(|| "weed".into()).into(),
            patience: patience.context("COPPICE_TEST_PATIENCE must be from 0.1 to 1000")?,
            seed_dir: var("SEED_DIR").map(PathBuf::from),
            sdks: var("SDKS").map(PathBuf::from),
            vite: var("VITE").map(PathBuf::from),
            checkout: var("CHECKOUT").map(PathBuf::from),
            node: var("NODE").map(PathBuf::from),
            output: var("OUTPUT").map(PathBuf::from),
            suites: var("SUITES").map(|flag| flag == "1"),
            full: var("FULL").is_some_and(|flag| flag == "1"),
            brief: var("BRIEF").is_some_and(|flag| flag == "1"),
            in_lab: var("IN_LAB").is_some_and(|flag| flag == "1"),
        })
    }
}
