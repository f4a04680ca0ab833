//! What all the VMs of a worker share.

use std::{path::PathBuf, sync::Arc};

use coppice_storage::Store;

use crate::{
    gateway::Gateway, jail::Hierarchy, pager::PagerKeeper, slot::Slots, template::Cache,
    vmm::Driver,
};

pub struct Host {
    /// Holds a folder for each VM.
    pub vms: PathBuf,
    pub driver: Arc<dyn Driver>,
    pub cgroups: Hierarchy,
    pub slots: Slots,
    pub pager: PagerKeeper,
    pub gateway: Gateway,
    pub store: Store,
    pub cache: Cache,
}
