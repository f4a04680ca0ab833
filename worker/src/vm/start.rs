//! The two ways to come by a VM: start one from a snapshot, or adopt one that is running.

use std::{fs, mem::take, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_pager::Attach;
use coppice_proto::cluster::Size;
use coppice_storage::ImageRef;
use coppice_telemetry::Phase;
use futures::future::{OptionFuture, join3};
use prost::Message;

use super::{
    Agent, Folder, Motion, Vitals, Vm,
    console::Console,
    working_set::{self, Recording, WorkingSet},
};
use crate::{
    host::Host,
    jail::{Jail, Limits},
    memory::oom,
    reconciler::{Fence, OutOfMemory},
    slot::Slot,
    snapshot::{Keys, Snapshot},
    template::Progress,
    uplink::Uplink,
    vmm::Launch,
};

/// Generous, since a guest may be emulated inside another emulated guest.
const START_LIMIT: Duration = Duration::from_secs(180);

/// Which VM is meant.
#[derive(Clone, Debug)]
pub struct Identity {
    pub folder: Folder,
    pub hostname: String,
    pub size: Size,
}

impl Vm {
    /// Restores `from`, or boots its disk, and returns once the guest takes commands. After a
    /// failure the caller removes the folder, and with it whatever was made. Without an uplink, the
    /// guest reaches nothing.
    pub async fn start(
        host: &Arc<Host>,
        id: Identity,
        from: &Snapshot,
        keys: &Keys,
        uplink: Option<&Uplink>,
    ) -> Result<Self> {
        let Identity { folder, size, .. } = &id;
        let _reservation = host.memory.admit(size.memory_mib, || host.pool.holds_memory()).await?;
        let slot = Phase::Slot.of(host.slots.take()).await?;
        let uid = slot.uid();
        folder.create(uid, size.memory_bytes())?;
        // The scheduler takes a VM's snapshots to be of the class that the VM was restored from.
        let class = from.machine.as_ref().map(|machine| machine.class.clone());
        let class = class.unwrap_or_else(|| host.vmm.current.class());
        let driver = host.vmm.restoring(&class)?;
        folder.record_class(&class)?;

        let (mut boot, mut prefetch, mut lookups) = (None, Vec::new(), Vec::new());
        if let Some(machine) = &from.machine {
            let nothing = ImageRef::zeros(0);
            let read = |image: &ImageRef| {
                let image = host.store.image(image.clone(), keys.ring());
                async move { image.read_all().await }
            };
            let working_set = machine.working_set.as_ref().unwrap_or(&nothing);
            let names = machine.lookups.as_ref().unwrap_or(&nothing);
            let all = join3(read(&machine.devices), read(working_set), read(names));
            let (devices, working_set, names) = Phase::Fetch.of(all).await;
            let names = names.context("reading the names that the guest had looked up")?;
            lookups.extend(String::from_utf8_lossy(&names).lines().map(str::to_owned));
            fs::write(folder.files().devices, devices.context("reading the device state")?)?;
            // It only saves time, so a restore can do without.
            let working_set = working_set.ok().and_then(|bytes| WorkingSet::decode(bytes).ok());
            prefetch = working_set.unwrap_or_default().ranges();
        } else {
            boot = Some(host.cache.boot_files(&Progress::unseen()).await?);
        }

        let pager = host.pager.get().await?;
        let attach = Attach {
            name: folder.name().to_owned(),
            memory: from.machine.as_ref().map(|machine| machine.memory.clone()),
            disk: from.disk.clone(),
            layers: folder.layers(),
            keys: keys.to_vec(),
            prefetch: prefetch.clone(),
        };
        let plug_in = uplink.map(|it| it.plug_in(slot.clone(), take(&mut lookups)));
        let plug_in = OptionFuture::from(plug_in.map(|it| Phase::Uplink.of(it)));
        let (images, plugged_in) =
            tokio::join!(Phase::Attach.of(pager.client.attach(attach)), plug_in);
        plugged_in.transpose()?;
        let images = images?;
        let memory = match images.memory {
            Some(memory) => {
                working_set::warm(pager.process.sees(&memory), prefetch);
                memory
            }
            None => folder.blank_memory(size.memory_bytes(), uid)?,
        };
        let launch = Launch { size: *size, disk: images.disk, memory, files: folder.files(), boot };

        let limits = Limits {
            // One more for the VMM's own threads.
            cpus: size.vcpus + 1,
            // The host's page tables for a guest grow with it.
            memory_bytes: size.memory_bytes() / 64 * 65 + driver.overhead_bytes(),
            background: folder.is_pooled(),
        };
        let make_cgroup = || host.cgroups.create(folder.name(), limits, &folder.cgroup_record());
        let cgroup = Phase::Cgroup.during(make_cgroup)?;
        let console = Console::open(&launch.files.console)?;
        let output = Console::writer(&launch.files.console)?;
        let (mount_point, mounts) = (folder.jail(), pager.process.other_mounts()?);
        let jail = Jail { slot: slot.clone(), mounts, mount_point, cgroup, output };
        let vmm = Phase::Jail.of(driver.spawn(jail, &launch)).await?;
        oom::make_expendable(&vmm).context("raising the VMM's OOM score")?;
        // From here on the fence finds the VMM. Before, there was nothing for it to kill.
        ensure!(!host.fence.has_killed(folder.name()).await, "its lease has ended");

        let (name, cgroup) = (folder.name().to_owned(), folder.cgroup());
        let vitals = Vitals { name, vmm, cgroup, console, pager };
        let mut vm = Self::new(host, id, slot, vitals, Some(from.disk.clone()));
        let Self { id, vitals, monitor, agent, .. } = &mut vm;
        let first_steps = async {
            Phase::Load.of(monitor.start(&launch)).await?;
            // An image's own authorities must be on the disk before ours is added to them.
            let is_unfinished = uplink.is_none() && launch.boot.is_some();
            let root = if is_unfinished { String::new() } else { host.gateway.root().await? };
            Phase::Wake.of(agent.activate(&id.hostname, Some(&root))).await
        };
        vitals.within(START_LIMIT, first_steps).await?;
        (vm.motion, vm.lookups) = (Motion::Running, lookups);
        vm.recording = launch.boot.is_none().then(|| Recording::start(vm.vitals.vmm.clone()));
        Ok(vm)
    }

    /// Takes over the VM that an earlier worker process left in the folder.
    pub async fn adopt(host: &Arc<Host>, id: Identity, uplink: &Uplink) -> Result<Self> {
        let folder = &id.folder;
        let cgroup = folder.cgroup();
        ensure!(!cgroup.was_oom_killed(), OutOfMemory);
        let vmm = cgroup.processes().pop().context("its VMM is gone")?;
        // It may have been started by a release that set no score.
        if let Err(error) = oom::make_expendable(&vmm) {
            tracing::warn!("raising the VMM's OOM score: {error}");
        }
        let (pager, name) = (host.pager.get().await?, folder.attachment());
        ensure!(pager.client.attachments().await?.contains(&name), "its pager is gone");
        let slot = Slot::of_process(vmm.pid())?;
        let console = Console::open(&folder.files().console)?;
        let vitals = Vitals { name, vmm, cgroup, console, pager };
        // The VM is worth keeping even so, and is attached as soon as a gateway runs.
        if let Err(error) = uplink.plug_in(slot.clone(), Vec::new()).await {
            tracing::warn!("{error:#}");
        }
        Ok(Self::new(host, id, slot, vitals, None))
    }

    fn new(
        host: &Arc<Host>,
        id: Identity,
        slot: Slot,
        vitals: Vitals,
        disk_base: Option<ImageRef>,
    ) -> Self {
        Self {
            host: host.clone(),
            // Every release answers the same calls.
            monitor: host.vmm.current.monitor(vitals.vmm.clone(), id.folder.files()),
            agent: Agent::new(slot.clone()),
            slot,
            sealed: None,
            lookups: Vec::new(),
            motion: Motion::Unknown,
            recording: None,
            working_set: None,
            id,
            vitals,
            disk_base,
        }
    }
}
