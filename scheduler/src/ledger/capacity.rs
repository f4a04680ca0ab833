//! Whether a sandbox fits on a worker. The leader chooses by this, and applying checks it again.

use std::collections::BTreeMap;

use coppice_proto::cluster::{Class, Hello, Size};

use super::{Ledger, Refusal};
use crate::stored::Placement;

/// What the sandboxes on one worker take together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub memory_mib: u64,
    pub disk_mib: u64,
}

/// Why a worker cannot take a sandbox, from the most lasting reason to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    Class,
    TooLarge,
    Full,
}

impl Load {
    pub fn add(&mut self, size: Size) {
        self.memory_mib += u64::from(size.memory_mib);
        self.disk_mib += u64::from(size.disk_mib);
    }

    fn subtract(&mut self, size: Size) {
        self.memory_mib -= u64::from(size.memory_mib);
        self.disk_mib -= u64::from(size.disk_mib);
    }

    /// Whether a worker with this load has room for one more.
    pub fn admits(
        mut self,
        worker: &Hello,
        size: Size,
        class: Option<&Class>,
    ) -> Result<(), Misfit> {
        let largest = worker.largest.unwrap_or_default();
        self.add(size);
        if class.is_some() && class != worker.class.as_ref() {
            Err(Misfit::Class)
        } else if size.vcpus > largest.vcpus
            || size.memory_mib > largest.memory_mib
            || size.disk_mib > largest.disk_mib
        {
            Err(Misfit::TooLarge)
        } else if self.memory_mib > worker.memory_mib || self.disk_mib > worker.disk_mib {
            Err(Misfit::Full)
        } else {
            Ok(())
        }
    }
}

impl Ledger {
    /// A worker's load, but for a placement that is about to end.
    pub fn load_of(&self, worker: &str, leaving: Option<&Placement>) -> Load {
        let mut load = self.loads.get(worker).copied().unwrap_or_default();
        if let Some(leaving) = leaving.filter(|leaving| leaving.worker == worker) {
            load.subtract(leaving.footprint());
        }
        load
    }

    /// Checks that each of `workers` can take a sandbox, once for each time that it is named.
    pub(super) fn check_room<'a>(
        &self,
        workers: impl IntoIterator<Item = &'a String>,
        size: Size,
        class: Option<&Class>,
        leaving: Option<&Placement>,
    ) -> Result<(), Refusal> {
        let mut loads = BTreeMap::new();
        for name in workers {
            let worker = self.workers.get(name).ok_or(Refusal::Outdated)?;
            let load = loads.entry(name).or_insert_with(|| self.load_of(name, leaving));
            load.admits(&worker.hello, size, class).map_err(|_| Refusal::Outdated)?;
            load.add(size);
        }
        Ok(())
    }

    pub(super) fn move_load(&mut self, from: Option<&Placement>, to: Option<&Placement>) {
        if let Some(from) = from {
            match self.load_of(&from.worker, Some(from)) {
                rest if rest == Load::default() => self.loads.remove(&from.worker),
                rest => self.loads.insert(from.worker.clone(), rest),
            };
        }
        if let Some(to) = to {
            self.loads.entry(to.worker.clone()).or_default().add(to.footprint());
        }
    }
}
