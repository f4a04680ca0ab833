//! The resources that all the VMs of one worker share.

pub mod cache;
pub mod capacity;
pub mod data_dir;
pub mod hardware;
pub mod memory;
pub mod preflight;

use std::{path::PathBuf, sync::Arc};

use coppice_storage::Store;

use self::{cache::Cache, memory::MemoryMonitor};
use crate::{
    daemon::{egress::Gateway, fence::FenceKeeper, pager::PagerKeeper},
    sys::{cgroup::Hierarchy, network::Slots},
    vmm::Releases,
};

pub struct Host {
    pub data_dir: PathBuf,
    /// Holds a folder for each VM.
    pub vms: PathBuf,
    pub vmm: Releases,
    pub cgroups: Hierarchy,
    pub memory: MemoryMonitor,
    pub slots: Slots,
    pub pager: PagerKeeper,
    pub gateway: Gateway,
    pub fence: Arc<FenceKeeper>,
    pub store: Store,
    pub cache: Cache,
}
