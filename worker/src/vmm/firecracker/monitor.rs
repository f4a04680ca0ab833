//! Starts, pauses, resumes and saves a Firecracker guest, on releases 1.12 to 1.17.

use std::{ops::Range, path::PathBuf};

use anyhow::Result;
use async_trait::async_trait;
use coppice_proto::{
    agent::{CONTROL_LINK, USER_LINK},
    cluster::Size,
};
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, FirecrackerVersion, InstanceActionInfo,
    MachineConfiguration, MemoryBackend, NetworkInterface, SnapshotCreateParams,
    SnapshotLoadParams, SnapshotType, TokenBucket, VM_STATE_PAUSED, VM_STATE_RESUMED,
};
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::{
    api::{call, get},
    lag::ResponseLag,
    version::Version,
};
use crate::{
    sys::process::Process,
    vmm::{
        DiskLimits, Files, KERNEL_ARGS, Launch, MemoryMap, Monitor, Overlay, Pages, balloon,
        mac_text, name, page_diff::PageDiff,
    },
};

/// Release 1.12 maps a larger guest's memory in two parts, around the devices' addresses.
const ONE_MAPPING_BYTES: u64 = 3328 << 20;
/// Later releases leave more room for devices.
const LATER_ONE_MAPPING_BYTES: u64 = 3 << 30;

pub struct FirecrackerMonitor {
    process: Process,
    lag: ResponseLag,
    changes: PathBuf,
    /// The version is asked of the process, which may be older than any release that the worker has
    /// now.
    version: Option<Version>,
    diff: PageDiff,
}

impl FirecrackerMonitor {
    pub fn new(process: Process, Files { lag, changes, .. }: Files) -> Self {
        Self { process, lag: ResponseLag(lag), changes, version: None, diff: PageDiff::default() }
    }

    async fn version(&mut self) -> Result<Version> {
        if let Some(version) = self.version {
            return Ok(version);
        }
        let answer: FirecrackerVersion = get(&self.process, "/version").await?;
        Ok(*self.version.insert(Version::parse(&answer.firecracker_version)?))
    }

    /// Where the guest's memory is, if that is certain. A restored guest's is the memory file. A
    /// booted one's is anonymous, and can be told only by its length.
    fn memory_map(&self) -> Result<Option<MemoryMap>> {
        let (bytes, mut map) = (self.changes.metadata()?.len(), MemoryMap::of(&self.process)?);
        if map.mapped_bytes() == 0 && bytes <= ONE_MAPPING_BYTES {
            map = MemoryMap::anonymous(&self.process, bytes)?;
        }
        Ok((map.mapped_bytes() == bytes).then_some(map))
    }

    /// The parts of a paused guest's memory that are anonymous and have no page, and so read as
    /// zeros. Firecracker discards a booted guest's freed pages, and maps anonymous memory over a
    /// restored guest's. Its diffs include neither.
    async fn freed(&self) -> Result<Vec<Range<u64>>> {
        let (process, bytes) = (self.process.clone(), self.changes.metadata()?.len());
        let find = move || {
            if MemoryMap::of(&process)?.mapped_bytes() > 0 {
                return MemoryMap::remapped(&process, bytes)?.untouched();
            }
            let map = MemoryMap::anonymous(&process, bytes)?;
            // A larger guest's parts may lie in either order, and the kernel may merge them.
            let is_certain = bytes <= LATER_ONE_MAPPING_BYTES && map.mapped_bytes() == bytes;
            if is_certain { map.untouched() } else { Ok(Vec::new()) }
        };
        tokio::task::spawn_blocking(find).await?
    }

    async fn save_by_vmm(&self, pages: Pages) -> Result<()> {
        self.lag.save(|| self.snapshot(Pages::Changed), self.snapshot(pages)).await
    }

    async fn put(&self, path: &str, body: impl Serialize) -> Result<()> {
        call(&self.process, Method::PUT, path, body).await
    }

    async fn boot(&mut self, size: Size, disk_limits: DiskLimits) -> Result<()> {
        let machine = MachineConfiguration {
            vcpu_count: size.vcpus.try_into()?,
            mem_size_mib: size.memory_mib.try_into()?,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.put("/machine-config", machine).await?;

        let reporting = balloon::kernel_arg(size);
        let source = BootSource {
            kernel_image_path: name::KERNEL.into(),
            initrd_path: Some(name::INITRD.into()),
            // Firecracker exits on a reset through the keyboard controller, and has no keyboard.
            boot_args: Some(format!("{KERNEL_ARGS} reboot=k i8042.nokbd i8042.noaux {reporting}")),
        };
        self.put("/boot-source", source).await?;

        // The SDK's `Drive` misspells both the cache type and the bandwidth limit.
        let drive = json!({
            "drive_id": "disk",
            "path_on_host": name::DISK,
            "is_root_device": false,
            "is_read_only": false,
            // With any other type, a guest's flush never reaches the host.
            "cache_type": "Writeback",
            "rate_limiter": rate_limiter(disk_limits),
        });
        self.put("/drives/disk", drive).await?;

        for link in [USER_LINK, CONTROL_LINK] {
            let interface = NetworkInterface {
                iface_id: link.tap.into(),
                host_dev_name: link.tap.into(),
                guest_mac: Some(mac_text(link.guest_mac)),
                rx_rate_limiter: None,
                tx_rate_limiter: None,
            };
            self.put(&format!("/network-interfaces/{}", link.tap), interface).await?;
        }
        if self.version().await?.takes_free_page_reports() {
            // The SDK's `Balloon` lacks the last field.
            let balloon =
                json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
            self.put("/balloon", balloon).await?;
        }
        self.put("/actions", InstanceActionInfo { action_type: ActionType::InstanceStart }).await
    }

    async fn restore(&mut self, overlay: Option<&Overlay>) -> Result<()> {
        let Some(overlay) = overlay else { return self.load(true).await };
        // Its answer also shows that the jailer has become Firecracker, whose calls are traced.
        let version = self.version().await?;
        let written = overlay.write_during(&self.process, self.load(false)).await?;
        if version.omits_received_packets() {
            self.diff = written;
        }
        self.resume().await
    }

    async fn load(&self, resume: bool) -> Result<()> {
        let memory =
            MemoryBackend { backend_type: BackendType::File, backend_path: name::MEMORY.into() };
        let load = SnapshotLoadParams {
            snapshot_path: name::DEVICES.into(),
            mem_backend: Some(memory),
            mem_file_path: None,
            enable_diff_snapshots: Some(true),
            resume_vm: Some(resume),
        };
        self.put("/snapshot/load", load).await
    }

    async fn snapshot(&self, pages: Pages) -> Result<()> {
        let create = SnapshotCreateParams {
            snapshot_path: name::DEVICES.into(),
            // Firecracker writes into a file that has the right length, without emptying it.
            mem_file_path: name::CHANGES.into(),
            snapshot_type: Some(match pages {
                Pages::Changed => SnapshotType::Diff,
                Pages::All => SnapshotType::Full,
            }),
            version: None,
        };
        self.put("/snapshot/create", create).await
    }
}

/// A bucket of size 0 turns its limit off.
fn rate_limiter(limits: DiskLimits) -> serde_json::Value {
    let per_second = |size| TokenBucket { size, refill_time: 1000, one_time_burst: None };
    json!({"bandwidth": per_second(limits.bytes_per_s()), "ops": per_second(limits.iops.into())})
}

#[async_trait]
impl Monitor for FirecrackerMonitor {
    async fn start(&mut self, launch: &Launch) -> Result<()> {
        if launch.boot.is_some() {
            self.boot(launch.size, launch.disk_limits).await
        } else {
            self.restore(launch.overlay.as_ref()).await
        }
    }

    async fn finish_start(&mut self, launch: &Launch) -> Result<()> {
        if launch.boot.is_some() {
            return Ok(());
        }
        // A restored disk has the limits that were saved with it.
        let drive = json!({"drive_id": "disk", "rate_limiter": rate_limiter(launch.disk_limits)});
        call(&self.process, Method::PATCH, "/drives/disk", drive).await
    }

    async fn pause(&mut self) -> Result<()> {
        self.lag.change_state(call(&self.process, Method::PATCH, "/vm", VM_STATE_PAUSED)).await
    }

    async fn resume(&mut self) -> Result<()> {
        self.lag.change_state(call(&self.process, Method::PATCH, "/vm", VM_STATE_RESUMED)).await
    }

    async fn save(&mut self, pages: Pages) -> Result<Vec<Range<u64>>> {
        let version = self.version().await?;
        if !version.omits_received_packets() {
            self.save_by_vmm(pages).await?;
        } else if let Some(map) = self.memory_map()? {
            // There is no call for the device state alone, and a diff is the cheapest one.
            self.save_by_vmm(Pages::Changed).await?;
            return self.diff.save(&self.process, map, &self.changes, pages).await;
        } else {
            self.save_by_vmm(Pages::All).await?;
        }
        // This comes last, because saving a device can write to the guest's memory.
        if version.takes_free_page_reports() { self.freed().await } else { Ok(Vec::new()) }
    }
}
