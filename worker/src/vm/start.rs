//! Starts a VM: boots a disk, or restores a snapshot on its own memory file or on its template's.

use std::{
    fs::{self, File},
    mem::take,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use coppice_pager::{Attach, Pager};
use coppice_storage::ImageRef;
use coppice_telemetry::{Counter, Phase};
use futures::future::{OptionFuture, join, join3, try_join};
use prost::Message;
use tokio::{
    task::{spawn_blocking, yield_now},
    time::timeout,
};

use super::{
    EgressAttachment, Identity, Liveness, RunState, Vm,
    console::Console,
    mounts::{AssignedMounts, Mounts},
    snapshot::{Keys, Snapshot},
    working_set::{self, Recording, WorkingSet},
};
use crate::{
    host::{Host, cache},
    sys::{
        cgroup::Limits,
        jail::{Jail, Namespaces},
        oom,
    },
    vmm::{Launch, Overlay},
};

/// This is generous, since a guest may be emulated inside another emulated guest.
const START_TIMEOUT: Duration = Duration::from_secs(180);
/// An overlay is fetched whole before the guest runs, so it may be no larger than a working set.
const MAX_OVERLAY_BYTES: u64 = 64 << 20;
/// The longest that a restore waits to learn whether an overlay is possible.
const COMPARE_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest that it waits for an overlay's pages. A restore without one can wait out a slow
/// store, and reports one that is failing.
const FILL_TIMEOUT: Duration = Duration::from_secs(30);

static OVERLAYS: Counter<1> = Counter::new(
    "coppice_worker_overlays",
    "Resumes that were offered their template's memory, by outcome",
    ["outcome"],
);

/// The small parts of a snapshot, which the worker reads itself. They are empty for a boot.
#[derive(Default)]
struct RestoreInputs {
    devices: Bytes,
    working_set: WorkingSet,
    lookups: Vec<String>,
}

/// Where a snapshot's memory differs from its template's.
struct TemplateDifference {
    template: ImageRef,
    ranges: Vec<Range<u64>>,
}

/// The store or the pager did not supply an overlay, which is no fault of the VMM's.
#[derive(Debug, thiserror::Error)]
#[error("fetching the pages that differ from the template's")]
struct Unavailable;

/// What a start is asked for.
struct StartRequest<'a> {
    host: &'a Arc<Host>,
    id: Identity,
    from: &'a Snapshot,
    keys: &'a Keys,
    egress: Option<&'a EgressAttachment>,
    /// Only a sandbox has these.
    assigned: Option<&'a AssignedMounts>,
}

impl Vm {
    /// Restores `from`, or boots its disk, and returns once the guest takes commands. After a
    /// failure the caller removes the directory, and with it whatever was made. Without `egress`,
    /// the guest reaches nothing.
    pub async fn start(
        host: &Arc<Host>,
        id: Identity,
        from: &Snapshot,
        keys: &Keys,
        egress: Option<&EgressAttachment>,
    ) -> Result<Self> {
        StartRequest { host, id, from, keys, egress, assigned: None }.run(&[]).await
    }

    /// As [`Self::start`], for a sandbox. It runs on the memory file of the image `template`, if that
    /// is not empty and the guest's memory differs little from it. The image must be kept for as long
    /// as the VM.
    pub async fn start_on_template(
        host: &Arc<Host>,
        id: Identity,
        from: &Snapshot,
        template: &[u8],
        keys: &Keys,
        egress: &EgressAttachment,
        assigned: &AssignedMounts,
    ) -> Result<Self> {
        let (egress, assigned) = (Some(egress), Some(assigned));
        StartRequest { host, id, from, keys, egress, assigned }.run(template).await
    }
}

impl StartRequest<'_> {
    async fn run(&self, template: &[u8]) -> Result<Vm> {
        let (saved, difference) = Phase::Fetch.of(join(self.fetch(), self.compare(template))).await;
        let saved = saved?;
        let _reservation = self.host.memory.admit(self.id.size.memory_mib).await?;
        let (mut vm, mut launch) = self.spawn(&saved, difference).await?;
        let loaded = self.load(&mut vm, &launch).await;
        match loaded {
            // The guest has not run yet. A refusal or a timeout would only be repeated.
            Err(error) if launch.overlay.is_some() && !error.is::<coppice_proto::Error>() => {
                give_up_overlay(&error);
                OptionFuture::from(self.egress.map(EgressAttachment::disconnect)).await;
                self.id.dir.remove(self.host).await?;
                (vm, launch) = self.spawn(&saved, None).await?;
                self.load(&mut vm, &launch).await?;
            }
            loaded => loaded?,
        }
        self.wake(&mut vm, &launch).await?;
        Ok(vm)
    }

    async fn fetch(&self) -> Result<RestoreInputs> {
        let Some(machine) = &self.from.machine else { return Ok(RestoreInputs::default()) };
        let nothing = ImageRef::zeros(0);
        let read = |image: &ImageRef| {
            let image = self.host.store.image(image.clone(), self.keys.ring());
            async move { image.read_all().await }
        };
        let working_set = machine.working_set.as_ref().unwrap_or(&nothing);
        let names = machine.lookups.as_ref().unwrap_or(&nothing);
        let (devices, working_set, names) =
            join3(read(&machine.devices), read(working_set), read(names)).await;
        let names = names.context("reading the names that the guest had looked up")?;
        // The working set only saves time, so a restore goes on without it.
        let working_set = working_set.ok().and_then(|bytes| WorkingSet::decode(bytes).ok());
        Ok(RestoreInputs {
            devices: devices.context("reading the device state")?,
            working_set: working_set.unwrap_or_default(),
            lookups: String::from_utf8_lossy(&names).lines().map(str::to_owned).collect(),
        })
    }

    /// Returns the difference if it is small enough for an overlay.
    async fn compare(&self, template: &[u8]) -> Option<TemplateDifference> {
        let machine = self.from.machine.as_ref().filter(|_| !template.is_empty())?;
        let compare = async {
            ensure!(self.host.pager.get().await?.client.is_held(), "the pager is too old");
            let template = ImageRef::from_bytes(template)?;
            let [own, other] = [&machine.memory, &template]
                .map(|image| self.host.store.image(image.clone(), self.keys.ring()));
            let ranges = timeout(COMPARE_TIMEOUT, own.difference(&other, MAX_OVERLAY_BYTES)).await;
            let ranges = ranges.context("comparing the manifests")??;
            anyhow::Ok(ranges.map(|ranges| TemplateDifference { template, ranges }))
        };
        let difference = compare.await.context(Unavailable).inspect_err(give_up_overlay).ok()?;
        if difference.is_none() {
            OVERLAYS.add(["too_large"], 1);
        }
        difference
    }

    /// Prepares all that the VMM needs, and starts its process.
    async fn spawn(
        &self,
        saved: &RestoreInputs,
        difference: Option<TemplateDifference>,
    ) -> Result<(Vm, Launch)> {
        let Self { host, id, from, keys, egress, .. } = self;
        let Identity { dir, size, .. } = id;
        let slot = Phase::Slot.of(host.slots.take()).await?;
        let uid = slot.uid();
        dir.create(uid, size.memory_bytes())?;
        // The scheduler takes a VM's snapshots to be of the class that the VM was restored from.
        let class = from.machine.as_ref().map(|machine| machine.class.clone());
        let class = class.unwrap_or_else(|| host.vmm.current.class());
        let driver = host.vmm.restoring(&class)?;
        let boot = match from.machine {
            Some(_) => None,
            None => Some(host.cache.boot_files(&cache::log_step).await?),
        };

        let mut prefetch = saved.working_set.memory_ranges();
        let (mut mapped, mut overlay) = (from.machine.as_ref().map(|it| it.memory.clone()), None);
        if let Some(TemplateDifference { template, ranges }) = difference {
            // The kernel reads each page of the file before it lets the page be overwritten.
            prefetch = [&ranges[..], &prefetch[..]].concat();
            mapped = Some(template);
            overlay = Some(Overlay {
                memory_bytes: size.memory_bytes(),
                ranges: ranges.into(),
                content: dir.overlay(),
                filled: Arc::default(),
            });
        }

        let pager = host.pager.get().await?;
        let namespaces = Namespaces::make(slot.clone(), pager.process.other_mounts()?, dir.jail());
        let attach = Phase::Attach.of(pager.client.attach(Attach {
            name: dir.name().to_owned(),
            memory: mapped,
            disk: from.disk.clone(),
            layers: dir.layers(),
            keys: keys.to_vec(),
            // A current pager is asked later, and only for what the page cache lacks.
            prefetch: if pager.client.is_held() { Vec::new() } else { prefetch.clone() },
        }));
        let limits = Limits {
            // One more for the VMM's own threads.
            cpus: size.vcpus + 1,
            // The host's page tables for a guest grow with it.
            memory_bytes: size.memory_bytes() / 64 * 65 + driver.overhead_bytes(),
            background: dir.is_pooled(),
        };
        let local_steps = async {
            // These block the task, so let the requests to the daemons go out first.
            yield_now().await;
            dir.record_class(&class)?;
            fs::write(dir.files().devices, &saved.devices)?;
            let make_cgroup = || host.cgroups.create(dir.name(), limits, &dir.cgroup_record());
            let cgroup = Phase::Cgroup.during(make_cgroup)?;
            anyhow::Ok((cgroup, Console::open(&dir.files().console)?))
        };
        let spawn = async {
            let (images, made) = join(attach, local_steps).await;
            let (images, (cgroup, console)) = (images?, made?);
            let memory =
                images.memory.map_or_else(|| dir.blank_memory(size.memory_bytes(), uid), Ok)?;
            let (disk, disk_limits, files) = (images.disk, host.disk_limits, dir.files());
            let launch = Launch { size: *size, disk, disk_limits, memory, overlay, files, boot };
            let output = Console::writer(&launch.files.console)?;
            let (slot, mount_point) = (slot.clone(), dir.jail());
            let jail = Jail { slot, namespaces, mount_point, cgroup, output };
            let vmm = Phase::Jail.of(driver.spawn(jail, &launch)).await?;
            oom::raise_oom_score(&vmm).context("raising the VMM's OOM score")?;
            anyhow::Ok((launch, vmm, console))
        };
        // The guest needs its uplink only once it runs.
        let mut lookups = saved.lookups.clone();
        let connect =
            egress.map(|it| Phase::Uplink.of(it.connect(slot.clone(), take(&mut lookups))));
        let (spawned, connected) = join(spawn, OptionFuture::from(connect)).await;
        connected.transpose()?;
        let (launch, vmm, console) = spawned?;
        // From here on the fence finds the VMM. Before, there was nothing for it to kill.
        ensure!(!host.fence.has_killed(&dir.placement()).await, "its lease has ended");

        let (name, cgroup) = (dir.name().to_owned(), dir.cgroup());
        let liveness = Liveness { name, vmm, cgroup, console, pager };
        if launch.boot.is_none() {
            let disk = saved.working_set.disk_ranges();
            working_set::prefetch(&liveness, &launch.memory, prefetch, disk);
        }
        let mut vm = Vm::new(host, id.clone(), slot, liveness, Some(from.disk.clone()));
        vm.lookups = lookups;
        Ok((vm, launch))
    }

    /// Has the VMM restore or boot the guest.
    async fn load(&self, vm: &mut Vm, launch: &Launch) -> Result<()> {
        let Vm { liveness, monitor, .. } = vm;
        let fill = async {
            let Some((overlay, machine)) = launch.overlay.as_ref().zip(self.from.machine.as_ref())
            else {
                return Ok(());
            };
            let filled = fill(overlay, &machine.memory, self.keys, &liveness.pager.client).await;
            filled.context(Unavailable)
        };
        let load = try_join(fill, Phase::Load.of(monitor.start(launch)));
        liveness.with_timeout(START_TIMEOUT, load).await?;
        if let Some(Overlay { content, .. }) = launch.overlay.clone() {
            OVERLAYS.add(["written"], 1);
            // After a failure it goes with the directory.
            spawn_blocking(move || fs::remove_file(content));
        }
        Ok(())
    }

    /// Waits until the guest takes commands.
    async fn wake(&self, vm: &mut Vm, launch: &Launch) -> Result<()> {
        let Vm { liveness, monitor, agent, slot, .. } = &mut *vm;
        let steps = async {
            // A disk that is still being built gets no egress root CA yet, because the image's own
            // CAs must be there first.
            let is_unfinished = self.egress.is_none() && launch.boot.is_some();
            let root = if is_unfinished { String::new() } else { self.host.gateway.root().await? };
            let activate = agent.activate(&self.id.hostname, Some(&root));
            let had = self.from.machine.as_ref().map_or(&[][..], |machine| &machine.mounts);
            let wake = Mounts::start(self.host, slot, agent, self.assigned, had, activate);
            try_join(Phase::Wake.of(wake), monitor.finish_start(launch)).await
        };
        (vm.mounts, ()) = liveness.with_timeout(START_TIMEOUT, steps).await?;
        vm.run_state = RunState::Running;
        if launch.boot.is_none() {
            let written = launch.overlay.as_ref().map(|overlay| overlay.ranges.clone());
            vm.recording = Some(Recording::start(&vm.liveness, written.unwrap_or_default()));
        }
        Ok(())
    }
}

/// The pager reads the overlay's pages, since it has the chunk cache.
async fn fill(overlay: &Overlay, memory: &ImageRef, keys: &Keys, pager: &Pager) -> Result<()> {
    File::create_new(&overlay.content)?;
    let keys = keys.to_vec();
    timeout(FILL_TIMEOUT, pager.copy(memory, &keys, &overlay.ranges, &overlay.content)).await??;
    _ = overlay.filled.set(());
    Ok(())
}

fn give_up_overlay(error: &anyhow::Error) {
    if error.is::<Unavailable>() {
        tracing::info!("restoring without an overlay: {error:#}");
        OVERLAYS.add(["unavailable"], 1);
    } else {
        tracing::warn!("the VMM did not take an overlay, so it is restored without: {error:#}");
        OVERLAYS.add(["failed"], 1);
    }
}
