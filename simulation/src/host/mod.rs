//! The simulated machines under the workers. Their VMs and disks outlive a worker's process.
//!
//! A guest is a set of lines, which it keeps both in its memory and on its disk. Its snapshots are
//! made as a real one's are, by laying what changed over the last one, and are really stored.

mod backend;
mod fence;
mod local_capture;
mod running_vm;
mod standby;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coppice_proto::cluster::{Images, Key, Step};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::{
    backend::SimulatedBackend,
    running_vm::{CONTENTS, LINE},
};
use crate::{
    history::{CoveragePoint, cover, note, require},
    random::one_of,
};

pub type Lines = BTreeSet<String>;

/// Every machine, so that each VM can be checked against all the others.
#[derive(Default)]
pub struct Hosts(Mutex<BTreeMap<String, Host>>);

#[derive(Default)]
struct Host {
    cluster: Option<String>,
    /// Keyed by placement.
    dirs: BTreeMap<String, VmDir>,
    fence: fence::State,
    /// The operator intends to declare this worker lost, so its unsaved data may be lost too.
    abandoned: bool,
    /// Every sandbox that it was ever given, and every upload that it began for one.
    sandboxes: BTreeSet<String>,
    uploads: BTreeSet<String>,
    /// The percentage of starts and uploads that fail.
    failure_rate: u32,
    is_short_of_memory: bool,
    /// What each sandbox's last standby VM held. Only a planted bug reads it.
    last_standby: BTreeMap<String, Lines>,
    /// The bytes that each placement's guest has sent, by sandbox and epoch.
    sent_bytes: BTreeMap<(String, u64), u64>,
}

#[derive(Default)]
struct VmDir {
    sandbox: String,
    epoch: u64,
    /// Written to the disk since its base.
    layers: Lines,
    /// What each of a timeline's captures added to `layers` and to the VM's `dirty`, by position.
    sealed: BTreeMap<u64, SealedLayer>,
    last_position: u64,
    /// The steps that a timeline has stored for the worker's next process.
    steps: Vec<Step>,
    vm: Option<Vm>,
}

struct SealedLayer {
    disk: Lines,
    memory: Lines,
}

impl VmDir {
    /// Returns the position of a new capture.
    fn seal(&mut self) -> Option<u64> {
        let mut new =
            SealedLayer { disk: self.layers.clone(), memory: self.vm.as_ref()?.dirty.clone() };
        for earlier in self.sealed.values() {
            (new.disk, new.memory) = (&new.disk - &earlier.disk, &new.memory - &earlier.memory);
        }
        self.last_position += 1;
        self.sealed.insert(self.last_position, new);
        Some(self.last_position)
    }

    /// A dead VM's disk keeps its layers.
    fn drop_through(&mut self, position: u64) {
        for (_, dropped) in self.sealed.extract_if(..=position, |_, _| true) {
            if let Some(vm) = &mut self.vm {
                (self.layers, vm.dirty) =
                    (&self.layers - &dropped.disk, &vm.dirty - &dropped.memory);
            }
        }
    }
}

struct Vm {
    running: bool,
    on_standby: bool,
    /// The snapshot's disk, under the directory's layers.
    base: Lines,
    memory: Lines,
    /// The part of `memory` that no committed snapshot holds.
    dirty: Lines,
    /// What a real VM would still be fetching pages from.
    origin: (Images, Vec<Key>),
    /// The snapshot that a real VM would be fetching its disk from, and the one before that.
    head: Images,
    previous_head: Option<Images>,
    ended: CancellationToken,
    _life: DropGuard,
}

impl Vm {
    fn rebase(&mut self, head: Images, base: Lines) {
        if head != self.head {
            self.previous_head = Some(std::mem::replace(&mut self.head, head));
        }
        self.base = base;
    }
}

impl Hosts {
    pub fn tick(&self, name: &str, uptime: Duration) {
        self.with(name, |host| host.advance_fence(uptime));
    }

    /// Ends its VMs and its fence, and keeps its disk.
    pub fn lose_power(&self, name: &str) {
        self.with(name, |host| {
            host.dirs.values_mut().for_each(|dir| (dir.vm, dir.steps) = (None, Vec::new()));
            host.fence.reboot();
        });
    }

    pub fn wipe(&self, name: &str) {
        self.with(name, |host| host.dirs.clear());
    }

    pub fn crash_a_vm(&self, name: &str) {
        self.with(name, |host| {
            let living = host.dirs.iter_mut().filter(|(_, dir)| dir.vm.is_some());
            if let Some((placement, dir)) = one_of(living) {
                note!("VM {placement} on {name} crashes");
                cover(CoveragePoint::VmCrashed);
                dir.vm = None;
            }
        });
    }

    pub fn set_failure_rate(&self, name: &str, percent: u32) {
        self.with(name, |host| host.failure_rate = percent);
    }

    pub fn set_short_of_memory(&self, name: &str, is_short: bool) {
        self.with(name, |host| host.is_short_of_memory = is_short);
    }

    pub fn has_a_vm(&self, name: &str) -> bool {
        self.with(name, |host| host.dirs.values().any(|dir| dir.vm.is_some()))
    }

    /// Whether this worker's VM of the sandbox holds a write that no committed snapshot does.
    pub fn has_unsaved_work(&self, name: &str, sandbox: &str) -> bool {
        let is_unsaved =
            |it: &VmDir| it.sandbox == sandbox && it.vm.is_some() && !it.layers.is_empty();
        self.with(name, |host| host.dirs.values().any(is_unsaved))
    }

    pub fn abandon(&self, name: &str) {
        self.with(name, |host| host.abandoned = true);
    }

    pub fn abandoned(&self) -> Vec<String> {
        self.0.lock().iter().filter(|it| it.1.abandoned).map(|it| it.0.clone()).collect()
    }

    /// Whether the sandbox has been on a worker that the operator gave up on.
    pub fn was_on_abandoned_host(&self, sandbox: &str) -> bool {
        self.0.lock().values().any(|host| host.abandoned && host.sandboxes.contains(sandbox))
    }

    /// All that a sandbox's guests have ever sent.
    pub fn sent_bytes(&self, sandbox: &str) -> u64 {
        let hosts = self.0.lock();
        let placements = hosts.values().flat_map(|host| &host.sent_bytes);
        placements.filter(|((id, _), _)| id == sandbox).map(|(_, bytes)| bytes).sum()
    }

    /// Whether a sandbox's upload made this object, and not a template's.
    pub fn made_for_a_sandbox(&self, object: &str) -> bool {
        self.0.lock().values().flat_map(|host| &host.uploads).any(|it| object.contains(it))
    }

    /// All that is still held. A worker that was declared lost keeps its disks for the operator.
    pub fn leftovers(&self, lost: &[String]) -> Vec<String> {
        let mut found = Vec::new();
        for (name, host) in &*self.0.lock() {
            let in_use = !lost.contains(name);
            for (placement, dir) in &host.dirs {
                if dir.vm.is_some() || in_use {
                    let what = if dir.vm.is_some() { "VM" } else { "folder" };
                    found.push(format!("{name} has the {what} of {placement}"));
                }
            }
            let held = host.fence.placements().filter(|_| in_use);
            found.extend(held.map(|placement| format!("{name}'s fence holds {placement}")));
        }
        found
    }

    /// Call it whenever one of the sandbox's VMs begins to run.
    fn check_one_copy(&self, sandbox: &str) {
        let hosts = self.0.lock();
        let mut running = Vec::new();
        for (name, host) in hosts.iter().filter(|(_, host)| !host.abandoned) {
            let runs =
                |it: &VmDir| it.sandbox == sandbox && it.vm.as_ref().is_some_and(|vm| vm.running);
            let here = host.dirs.iter().filter(|(_, dir)| runs(dir));
            running.extend(here.map(|(placement, _)| format!("{placement} on {name}")));
        }
        require!(running.len() <= 1, OneCopy, "{} run at once", running.join(" and "));
    }

    fn with<T>(&self, name: &str, work: impl FnOnce(&mut Host) -> T) -> T {
        let mut hosts = self.0.lock();
        match hosts.get_mut(name) {
            Some(host) => work(host),
            None => work(hosts.entry(name.into()).or_default()),
        }
    }
}
