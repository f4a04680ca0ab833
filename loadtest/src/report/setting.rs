//! The environment that a run was measured in.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::show::{counted, mebibytes};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    /// The VMMs of the run's sandboxes.
    pub vmms: BTreeSet<String>,
    pub figures: GuestKind,
    pub sandbox: Size,
    /// The target of the warm pool that serves such sandboxes.
    pub pool: u32,
    /// Null without an admin key.
    pub fleet: Option<Fleet>,
    pub generator_cpus: u32,
    pub generator_on_a_worker: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuestKind {
    #[default]
    Real,
    Emulated,
    Simulated,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub template: String,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub checkpoint_s: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    pub schedulers: u64,
    /// The number of workers that were ready.
    pub workers: u64,
    pub releases: BTreeSet<String>,
    /// Their machines, of which each may have several workers.
    pub hosts: Vec<Host>,
    /// The CPUs of the hosts that could take the run's sandboxes: those that are ready and have its
    /// labels.
    pub eligible_cpus: Option<u32>,
    pub overcommit: Option<Overcommit>,
    /// How busy the hosts' CPUs were just before the run.
    pub idle_cpu_share: Option<f64>,
}

/// Machines of one kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub count: u64,
    pub cpu_model: String,
    pub cpus: u32,
    pub memory_mib: u64,
}

/// What a worker offers, as multiples of what its host has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overcommit {
    pub cpu: f64,
    pub memory: f64,
    pub disk: f64,
}

impl GuestKind {
    pub fn of(vmms: &BTreeSet<String>) -> Self {
        match (vmms.contains("simulated"), vmms.contains("qemu")) {
            (true, _) => Self::Simulated,
            (_, true) => Self::Emulated,
            _ => Self::Real,
        }
    }

    /// The word to put beside a figure.
    pub fn mark(self) -> Option<&'static str> {
        match self {
            Self::Real => None,
            Self::Emulated => Some("emulated"),
            Self::Simulated => Some("simulated"),
        }
    }

    pub fn warning(self) -> Option<&'static str> {
        match self {
            Self::Real => None,
            Self::Emulated => Some(
                "The guests were emulated by QEMU. Times, processor use and memory are not those \
                 of Firecracker on KVM, so size no real fleet from them.",
            ),
            Self::Simulated => Some(
                "The workers were simulated, and ran no VM. These figures are of the gateways and \
                 schedulers alone.",
            ),
        }
    }
}

impl Environment {
    pub fn vmm(&self) -> String {
        let names = Vec::from_iter(self.vmms.iter().map(String::as_str)).join(" and ");
        self.figures.mark().map_or(names.clone(), |mark| format!("{names} ({mark})"))
    }

    pub fn hardware(&self) -> String {
        match &self.fleet {
            None => "not seen, as that needs an admin key".into(),
            Some(fleet) if fleet.hosts.is_empty() => "not reported by the workers".into(),
            Some(fleet) => Vec::from_iter(fleet.hosts.iter().map(Host::to_string)).join("; "),
        }
    }

    /// The CPUs of all the workers' hosts.
    pub fn cpus(&self) -> Option<f64> {
        let hosts = self.fleet.iter().flat_map(|fleet| &fleet.hosts);
        Some(hosts.map(|it| it.count as f64 * f64::from(it.cpus)).sum()).filter(|cpus| *cpus > 0.0)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (hosts, cpus) = (counted(self.count, "host"), counted(self.cpus.into(), "processor"));
        write!(
            f,
            "{hosts} with {cpus} ({}) and {}",
            self.cpu_model,
            mebibytes(self.memory_mib as f64)
        )
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [memory, disk] = [self.memory_mib, self.disk_mib].map(|mib| mebibytes(mib.into()));
        let vcpus = counted(self.vcpus.into(), "vCPU");
        write!(f, "{}, with {vcpus}, {memory} of memory and {disk} of disk", self.template)
    }
}
