//! Whether a sandbox fits on a worker. The leader chooses by this, and applying checks it again.

use std::{
    collections::BTreeMap,
    ops::{Add, Sub},
};

use coppice_proto::cluster::{Class, Size, WorkerInfo};

use super::{Ledger, Refusal};
use crate::stored::{Operation, Placement, Worker, worker::AdminState};

/// A worker's row, kept decoded, with what is placed on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub worker: Worker,
    pub load: Load,
}

/// The resources that a set of sandboxes reserves on a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub vcpus: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
    pub sandboxes: u64,
    /// How many of the sandboxes are starting.
    pub starts: u64,
}

/// Why a worker cannot take a sandbox, from the most lasting reason to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UnfitReason {
    Labels,
    Class,
    TooLarge,
    NotUpgraded,
    Cordoned,
    ShuttingDown,
    Full,
}

impl Load {
    /// The load of one sandbox that is starting.
    pub fn starting(size: Size) -> Self {
        let Size { vcpus, memory_mib, disk_mib } = size;
        let (vcpus, memory_mib, disk_mib) = (vcpus.into(), memory_mib.into(), disk_mib.into());
        Self { vcpus, memory_mib, disk_mib, sandboxes: 1, starts: 1 }
    }

    /// Whether a worker with this load has capacity for one more.
    pub fn admits(
        self,
        worker: &WorkerInfo,
        size: Size,
        class: Option<&Class>,
    ) -> Result<(), UnfitReason> {
        let (largest, load) = (worker.largest.unwrap_or_default(), self + Self::starting(size));
        if class.is_some_and(|class| !worker.restores(class)) {
            Err(UnfitReason::Class)
        } else if size.vcpus > largest.vcpus
            || size.memory_mib > largest.memory_mib
            || size.disk_mib > largest.disk_mib
        {
            Err(UnfitReason::TooLarge)
        } else if load.memory_mib > worker.memory_mib
            || load.disk_mib > worker.disk_mib
            || (worker.vcpus > 0 && load.vcpus > worker.vcpus)
        {
            Err(UnfitReason::Full)
        } else {
            Ok(())
        }
    }

    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            vcpus: combine(self.vcpus, other.vcpus),
            memory_mib: combine(self.memory_mib, other.memory_mib),
            disk_mib: combine(self.disk_mib, other.disk_mib),
            sandboxes: combine(self.sandboxes, other.sandboxes),
            starts: combine(self.starts, other.starts),
        }
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::add)
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::sub)
    }
}

impl From<&Placement> for Load {
    fn from(placement: &Placement) -> Self {
        let starts = placement.operation.as_ref().is_some_and(Operation::is_start).into();
        Self { starts, ..Self::starting(placement.footprint()) }
    }
}

impl Host {
    /// The worker's load, not counting a placement that is about to end.
    pub fn load_without(&self, leaving: Option<&Placement>) -> Load {
        let here = leaving.filter(|leaving| leaving.worker == self.worker.info.name);
        self.load - here.map(Load::from).unwrap_or_default()
    }

    /// Whether the worker accepts a sandbox. A cordoned worker accepts only one whose `home` it is.
    pub fn is_open(&self, home: Option<&str>) -> bool {
        match self.worker.admin_state() {
            AdminState::Serving => true,
            AdminState::Cordoned | AdminState::Draining => home == Some(&self.worker.info.name),
            AdminState::Lost => false,
        }
    }
}

impl Ledger {
    /// Checks that each of `workers` can take a sandbox, once for each time that it is named.
    pub(super) fn check_capacity<'a>(
        &self,
        workers: impl IntoIterator<Item = &'a String>,
        size: Size,
        class: Option<&Class>,
        leaving: Option<&Placement>,
    ) -> Result<(), Refusal> {
        let (mut loads, home) = (BTreeMap::new(), leaving.map(|it| it.worker.as_str()));
        for name in workers {
            let host = self.open_host(name, home)?;
            let load = loads.entry(name).or_insert_with(|| host.load_without(leaving));
            load.admits(&host.worker.info, size, class).map_err(|_| Refusal::Outdated)?;
            *load = *load + Load::starting(size);
        }
        Ok(())
    }

    pub(super) fn open_host(&self, name: &str, home: Option<&str>) -> Result<&Host, Refusal> {
        self.hosts.get(name).filter(|host| host.is_open(home)).ok_or(Refusal::Outdated)
    }

    pub(super) fn put_worker(&mut self, worker: Worker) {
        self.workers.put(&worker);
        let host = self.hosts.entry(worker.info.name.clone()).or_default();
        host.worker = worker;
    }

    pub(super) fn move_load(&mut self, from: Option<&Placement>, to: Option<&Placement>) {
        if let Some(host) = from.and_then(|from| self.hosts.get_mut(&from.worker)) {
            host.load = host.load_without(from);
        }
        if let Some(to) = to
            && let Some(host) = self.hosts.get_mut(&to.worker)
        {
            host.load = host.load + to.into();
        }
    }
}
