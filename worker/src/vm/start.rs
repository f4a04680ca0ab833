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
use tokio_util::sync::CancellationToken;

use super::{
    EgressAttachment, Identity, Liveness, RunState, Vm,
    console::Console,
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

static OVERLAYS: Counter<1> = Counter::new(
    "coppice_worker_overlays",
    "Resumes that were offered their template's memory, by outcome",
    ["outcome"],
);

/// The small parts of a snapshot, which the worker reads itself. They are empty for a boot.
#[derive(Default)]
struct Saved {
    devices: Bytes,
    working_set: WorkingSet,
    lookups: Vec<String>,
}

/// Where a snapshot's memory differs from its template's.
struct Difference {
    template: ImageRef,
    ranges: Vec<Range<u64>>,
}

/// What a start is asked for.
struct Start<'a> {
    host: &'a Arc<Host>,
    id: Identity,
    from: &'a Snapshot,
    keys: &'a Keys,
    egress: Option<&'a EgressAttachment>,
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
        let start = Start { host, id, from, keys, egress };
        let saved = Phase::Fetch.of(start.fetch()).await?;
        start.launch(&saved, None).await
    }

    /// As [`Self::start`], but on the memory file of the image `template`, if that is not empty and
    /// the guest's memory differs little from it. The image must be kept for as long as the VM.
    pub async fn start_on_template(
        host: &Arc<Host>,
        id: Identity,
        from: &Snapshot,
        template: &[u8],
        keys: &Keys,
        egress: &EgressAttachment,
    ) -> Result<Self> {
        let start = Start { host, id, from, keys, egress: Some(egress) };
        let (saved, difference) =
            Phase::Fetch.of(join(start.fetch(), start.compare(template))).await;
        let saved = saved?;
        if let Some(difference) = difference {
            match start.launch(&saved, Some(difference)).await {
                Ok(vm) => {
                    OVERLAYS.add(["written"], 1);
                    return Ok(vm);
                }
                // A refusal or a timeout would only be repeated.
                Err(error) if error.is::<coppice_proto::Error>() => return Err(error),
                Err(error) => give_up_overlay(&error),
            }
            egress.disconnect().await;
            start.id.dir.remove(host).await?;
        }
        start.launch(&saved, None).await
    }
}

impl Start<'_> {
    async fn fetch(&self) -> Result<Saved> {
        let Some(machine) = &self.from.machine else { return Ok(Saved::default()) };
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
        Ok(Saved {
            devices: devices.context("reading the device state")?,
            working_set: working_set.unwrap_or_default(),
            lookups: String::from_utf8_lossy(&names).lines().map(str::to_owned).collect(),
        })
    }

    /// Returns the difference if it is small enough for an overlay.
    async fn compare(&self, template: &[u8]) -> Option<Difference> {
        let machine = self.from.machine.as_ref().filter(|_| !template.is_empty())?;
        let compare = async {
            let template = ImageRef::from_bytes(template)?;
            let [own, other] = [&machine.memory, &template]
                .map(|image| self.host.store.image(image.clone(), self.keys.ring()));
            let ranges = timeout(COMPARE_TIMEOUT, own.difference(&other, MAX_OVERLAY_BYTES)).await;
            let ranges = ranges.context("comparing the manifests")??;
            anyhow::Ok(ranges.map(|ranges| Difference { template, ranges }))
        };
        let difference = compare.await.inspect_err(give_up_overlay).ok()?;
        if difference.is_none() {
            OVERLAYS.add(["too_large"], 1);
        }
        difference
    }

    async fn launch(&self, saved: &Saved, difference: Option<Difference>) -> Result<Vm> {
        let Self { host, id, from, keys, egress } = self;
        let Identity { dir, size, .. } = id;
        let _reservation = host.memory.admit(size.memory_mib).await?;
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

        let own_memory = from.machine.as_ref().map(|machine| &machine.memory);
        let mut prefetch = saved.working_set.memory_ranges();
        let (mut mapped, mut overlay) = (own_memory.cloned(), None);
        if let Some(Difference { template, ranges }) = difference {
            // The kernel reads each page of the file before it lets the page be overwritten.
            prefetch = [&ranges[..], &prefetch[..]].concat();
            mapped = Some(template);
            overlay = Some(Overlay {
                memory_bytes: size.memory_bytes(),
                ranges: ranges.into(),
                content: dir.overlay(),
                filled: CancellationToken::new(),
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
            prefetch: prefetch.clone(),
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
        let mut vm = Vm::new(host, id.clone(), slot, liveness, Some(from.disk.clone()));
        let Vm { liveness, monitor, agent, .. } = &mut vm;
        if launch.boot.is_none() {
            let disk = saved.working_set.disk_ranges();
            working_set::prefetch(liveness, &launch.memory, prefetch, disk);
        }
        let fill = async {
            let Some((overlay, memory)) = launch.overlay.as_ref().zip(own_memory) else {
                return Ok(());
            };
            fill(overlay, memory, keys, &liveness.pager.client).await
        };
        let first_steps = async {
            try_join(fill, Phase::Load.of(monitor.start(&launch))).await?;
            if let Some(Overlay { content, .. }) = launch.overlay.clone() {
                // After a failure it goes with the directory.
                spawn_blocking(move || fs::remove_file(content));
            }
            // A disk that is still being built gets no egress root CA yet, because the image's own
            // CAs must be there first.
            let is_unfinished = egress.is_none() && launch.boot.is_some();
            let root = if is_unfinished { String::new() } else { host.gateway.root().await? };
            let wake = Phase::Wake.of(agent.activate(&id.hostname, Some(&root)));
            try_join(wake, monitor.finish_start(&launch)).await
        };
        liveness.with_timeout(START_TIMEOUT, first_steps).await?;
        (vm.run_state, vm.lookups) = (RunState::Running, lookups);
        if launch.boot.is_none() {
            // Every page of an overlay looks touched, so the snapshot's own record is the better.
            let kept = launch.overlay.map(|_| saved.working_set.memory_ranges());
            vm.recording = Some(Recording::start(&vm.liveness, kept));
        }
        Ok(vm)
    }
}

/// The pager reads the overlay's pages, since it has the chunk cache.
async fn fill(overlay: &Overlay, memory: &ImageRef, keys: &Keys, pager: &Pager) -> Result<()> {
    File::create_new(&overlay.content)?;
    let copied = pager.copy(memory, &keys.to_vec(), &overlay.ranges, &overlay.content).await;
    copied.context("fetching the pages that differ")?;
    overlay.filled.cancel();
    Ok(())
}

fn give_up_overlay(error: &anyhow::Error) {
    tracing::warn!("restoring without its template's memory: {error:#}");
    OVERLAYS.add(["failed"], 1);
}
