//! The resources that all the VMs of one worker share.

pub mod cache;
pub mod capacity;
pub mod data_dir;
pub mod hardware;
pub mod memory;
pub mod preflight;
pub mod store;

use std::{path::PathBuf, sync::Arc};

use coppice_storage::Store;

use self::{cache::Cache, memory::MemoryMonitor};
use crate::{
    daemon::{
        egress::Gateway, fence::FenceSupervisor, pager::PagerSupervisor, volumes::VolumeServer,
    },
    sys::{cgroup::Hierarchy, network::SlotPool},
    vmm::{DiskLimits, Releases},
};

pub struct Host {
    pub data_dir: PathBuf,
    /// Holds a directory for each VM.
    pub vms: PathBuf,
    pub vmm: Releases,
    pub cgroups: Hierarchy,
    pub disk_limits: DiskLimits,
    pub memory: MemoryMonitor,
    pub slots: SlotPool,
    pub pager: PagerSupervisor,
    pub gateway: Gateway,
    pub fence: Arc<FenceSupervisor>,
    pub volumes: Arc<VolumeServer>,
    pub store: Store,
    pub cache: Cache,
}
