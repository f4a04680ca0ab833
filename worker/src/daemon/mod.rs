//! The helper processes that VMs depend on: the pager, the egress gateway, the fence and the volume
//! server. They outlive the worker, so that it can restart without stopping a VM.

pub mod egress;
pub mod fence;
pub mod pager;
pub mod supervisor;
pub mod volumes;
