//! The sandboxes that this worker holds, kept in step with the scheduler's orders.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use coppice_proto::{
    Call, Code, Epoch, SandboxId,
    cluster::{Assignment, Orders},
};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::{
    host::Host,
    sandbox::{self, Door},
    scheduler::Reporter,
    template,
    vm::Folder,
};

pub struct Roster {
    host: Arc<Host>,
    reporter: Reporter,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    sandboxes: HashMap<SandboxId, sandbox::Handle>,
    tasks: JoinSet<()>,
}

impl Roster {
    pub fn new(host: Arc<Host>, reporter: Reporter) -> Self {
        Self { host, reporter, held: Mutex::default() }
    }

    pub fn obey(&self, orders: Orders) -> Result<()> {
        let held = &mut *self.held.lock();
        while held.tasks.try_join_next().is_some() {}

        if let Some(trust) = orders.trust {
            self.host.gateway.set_trust(trust);
        }
        let mut released = orders.released;
        if orders.complete {
            let kept: HashSet<_> = orders.assignments.iter().map(|it| &*it.sandbox).collect();
            let gone = held.sandboxes.keys().filter(|id| !kept.contains(id.as_str()));
            released.extend(gone.map(ToString::to_string));
        }
        for handle in released.iter().filter_map(|id| held.sandboxes.remove(id.as_str())) {
            handle.release();
        }
        for assignment in orders.assignments {
            self.assign(held, assignment)?;
        }
        if orders.complete {
            self.sweep(held)?;
        }
        Ok(())
    }

    fn assign(&self, held: &mut Held, assignment: Assignment) -> Result<()> {
        let id: SandboxId = assignment.sandbox.parse()?;
        match held.sandboxes.get(&id).map(|handle| (handle, handle.epoch())) {
            Some((handle, epoch)) if epoch == Epoch(assignment.epoch) => handle.update(assignment),
            Some((_, epoch)) if epoch > Epoch(assignment.epoch) => {}
            _ => {
                let (handle, life) = sandbox::begin(&self.host, &self.reporter, assignment);
                if let Some(earlier) = held.sandboxes.insert(id, handle) {
                    earlier.release();
                }
                held.tasks.spawn(life);
            }
        }
        Ok(())
    }

    /// Clears away whatever a crash left of sandboxes that are no longer this worker's.
    fn sweep(&self, held: &mut Held) -> Result<()> {
        let wanted: HashSet<_> = held.sandboxes.values().map(sandbox::Handle::folder).collect();
        for folder in Folder::all(&self.host.vms)? {
            if !wanted.contains(folder.name()) && !template::is_builder(&folder) {
                let host = self.host.clone();
                held.tasks.spawn(async move { folder.discard(&host).await });
            }
        }
        Ok(())
    }

    /// The door of the placement that `call` is meant for.
    pub fn door(&self, call: &Call) -> coppice_proto::Result<Arc<Door>> {
        self.find(call, sandbox::Handle::door)
    }

    /// The name by which the daemons know the VM that `call` is meant for.
    pub fn vm_name(&self, call: &Call) -> coppice_proto::Result<String> {
        self.find(call, |handle| handle.folder().to_owned())
    }

    fn find<T>(&self, call: &Call, take: fn(&sandbox::Handle) -> T) -> coppice_proto::Result<T> {
        let held = self.held.lock();
        let handle = held.sandboxes.get(call.sandbox.as_str());
        handle.filter(|handle| handle.is_meant_by(call)).map(take).ok_or_else(|| {
            Code::StaleEpoch.because(format!("sandbox {} is not on this worker", call.sandbox))
        })
    }

    /// Stops looking after the sandboxes. Their VMs run on, for the next worker to adopt.
    pub async fn leave(&self) {
        let mut held = std::mem::take(&mut *self.held.lock());
        held.sandboxes.values().for_each(sandbox::Handle::turn_away);
        held.tasks.shutdown().await;
    }
}
